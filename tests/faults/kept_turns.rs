//! A process keeps its turn for a caller that comes straight back, and for nobody else.
//!
//! Two calls had one turn if the key had the same value during both bodies.

use std::time::Duration;

use distlock::Locker;
use distlock_test_support::{
    Flavor, LONG, RedisServer, SLOW_WORK_TIMEOUT, TestProcess, builder, eventually_blocking,
    is_child, within,
};
use redis::{Commands, Connection};
use tokio::runtime::Runtime;

use crate::fixture::{KEY, STORED_KEY, wait_for_empty_server};

/// Two other `Locker`s that call without end, so that one of them is always queued.
fn start_rivals(server: &RedisServer) -> Runtime {
    let runtime = Flavor::MultiThread.runtime();
    for _ in 0..2 {
        let rival = builder(&server.url()).local_handoff(Duration::ZERO);
        let rival = rival.connect_lazy().unwrap();
        runtime.spawn(async move {
            let body = |_| tokio::time::sleep(Duration::from_millis(1));
            while rival.lock(KEY).wait_forever().run(body).await.is_ok() {}
        });
    }
    runtime
}

struct Caller {
    locker: Locker,
    observer: Connection,
    /// The owner token of each call so far.
    tokens: Vec<String>,
}

impl Caller {
    fn new(url: &str, local_handoff: Duration) -> Self {
        let locker = builder(url).local_handoff(local_handoff).connect_lazy();
        let observer = redis::Client::open(url).unwrap().get_connection();
        Self {
            locker: locker.unwrap(),
            observer: observer.unwrap(),
            tokens: Vec::new(),
        }
    }

    fn stored_token(&mut self) -> Option<String> {
        let value: Option<String> = self.observer.get(STORED_KEY).unwrap();
        Some(value?.split_once('@')?.0.to_owned())
    }

    async fn call(&mut self, body_length: Duration) {
        let request = self.locker.lock(KEY);
        let body = async |_| {
            let token = self.stored_token().unwrap();
            self.tokens.push(token);
            std::thread::sleep(body_length);
        };
        request.run(body).await.unwrap();
    }

    fn turns(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.tokens.chunk_by(|a, b| a == b).map(<[_]>::len)
    }

    /// Calls until a turn has had this many calls. Below the limit, the turn is then kept once more.
    async fn call_until_a_turn_has(&mut self, calls: usize) {
        let calling = async {
            while self.turns().next_back() != Some(calls) {
                self.call(Duration::ZERO).await;
            }
        };
        within("the turn is kept", SLOW_WORK_TIMEOUT, calling).await;
    }

    fn has_the_key(&mut self) -> bool {
        self.stored_token().as_ref() == self.tokens.last()
    }
}

/// Runs `test` on a runtime of one thread, beside the rivals.
fn beside_rivals(local_handoff: Duration, test: impl AsyncFnOnce(&mut Caller)) {
    let server = RedisServer::start();
    let rivals = start_rivals(&server);
    Flavor::CurrentThread.runtime().block_on(async {
        test(&mut Caller::new(&server.url(), local_handoff)).await;
        rivals.shutdown_background();
        wait_for_empty_server(&server).await;
    });
}

#[test]
fn a_turn_has_up_to_ten_calls() {
    beside_rivals(LONG, async |caller| {
        for _ in 0..3 {
            caller.call_until_a_turn_has(10).await;
            caller.call(Duration::ZERO).await;
        }
        assert_eq!(caller.turns().max(), Some(10));
    });
}

#[test]
fn no_turn_is_kept_past_local_handoff() {
    for local_handoff in [Duration::ZERO, Duration::from_millis(2)] {
        beside_rivals(local_handoff, async |caller| {
            for _ in 0..50 {
                caller.call(local_handoff).await;
            }
            assert_eq!(caller.turns().max(), Some(1));
        });
    }
}

#[test]
fn no_turn_is_kept_for_a_caller_that_pauses() {
    beside_rivals(LONG, async |caller| {
        for _ in 0..50 {
            caller.call(Duration::ZERO).await;
            std::thread::sleep(Duration::from_micros(150));
        }
        assert_eq!(caller.turns().max(), Some(1));
    });
}

#[test]
fn a_key_that_nobody_else_wants_any_more_is_free_when_the_call_returns() {
    let server = RedisServer::start();
    let mut caller = Caller::new(&server.url(), LONG);
    // Each call waits for a holder that then wants the key no more.
    let holder = builder(&server.url()).connect_lazy().unwrap();
    Flavor::CurrentThread.runtime().block_on(async {
        let rivals = start_rivals(&server);
        caller.call_until_a_turn_has(2).await;
        rivals.shutdown_background();
        wait_for_empty_server(&server).await;
        for _ in 0..20 {
            let guard = holder.lock(KEY).await.unwrap();
            let calls = async {
                for _ in 0..5 {
                    caller.call(Duration::ZERO).await;
                }
            };
            tokio::join!(calls, guard.release()).1.unwrap();
            assert_eq!(caller.stored_token(), None);
        }
    });
}

#[test]
fn the_lock_goes_on_while_the_runtime_is_blocked() {
    beside_rivals(LONG, async |caller| {
        caller.call_until_a_turn_has(2).await;
        eventually_blocking("the turn ends", || !caller.has_the_key());
    });
}

#[test]
fn status_and_shutdown_find_the_turn_ended() {
    beside_rivals(LONG, async |caller| {
        for _ in 0..10 {
            caller.call_until_a_turn_has(2).await;
            caller.locker.status(KEY).await.unwrap();
            assert!(!caller.has_the_key());
            caller.call(Duration::ZERO).await;
        }
        caller.call_until_a_turn_has(2).await;
        caller.locker.shutdown().await;
        assert!(!caller.has_the_key());
    });
}

#[test]
fn a_call_that_cannot_use_the_turn_gets_a_grant_of_its_own() {
    beside_rivals(LONG, async |caller| {
        caller.call_until_a_turn_has(2).await;
        let reader = caller.locker.lock(KEY).shared().await.unwrap();
        assert_eq!(caller.stored_token().unwrap(), "dl1+s");
        reader.release().await.unwrap();
    });
}

#[tokio::test]
#[ignore = "not a test: the entry point of a process that exits during its turn"]
async fn main() {
    if is_child() {
        let mut caller = Caller::new(&std::env::var("SERVER_URL").unwrap(), LONG);
        caller.call_until_a_turn_has(2).await;
        std::process::exit(0);
    }
}

#[test]
fn a_process_that_exits_during_its_turn_releases_the_key() {
    let server = RedisServer::start();
    let _rivals = start_rivals(&server);
    for _ in 0..5 {
        let mut child = TestProcess::start("kept_turns::main", &[("SERVER_URL", &server.url())]);
        eventually_blocking("it exits", || child.process.exit_status().is_some());
        assert!(child.process.exit_status().unwrap().success());
        let value = server.get(STORED_KEY).unwrap_or_default();
        let pid = format!(":{}:", child.process.pid());
        assert!(!String::from_utf8(value).unwrap().contains(&pid));
    }
}
