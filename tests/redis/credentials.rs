//! Passwords that change, and passwords in the wrong place.

use std::future::pending;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use distlock::{Credentials, ErrorKind, Locker, LockerBuilder};
use distlock_test_support::{
    Cluster, RedisServer, RedlockGroup, SentinelGroup, assert_busy, assert_free, builder,
    eventually, queue_up, soon, waiters_reach, with_option,
};
use tracing::Level;

use crate::fixture::*;
use crate::logs::Logs;

/// Gives the user `locks` this password alone, and closes its connections.
fn set_password(servers: &[RedisServer], password: &str) {
    let password = format!(">{password}");
    for server in servers {
        let rules = ["on", "resetpass", &password, "~*", "&*", "+@all"];
        server.run(&[&["ACL", "SETUSER", "locks"], &rules[..]].concat());
        server.run(&["CLIENT", "KILL", "USER", "locks"]);
    }
}

fn with_file(url: &str, file: &Path) -> String {
    let url = url.replacen("://", "://locks@", 1);
    with_option(&url, &format!("password_file={}", file.display()))
}

async fn assert_survives_a_change(
    servers: &[RedisServer],
    builder: LockerBuilder,
    save: impl Fn(&str),
) {
    let change = |password| {
        save(password);
        set_password(servers, password);
    };
    change("first");
    let locker = builder.connect().await.unwrap();
    let guard = locker.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    change("second");
    assert_outlasts_its_ttl(&guard).await;
    guard.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_survives_a_change_of_the_password_file_in_every_deployment() {
    let (server, redlock) = ([RedisServer::start()], RedlockGroup::start(3));
    let (cluster, sentinel) = (Cluster::start(), SentinelGroup::start());
    let check = async |servers: &[RedisServer], url: String| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let save = |password: &str| std::fs::write(&file, format!("{password}\n")).unwrap();
        assert_survives_a_change(servers, builder(&with_file(&url, file.path())), save).await;
    };
    tokio::join!(
        check(&server, server[0].url()),
        check(&redlock.servers, redlock.url()),
        check(&cluster.servers, cluster.url()),
        check(&sentinel.servers, sentinel.url()),
    );
}

#[tokio::test]
async fn a_lease_survives_a_change_of_the_providers_password() {
    let server = [RedisServer::start()];
    let vault = Arc::new(Mutex::new(String::new()));
    let provider = {
        let vault = vault.clone();
        move || {
            let password = vault.lock().unwrap().clone();
            async move {
                // A provider may use tokio's timers and tasks.
                tokio::spawn(tokio::time::sleep(Duration::from_millis(1))).await?;
                Ok(Credentials::new("locks", password))
            }
        }
    };
    let save = |password: &str| *vault.lock().unwrap() = password.to_owned();
    assert_survives_a_change(
        &server,
        builder(&server[0].url()).credentials(provider),
        save,
    )
    .await;
}

#[tokio::test]
async fn the_time_between_the_change_in_the_store_and_in_the_file_is_an_outage() {
    let logs = Logs::collect();
    let (server, file) = (
        [RedisServer::start()],
        tempfile::NamedTempFile::new().unwrap(),
    );
    set_password(&server, "outdated-secret");
    std::fs::write(&file, "outdated-secret").unwrap();
    let url = with_file(&server[0].url(), file.path());
    let (holder, locker) = (connect(&url).await, connect(&url).await);
    let guard = holder.lock(KEY).await.unwrap();
    let waiter = queue_up(&locker, KEY);
    waiters_reach(&holder, KEY, 1).await;

    set_password(&server, "current-secret");
    let refused = assert_fails_with(guard.release().await, ErrorKind::Unavailable, "WRONGPASS");
    assert!(!refused.contains("-secret"), "{refused}");
    assert_config_error(&url, "WRONGPASS").await;
    std::fs::write(&file, "current-secret").unwrap();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
    assert_eq!(logs.levels_of("-secret"), [Level::WARN; 0]);
}

#[tokio::test]
async fn a_password_file_works_as_editors_save_it_or_names_its_fault() {
    let (server, dir) = ([RedisServer::start()], tempfile::tempdir().unwrap());
    set_password(&server, " pä ss ");
    let file = dir.path().join("password");
    let url = with_file(&server[0].url(), &file);
    assert_config_error(&url, "cannot be read").await;
    for text in [" pä ss ", " pä ss \n", "\u{feff} pä ss \r\n"] {
        std::fs::write(&file, text).unwrap();
        assert_free(&connect(&url).await, KEY).await;
    }
    for (bytes, cause) in [
        (" pä ss \n\n".into(), "WRONGPASS"),
        (b"\n".to_vec(), "is empty"),
        (b"\xFF\xFEp\0".to_vec(), "not UTF-8"),
        (vec![b'x'; 70_000], "limit of 64 KiB"),
    ] {
        std::fs::write(&file, bytes).unwrap();
        assert_config_error(&url, cause).await;
    }
    assert_config_error(&url.replace("locks@", "locks:other@"), "both").await;
}

