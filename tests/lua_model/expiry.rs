//! Kvrocks lets a key expire between two commands of one script, which Redis never does. These
//! tests make that happen before each command of an acquire, a renewal and a release in turn.

use distlock_test_support::RedisServer;
use redis::Value;

use crate::model::Mode;
use crate::server::{
    CHANNEL, HOUR, Scripts, before_each_command, entry, listening_owner, redisson_call, token,
};

/// The lease of whatever is there before the operation. Most operations ask for an [`HOUR`].
const OLD_LEASE: &str = "600000";

/// Before the command at which `countdown` reaches zero, this removes the keys in `expiring`, except
/// those that the script has already made to last longer.
const EXPIRE: &str = "
if server.call('DECR', 'countdown') == 0 then
  for _, key in ipairs(server.call('LRANGE', 'expiring', 0, -1)) do
    local left = server.call('PTTL', key)
    if left >= 0 and left <= 600000 then server.call('DEL', key) end
  end
end";

const KEYS: [&str; 4] = ["lock", "holders", "queue", "fence"];

/// Runs `prepare`, `operation` and `check` once for each command that the operation sends, with
/// `expiring` gone just before that command. No key may be left without an expiry. In the last run
/// nothing expires, and its reply is returned.
fn expire_at_each_command<T: Clone>(
    server: &RedisServer,
    expiring: &[&str],
    prepare: impl Fn(),
    operation: impl Fn() -> T,
    check: impl Fn(T),
) -> T {
    let mut command = 0;
    loop {
        command += 1;
        println!("{expiring:?} expire before command {command}");
        server.run(&[&["DEL", "countdown", "expiring"], &KEYS[..]].concat());
        prepare();
        server.run(&[&["RPUSH", "expiring"], expiring].concat());
        server.run(&["SET", "countdown", &command.to_string()]);
        let reply = operation();
        check(reply.clone());
        for key in KEYS {
            assert_ne!(server.pttl(key), -1, "{key} has no expiry");
        }
        if server.query::<i64>(&["GET", "countdown"]) > 0 {
            assert!(command > 1, "the prelude saw no command");
            return reply;
        }
    }
}

fn is_extended(server: &RedisServer, key: &str) -> bool {
    server.pttl(key) > OLD_LEASE.parse().unwrap()
}

fn redisson(server: &RedisServer, verb: &str, ms: &str) -> Value {
    server.execute(&redisson_call(&before_each_command(EXPIRE), verb, ms))
}

/// Tries each of the `verbs` in `mode`, with each kind of holder and of queue. They are the verbs
/// of `lock.lua`, and three more that `operation` below explains.
fn assert_lock_script_survives_expiry(mode: Mode, verbs: &[&str]) {
    let server = RedisServer::kvrocks();
    let scripts = Scripts::load_with(&server, &before_each_command(EXPIRE));
    let mut listener = server.new_connection();
    let mut listener = listener.as_pubsub();
    listener.subscribe(CHANNEL).unwrap();

    let me = listening_owner(1, mode);
    let (writer, reader) = (
        listening_owner(2, Mode::Exclusive),
        listening_owner(3, Mode::Shared),
    );
    let next = listening_owner(4, Mode::Exclusive);
    let with_timestamp = format!("!1 {}", entry(me));
    let queues = [
        vec![],
        vec![entry(me)],
        vec![with_timestamp],
        vec![entry(next)],
        vec![entry(me), entry(next)],
    ];

    for holder in [None, Some(me), Some(writer), Some(reader)] {
        for waiters in &queues {
            let prepare = || {
                if let Some(holder) = holder {
                    assert_eq!(scripts.run("acquire", holder, OLD_LEASE, ""), 1);
                }
                for waiter in waiters {
                    server.run(&["RPUSH", "queue", waiter]);
                    server.run(&["PEXPIRE", "queue", OLD_LEASE]);
                }
            };
            let is_queued = waiters.iter().any(|it| it.ends_with(&entry(me)));
            let own_entry = if is_queued { entry(me) } else { String::new() };
            for &verb in verbs {
                // A server of a Redlock has no queue.
                if verb == "vote" && !waiters.is_empty() {
                    continue;
                }
                println!("{verb} as {mode:?}, held by {holder:?}, with the queue {waiters:?}");
                let operation = || match verb {
                    "acquire" | "enqueue" => scripts.run(verb, me, HOUR, &entry(me)),
                    // The server stalls for so long that the new lease itself runs out.
                    "stalled" => scripts.run("acquire", me, OLD_LEASE, &entry(me)),
                    "keep" => scripts.run("release", me, HOUR, &own_entry),
                    "release" => scripts.run(verb, me, "0", &own_entry),
                    "renew.lua" => scripts.fast_renew(me),
                    _ => scripts.run(verb, me, HOUR, ""),
                };
                let check = |reply: i64| match verb {
                    _ if reply == 0 => {}
                    "stalled" => {}
                    "release" => assert!(!scripts.holders().contains(&token(me))),
                    "keep" => assert_eq!(scripts.holders(), [token(me) + "~"]),
                    "renew_holder" => {
                        assert!(is_extended(&server, "holders"), "the holders are gone")
                    }
                    "renew_marker" => assert!(is_extended(&server, "lock"), "the lock is gone"),
                    _ => {
                        assert!(is_extended(&server, "lock"), "the lock is gone");
                        assert!(scripts.holders().contains(&token(me)));
                    }
                };
                for expiring in [&["lock", "holders"][..], &["holders"], &["queue"]] {
                    let reply =
                        expire_at_each_command(&server, expiring, prepare, operation, check);
                    assert!(holder != Some(me) || reply > 0, "the holder was refused");
                }
            }
        }
    }
}

