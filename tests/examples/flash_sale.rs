//! The flash sale, which runs four server processes without the lock and then with it.

use std::process::Stdio;

use distlock_test_support::{RedisServer, ReservedPort};
use tokio::process::Command;
use tokio::time::timeout;

use crate::fixture::{BUILT_EXAMPLES, HANG, HEAVY_LOAD, Program, command, example, run};

const PASSWORD: &str = "open-sesame";

fn flash_sale_under_ulimit(flags: &str) -> Command {
    let mut shell = command("sh");
    shell
        .arg("-c")
        .arg(format!("ulimit {flags} && exec \"$0\""));
    shell.arg(BUILT_EXAMPLES.join("flash_sale"));
    shell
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
    let mut parent = Program::start(sale.env("TMPDIR", temp.path()).stderr(Stdio::piped()));
    parent.read_after("4 server processes").await;
    parent.child.start_kill().unwrap();

    // The servers share the parent's stderr, which closes only when the last of them is gone.
    let ended = timeout(HANG, parent.child.wait_with_output()).await;
    assert!(ended.is_ok(), "a server outlived its parent");
}