#[tokio::test]
async fn a_provider_that_fails_hangs_blocks_or_panics_is_an_outage_and_stops_no_other_renewal() {
    let server = RedisServer::start();
    let other = connect(&server.url()).await;
    let guard = other.lock(KEY).ttl(SHORT_TTL).await.unwrap();
    let unblock = Arc::new(Barrier::new(2));
    let check = async |fault: &'static str, cause| {
        let (calls, unblock) = (AtomicUsize::new(0), unblock.clone());
        let provider = move || {
            let (is_first, unblock) = (calls.fetch_add(1, SeqCst) == 0, unblock.clone());
            assert!(!is_first || fault != "panics at once", "hunter2");
            async move {
                match fault {
                    _ if !is_first => {}
                    "fails" => Err("the vault is sealed")?,
                    "hangs" => pending().await,
                    "blocks" => drop(unblock.wait()),
                    _ => panic!("hunter2"),
                }
                Ok(Credentials::new("default", "any"))
            }
        };
        let builder = builder(&server.url()).request_timeout(SHORT_TIMEOUT * 2);
        let locker = builder.credentials(provider).connect_lazy().unwrap();
        let message = assert_fails_with(
            try_once(&locker, fault).await,
            ErrorKind::Unavailable,
            cause,
        );
        assert!(!message.contains("hunter2"), "{message}");
        eventually("it recovers", async || locker.status(KEY).await.is_ok()).await;
    };
    tokio::join!(
        check("fails", "provider failed: the vault is sealed"),
        check("hangs", "provider did not answer"),
        check("blocks", "provider did not answer"),
        check("panics", "provider panicked"),
        check("panics at once", "provider panicked"),
        assert_outlasts_its_ttl(&guard),
    );
    unblock.wait();
    assert_busy(&connect(&server.url()).await, KEY).await;
}

#[tokio::test]
async fn a_provider_is_not_dropped_on_the_thread_that_renews_leases() {
    struct Client(Arc<Mutex<Option<std::thread::Thread>>>);
    impl Drop for Client {
        fn drop(&mut self) {
            *self.0.lock().unwrap() = Some(std::thread::current());
        }
    }

    let server = RedisServer::start();
    // Which of its owners drops the provider depends on the order in which they end.
    for _ in 0..20 {
        let dropped_on = Arc::new(Mutex::new(None));
        let client = Client(dropped_on.clone());
        let provider = move || {
            let _captured = &client;
            async { Ok(Credentials::new("default", "any")) }
        };
        let locker = builder(&server.url()).credentials(provider).connect();
        drop(locker.await.unwrap());
        let thread = || dropped_on.lock().unwrap().clone();
        eventually("it is dropped", async || thread().is_some()).await;
        assert_ne!(thread().unwrap().name(), Some("distlock"));
    }
}

#[test]
fn a_provider_needs_no_runtime_of_the_callers_and_is_not_asked_without_a_connection() {
    let server = RedisServer::builder().password("hunter2").start();
    let calls = Arc::new(AtomicUsize::new(0));
    let connect = |url: String| {
        let calls = calls.clone();
        let builder = Locker::builder(url).credentials(move || {
            calls.fetch_add(1, SeqCst);
            async { Ok(Credentials::new("", "hunter2")) }
        });
        builder.connect_lazy().unwrap()
    };
    let locker = connect(format!("redis://:outdated@{}", server.address()));
    drop(
        connect("memory://".to_owned())
            .lock(KEY)
            .blocking()
            .unwrap(),
    );
    assert_eq!(calls.load(SeqCst), 0);
    locker
        .lock(KEY)
        .blocking()
        .unwrap()
        .release_blocking()
        .unwrap();
    assert_eq!(calls.load(SeqCst), 1);
}

#[tokio::test]
async fn text_without_a_colon_is_a_user_and_a_failed_login_says_how_to_write_a_password() {
    let server = RedisServer::builder().password("hunter2").start();
    server.run(&[
        "ACL", "SETUSER", "open", "on", "nopass", "~*", "&*", "+@all",
    ]);
    assert_free(
        &connect(&format!("redis://open@{}", server.address())).await,
        KEY,
    )
    .await;

    let without_auth = RedisServer::builder().without("AUTH").start();
    for address in [server.address(), without_auth.address()] {
        let message =
            assert_config_error(&format!("redis://hunter2@{address}"), "://:password@").await;
        assert!(!message.contains("hunter2"), "{message}");
    }
}
