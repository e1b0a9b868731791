//! Runs the examples as a user would: as programs, over HTTP, on a real Redis.

use std::env;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use distlock_test_support::{RedisServer, ReservedPort, SLOW_WORK_TIMEOUT};
use futures_util::future::join_all;
use reqwest::{Client, Response, StatusCode};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// Only a program that hangs takes this long, even on a loaded machine.
const HANG: Duration = SLOW_WORK_TIMEOUT;
const PASSWORD: &str = "open-sesame";

/// Held by each test that sends many requests at once. A flash sale keeps the cores busy, so
/// running several together is no faster, and brings each claim closer to the end of its `wait`.
static HEAVY_LOAD: Mutex<()> = Mutex::const_new(());

/// The directory of the examples, which are built first. `cargo test --test examples` does not
/// build them, and would otherwise run stale ones.
static BUILT_EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let this_test = env::current_exe().unwrap();
    let profile_dir = this_test.ancestors().nth(2).unwrap();
    let profile = match profile_dir.file_name().unwrap().to_str().unwrap() {
        "debug" => "dev",
        other => other,
    };
    let build = std::process::Command::new(env!("CARGO"))
        .args(["build", "--examples"])
        // The features of `scripts/test`, so that its build is used again.
        .args(
            cfg!(feature = "tls")
                .then_some(["--workspace", "--all-features"])
                .iter()
                .flatten(),
        )
        .args(["--profile", profile, "--target-dir"])
        .arg(profile_dir.parent().unwrap())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(
        build.status.success(),
        "{}",
        String::from_utf8_lossy(&build.stderr)
    );
    profile_dir.join("examples")
});

fn command(program: impl Into<PathBuf>) -> Command {
    let mut command = Command::new(program.into());
    command
        .env_remove("DISTLOCK_URL")
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
}

fn example(name: &str) -> Command {
    command(BUILT_EXAMPLES.join(name))
}

fn flash_sale_under_ulimit(flags: &str) -> Command {
    let mut shell = command("sh");
    shell
        .arg("-c")
        .arg(format!("ulimit {flags} && exec \"$0\""));
    shell.arg(BUILT_EXAMPLES.join("flash_sale"));
    shell
}

/// Whether the program succeeded, and all that it printed.
async fn run(command: &mut Command) -> (bool, String) {
    let output = timeout(HANG, command.output()).await.unwrap().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.success(), printed)
}

async fn read_line_containing(child: &mut Child, text: &str) -> String {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        let line = timeout(HANG, lines.next_line()).await.unwrap().unwrap();
        let line = line.unwrap_or_else(|| panic!("the program ended without printing {text:?}"));
        if line.contains(text) {
            return line;
        }
    }
}

/// The coupons given out and the users served twice, from the line that starts with `label`.
fn outcome(printed: &str, label: &str) -> Option<(usize, usize)> {
    let line = printed.lines().find_map(|line| line.strip_prefix(label))?;
    let mut numbers = line.split_whitespace().filter_map(|word| word.parse().ok());
    numbers.next().zip(numbers.next())
}

async fn assert_exact_sale(command: &mut Command) -> String {
    let _load = HEAVY_LOAD.lock().await;
    let (succeeded, printed) = run(command).await;
    assert!(succeeded, "{printed}");
    assert_eq!(
        outcome(&printed, "with #[distributed_lock]:"),
        Some((100, 0)),
        "{printed}"
    );
    assert!(!printed.contains("failed"), "{printed}");
    printed
}

#[tokio::test]
async fn flash_sale_goes_wrong_without_the_attribute_and_is_exact_on_files() {
    let temp = tempfile::Builder::new()
        .prefix("odd name #%?")
        .tempdir()
        .unwrap();
    let printed = assert_exact_sale(example("flash_sale").env("TMPDIR", temp.path())).await;

    assert!(printed.contains("locking through file://"), "{printed}");
    let (given_out, served_twice) = outcome(&printed, "without the attribute:").unwrap();
    assert!(given_out > 100 || served_twice > 0, "{printed}");
    assert_eq!(
        temp.path().read_dir().unwrap().count(),
        0,
        "files were left behind"
    );
}