#[test]
fn an_exclusive_lock_that_expires_within_a_script_is_neither_granted_nor_stranded() {
    assert_lock_script_survives_expiry(
        Mode::Exclusive,
        &[
            "acquire",
            "enqueue",
            "stalled",
            "vote",
            "renew.lua",
            "release",
            "keep",
        ],
    );
}

#[test]
fn a_shared_lock_that_expires_within_a_script_is_neither_granted_nor_stranded() {
    assert_lock_script_survives_expiry(
        Mode::Shared,
        &[
            "acquire",
            "stalled",
            "vote",
            "renew",
            "renew_holder",
            "renew_marker",
            "release",
            "keep",
        ],
    );
}

#[test]
fn a_permit_that_expires_within_a_script_is_neither_granted_nor_stranded() {
    assert_lock_script_survives_expiry(Mode::Permits(1), &["acquire", "renew", "keep"]);
}

#[test]
fn a_redisson_lock_that_expires_within_a_script_is_neither_granted_nor_stranded() {
    let server = RedisServer::kvrocks();
    let run = |verb, ms| redisson(&server, verb, ms);
    let prepare = || assert_eq!(run("acquire", OLD_LEASE), Value::Int(1));

    for (verb, ms) in [
        ("acquire", HOUR),
        ("renew", HOUR),
        ("release", HOUR),
        ("release", OLD_LEASE),
    ] {
        println!("{verb} {ms}");
        let check = |reply| match (verb, reply) {
            ("renew" | "release", Value::Int(0)) | ("acquire", Value::Array(_)) => {}
            (_, reply) => {
                assert_eq!(reply, Value::Int(1));
                assert!(
                    ms != HOUR || is_extended(&server, "lock"),
                    "the lock is gone"
                );
            }
        };
        let reply = expire_at_each_command(&server, &["lock"], prepare, || run(verb, ms), check);
        assert_eq!(reply, Value::Int(1));
    }
}

#[test]
fn the_status_of_a_lock_that_expires_within_the_script_is_free_or_has_a_time_left() {
    let server = RedisServer::kvrocks();
    let scripts = Scripts::load_with(&server, &before_each_command(EXPIRE));
    let me = listening_owner(1, Mode::Exclusive);
    let check = |status: Value| {
        let left = status.as_sequence().map(|fields| &fields[1]);
        assert!(matches!(left, None | Some(Value::Int(0..))), "{status:?}");
    };

    let prepare = || assert_eq!(scripts.run("acquire", me, OLD_LEASE, ""), 1);
    let status = || server.execute::<[Value; 1]>(&scripts.call("status", me, "0", ""))[0].clone();
    assert_ne!(
        expire_at_each_command(&server, &["lock"], prepare, status, check),
        Value::Int(0)
    );

    let prepare = || assert_eq!(redisson(&server, "acquire", OLD_LEASE), Value::Int(1));
    let status = || redisson(&server, "status", "0");
    assert_ne!(
        expire_at_each_command(&server, &["lock"], prepare, status, check),
        Value::Int(0)
    );
}
