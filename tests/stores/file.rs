//! `file://`, beside other processes that use the same directory.

use std::fs::{self, File};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{Flavor, TEST_TIMEOUT, assert_busy, assert_fails, assert_free, soon};
use futures_util::FutureExt;
use tempfile::TempDir;

use crate::fixture::*;

/// The SHA-256 of `lock:coupon:7`.
const NAME: &str = "535509512f982cfe94947493fd081ccd9d6c7fd503abc49d568aefb581a86ebc.lock";

struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    async fn locker(&self) -> Locker {
        connect(&format!("file://{}", self.0.path().display())).await
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Leaves the file of a holder that was killed, in mode `x` or `s`.
    fn leave_record(&self, mode: &str) -> File {
        let record = format!("dl1 {mode} 1 0 1 host\nlock:{KEY}");
        fs::write(self.path(NAME), record).unwrap();
        File::open(self.path(NAME)).unwrap()
    }
}

/// Fails if `case` blocks its thread, or keeps its runtime from shutting down. A timer on that
/// runtime could not detect either, so `case` runs on another thread.
fn without_blocking(case: impl AsyncFnOnce() + Send + 'static) {
    let (done, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        Flavor::CurrentThread.runtime().block_on(case());
        done.send(())
    });
    outcome.recv_timeout(TEST_TIMEOUT).expect("the case ends");
}

#[test]
fn a_locked_directory_does_not_delay_a_release() {
    without_blocking(async || {
        let directory = Directory::new();
        let (locker, peer) = (directory.locker().await, directory.locker().await);
        let held = locker.lock(KEY).await.unwrap();
        let force_releaser = File::open(directory.path("")).unwrap();
        force_releaser.lock().unwrap();
        held.release().await.unwrap();
        assert_eq!(peer.status(KEY).await.unwrap(), None);
        drop(peer.lock(KEY).wait(Duration::ZERO).await.unwrap());

        force_releaser.unlock().unwrap();
        assert_free(&locker, KEY).await;
        assert!(!directory.path(NAME).exists());
    });
}

#[test]
fn force_release_waits_for_a_release_without_blocking() {
    without_blocking(async || {
        let directory = Directory::new();
        let locker = directory.locker().await;
        let _held = locker.lock(KEY).await.unwrap();
        let releaser = File::open(directory.path("")).unwrap();
        releaser.lock_shared().unwrap();
        let mut force_release = pin!(locker.force_release(KEY));
        assert!(force_release.as_mut().now_or_never().is_none());
        releaser.unlock().unwrap();
        assert!(force_release.await.unwrap().is_some());
    });
}

#[test]
fn a_locked_counter_does_not_keep_a_runtime_from_ending() {
    let directory = Directory::new();
    let counter = File::create(directory.path("fence")).unwrap();
    counter.lock().unwrap();
    without_blocking(async move || {
        let held = directory.locker().await.lock(KEY).await.unwrap();
        let fence = tokio::time::timeout(Duration::from_millis(200), held.fence());
        assert!(fence.await.is_err());
    });
}

/// In each case the other process has been suspended, either inside `status`, or as the last reader
/// while it removes the file.
#[tokio::test]
async fn a_single_try_waits_for_a_process_that_has_locked_the_file_but_is_not_a_holder() {
    for (record, is_reader) in [("s", true), ("s", false), ("x", false)] {
        let directory = Directory::new();
        let other = directory.leave_record(record);
        match record {
            "s" => other.lock().unwrap(),
            _ => other.lock_shared().unwrap(),
        }
        let request = directory.locker().await.lock(KEY).wait(Duration::ZERO);
        let request = if is_reader { request.shared() } else { request };
        let mut call = pin!(request.into_future());
        assert!(call.as_mut().now_or_never().is_none(), "{record}");
        other.unlock().unwrap();
        assert!(soon("it acquires", call).await.unwrap().is_held());
    }
}

#[tokio::test]
async fn a_process_that_stays_stopped_in_status_is_an_outage() {
    let directory = Directory::new();
    let other = directory.leave_record("x");
    other.lock_shared().unwrap();
    let builder = Locker::builder(format!("file://{}", directory.0.path().display()));
    let builder = builder.request_timeout(Duration::from_millis(200));
    let request = builder.connect().await.unwrap().lock(KEY);
    assert_fails(request.wait(Duration::ZERO).await, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_holder_of_either_mode_is_seen_and_keeps_a_writer_out() {
    let directory = Directory::new();
    let locker = directory.locker().await;
    for record in ["x", "s"] {
        let holder = directory.leave_record(record);
        match record {
            "x" => holder.lock().unwrap(),
            _ => holder.lock_shared().unwrap(),
        }
        assert_busy(&locker, KEY).await;
        assert!(locker.status(KEY).await.unwrap().is_some());
        holder.unlock().unwrap();
        assert_eq!(locker.status(KEY).await.unwrap(), None);
    }
}

#[tokio::test]
async fn status_and_list_make_no_caller_busy_on_a_free_key() {
    let directory = Directory::new();
    let (locker, observer) = (directory.locker().await, directory.locker().await);
    let is_done = Arc::new(AtomicBool::new(false));
    let both_run = Arc::new(Barrier::new(2));
    let observing = std::thread::spawn({
        let (is_done, both_run) = (is_done.clone(), both_run.clone());
        move || {
            Flavor::CurrentThread.runtime().block_on(async {
                both_run.wait();
                while !is_done.load(SeqCst) {
                    observer.status(KEY).await.unwrap();
                    observer.list("").await.unwrap();
                }
            });
        }
    });
    both_run.wait();
    let mut failures = Vec::new();
    for round in 0..4000 {
        // A holder changes a record only under its lock, so the observer's file must not be rewritten.
        let _ = fs::remove_file(directory.path(NAME));
        drop(directory.leave_record(["x", "s"][round % 2]));
        let request = locker.lock(KEY).wait(Duration::ZERO);
        let is_reader = round % 4 < 2;
        let request = if is_reader { request.shared() } else { request };
        failures.extend(request.await.err().map(|error| (round, error.kind())));
    }
    is_done.store(true, SeqCst);
    observing.join().unwrap();
    assert_eq!(failures, []);
}

#[tokio::test]
async fn concurrent_fences_differ() {
    let directory = Directory::new();
    let held = directory.locker().await.lock(KEY).await.unwrap();
    assert_fences_differ(&held).await;
}

#[tokio::test]
async fn a_shared_lock_is_listed_and_force_released_if_the_reader_files_are_unusable() {
    let directory = Directory::new();
    fs::write(directory.path("readers"), "not a directory").unwrap();
    let locker = directory.locker().await;
    let _reader = locker.lock(KEY).shared().await.unwrap();
    assert_eq!(locker.list("").await.unwrap()[0].holders.len(), 1);
    assert!(locker.force_release(KEY).await.unwrap().is_some());
    assert_free(&directory.locker().await, KEY).await;
}