#[tokio::test]
async fn flash_sale_is_exact_on_redis() {
    let redis = RedisServer::builder().password(PASSWORD).start();
    let printed = assert_exact_sale(example("flash_sale").env("DISTLOCK_URL", redis.url())).await;

    assert!(
        redis.script_calls() >= 4,
        "each server has to lock through Redis"
    );
    assert!(!printed.contains(PASSWORD), "{printed}");
}

#[tokio::test]
async fn flash_sale_exit_status_follows_the_locked_count() {
    let _load = HEAVY_LOAD.lock().await;
    // Each process has a memory store of its own, so the servers do not exclude each other.
    let (succeeded, printed) = run(example("flash_sale").env("DISTLOCK_URL", "memory://")).await;

    // The race is likely but not certain, so the status is checked against the count.
    let locked = outcome(&printed, "with #[distributed_lock]:").expect(&printed);
    assert_eq!(succeeded, locked == (100, 0), "{printed}");
}

#[tokio::test]
async fn flash_sale_refuses_a_wrong_password_without_printing_it() {
    let redis = RedisServer::builder().password("another").start();
    let url = format!("redis://:{PASSWORD}@{}", redis.address());
    let (succeeded, printed) = run(example("flash_sale").env("DISTLOCK_URL", url)).await;

    assert!(!succeeded, "{printed}");
    assert!(!printed.contains(PASSWORD), "{printed}");
    assert!(printed.contains("WRONGPASS"), "{printed}");
    assert!(!printed.contains("given out"), "{printed}");
}

#[tokio::test]
async fn flash_sale_raises_a_low_soft_limit_on_open_files() {
    let printed = assert_exact_sale(&mut flash_sale_under_ulimit("-Sn 256")).await;
    assert!(printed.contains("1000 claims, 1000 at once"), "{printed}");
}

#[tokio::test]
async fn flash_sale_stays_within_a_low_hard_limit_on_open_files_and_ignores_proxy_variables() {
    let refusing = ReservedPort::any();
    let proxy = format!("http://{}", refusing.address());
    let mut sale = flash_sale_under_ulimit("-n 256");
    sale.envs(["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"].map(|name| (name, &proxy)));
    let printed = assert_exact_sale(sale.env_remove("no_proxy").env_remove("NO_PROXY")).await;
    assert!(printed.contains("1000 claims, 192 at once"), "{printed}");
}

#[tokio::test]
async fn flash_sale_servers_end_with_a_killed_parent() {
    let temp = tempfile::tempdir().unwrap();
    let mut sale = example("flash_sale");
    let mut parent = sale
        .env("TMPDIR", temp.path())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    read_line_containing(&mut parent, "4 server processes").await;
    parent.start_kill().unwrap();

    // The servers share the parent's stderr, which closes only when the last of them is gone.
    let ended = timeout(HANG, parent.wait_with_output()).await;
    assert!(ended.is_ok(), "a server outlived its parent");
}

struct CouponService {
    origin: String,
    client: Client,
    _process: Child,
}

impl CouponService {
    async fn start(redis: &RedisServer) -> Self {
        let mut process = example("coupon_service")
            .env("REDIS_URL", redis.url())
            .env("LISTEN", "127.0.0.1:0")
            .spawn()
            .unwrap();
        let line = read_line_containing(&mut process, "listening on").await;
        Self {
            origin: line.rsplit(' ').next().unwrap().to_owned(),
            client: Client::builder().no_proxy().timeout(HANG).build().unwrap(),
            _process: process,
        }
    }

    async fn add(&self, coupon_id: &str) -> Response {
        let url = format!("{}/api/v1/coupon/add?coupon_id={coupon_id}", self.origin);
        self.client.get(url).send().await.unwrap()
    }
}

#[tokio::test]
async fn two_coupon_services_give_out_exactly_the_stock() {
    let _load = HEAVY_LOAD.lock().await;
    let redis = RedisServer::start();
    redis.run(&["SET", "coupon:7:stock", "25"]);
    let services = [
        CouponService::start(&redis).await,
        CouponService::start(&redis).await,
    ];

    let responses = join_all(
        services
            .iter()
            .cycle()
            .take(60)
            .map(|service| service.add("7")),
    )
    .await;

    let count = |status| {
        responses
            .iter()
            .filter(|response| response.status() == status)
            .count()
    };
    assert_eq!((count(StatusCode::OK), count(StatusCode::GONE)), (25, 35));
    assert_eq!(redis.query::<u64>(&["GET", "coupon:7:stock"]), 0);
}

#[tokio::test]
async fn coupon_service_answers_409_while_another_program_holds_the_lock() {
    let redis = RedisServer::start();
    redis.run(&["SET", "coupon:7:stock", "1"]);
    let service = CouponService::start(&redis).await;
    redis.run(&["SET", "lock:coupon:7", "theirs", "NX", "PX", "600000"]);

    let response = service.add("7").await;

    assert_eq!(response.status(), StatusCode::CONFLICT);
    assert!(response.headers().contains_key("retry-after"));
    assert_eq!(redis.query::<u64>(&["GET", "coupon:7:stock"]), 1);
}

#[tokio::test]
async fn coupon_service_refuses_unknown_and_malformed_coupons() {
    let redis = RedisServer::start();
    let service = CouponService::start(&redis).await;

    assert_eq!(service.add("8").await.status(), StatusCode::NOT_FOUND);
    assert_eq!(service.add("seven").await.status(), StatusCode::BAD_REQUEST);
    assert!(!redis.exists("lock:coupon:8"));
}

/// What the example prints on `memory://`, and on Redis.
async fn on_each_store(name: &str) -> [String; 2] {
    let redis = RedisServer::start();
    let (on_memory, on_redis) = (&mut example(name), &mut example(name));
    let runs = tokio::join!(
        run(on_memory),
        run(on_redis.env("DISTLOCK_URL", redis.url()))
    );
    assert!(redis.script_calls() > 0);
    [runs.0, runs.1].map(|(succeeded, printed)| {
        assert!(succeeded, "{printed}");
        printed
    })
}

#[tokio::test]
async fn bank_transfers_keep_the_total() {
    for printed in on_each_store("bank_transfer").await {
        assert!(printed.contains("hold 300 of 300"), "{printed}");
    }
}

#[tokio::test]
async fn the_capped_api_sees_three_calls_at_once() {
    for printed in on_each_store("capped_api").await {
        assert_eq!(printed, "12 calls, at most 3 at once\n");
    }
}

#[tokio::test]
async fn the_nightly_job_runs_once() {
    for printed in on_each_store("nightly_job").await {
        let count = |text| printed.matches(text).count();
        assert_eq!((count("sends"), count("skipped")), (1, 2), "{printed}");
    }
}

#[tokio::test]
async fn each_candidate_leads_in_a_later_term_and_steps_down() {
    for printed in on_each_store("leader").await {
        // On a loaded machine a leader may print that it steps down after the next has begun, so
        // the lines of each candidate are checked separately.
        for name in ["north ", "south "] {
            let said = printed.lines().filter_map(|line| line.strip_prefix(name));
            let steps: Vec<_> = said.flat_map(|said| said.split(' ').next()).collect();
            assert_eq!(steps, ["leads,", "steps"], "{printed}");
        }
        let terms = printed.lines().filter_map(|line| line.split_once("term "));
        let terms: Vec<u64> = terms.map(|(_, term)| term.parse().unwrap()).collect();
        assert!(terms[0] < terms[1], "{printed}");
    }
}

#[tokio::test]
async fn only_a_spawned_call_keeps_its_commit_inside_the_lock_when_the_client_hangs_up() {
    let (succeeded, printed) = run(&mut example("disconnect")).await;
    let expected = "awaited: the commit ended outside the lock\n\
                    spawned: the commit ended inside the lock\n";
    assert_eq!((succeeded, printed.as_str()), (true, expected));
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn prometheus_is_served_the_metrics() {
    let mut server = example("prometheus")
        .env("LISTEN", "127.0.0.1:0")
        .spawn()
        .unwrap();
    let line = read_line_containing(&mut server, "listening on ").await;
    let base = line.trim_start_matches("listening on ");
    let client = Client::builder().no_proxy().build().unwrap();
    let get = async |path| {
        client
            .get(format!("{base}{path}"))
            .send()
            .await
            .unwrap()
            .text()
            .await
    };
    assert_eq!(get("/claim/7").await.unwrap(), "claimed 7\n");
    let page = get("/metrics").await.unwrap();
    let line = r#"distlock_hold_seconds_bucket{template="coupon:<id>",le="+Inf"} 1"#;
    assert!(page.contains(line), "{page}");
}
