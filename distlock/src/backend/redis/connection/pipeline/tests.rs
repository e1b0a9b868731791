//! Tests the pipeline and its matcher against the frames that a server could send.
//!
//! Request number `n` uses the key `n`, and every reply and error is derived from its command's
//! first key. So a test can tell if a caller gets another caller's reply.

use futures_util::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use redis::{Parser, Value, from_redis_value_ref, parse_redis_value};

use super::*;
use crate::backend::redis::connection::frame::Frame;
use crate::backend::redis::connection::matcher::{Event, FatalFrame};
use crate::backend::redis::connection::reply::{ReplyFuture, SendResult};
use crate::backend::redis::protocol::{KeySpace, LockOwner, OpKind};
use crate::types::error::Error;
use crate::types::options::Mode;

#[derive(Clone, Copy, Debug)]
enum Step {
    SetNx,
    FastRelease,
    FastRenew,
    Fence,
    FenceAsking,
    Commands,
    Subscribe(u8),
    Unsubscribe(u8),
    /// Writes the requests since the last one, so that they can share calls.
    Flush,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    use Step::*;
    let plain = [
        SetNx,
        FastRelease,
        FastRenew,
        Fence,
        FenceAsking,
        Commands,
        Flush,
    ];
    let step = prop_oneof![
        3 => prop::sample::select(plain.to_vec()),
        1 => (0..2_u8).prop_map(Subscribe),
        1 => (0..2_u8).prop_map(Unsubscribe),
    ];
    prop::collection::vec(step, 1..30)
}

/// Pushes that a server can send at any time.
const PUSHES: [&str; 5] = [
    ">3\r\n$7\r\nmessage\r\n$2\r\nc0\r\n$1\r\n1\r\n",
    ">3\r\n$8\r\nsmessage\r\n$2\r\nc1\r\n$0\r\n\r\n",
    "*3\r\n$7\r\nmessage\r\n$2\r\nc0\r\n$1\r\n1\r\n",
    ">2\r\n$10\r\ninvalidate\r\n_\r\n",
    ">3\r\n$12\r\nsunsubscribe\r\n$2\r\nc0\r\n:0\r\n",
];

/// For one command: the pushes that arrive before its reply, and whether that reply is an error.
fn server_behavior() -> impl Strategy<Value = (Vec<&'static str>, bool)> {
    let pushes = prop::collection::vec(prop::sample::select(PUSHES.to_vec()), 0..3);
    (pushes, prop::bool::weighted(0.25))
}

fn parse(text: &str) -> Value {
    parse_redis_value(text.as_bytes()).unwrap()
}

fn request(step: Step, n: u64) -> (Request, ReplyFuture) {
    let names = KeySpace::new(String::new());
    let owner = LockOwner::new(&names, &n.to_string().into(), n, Mode::Exclusive);
    let op = |kind| Payload::Op(Op::new(kind, &owner, 1));
    let payload = match step {
        Step::SetNx => op(OpKind::SetNx),
        Step::FastRelease => op(OpKind::FastRelease),
        Step::FastRenew => op(OpKind::FastRenew),
        Step::Fence | Step::FenceAsking => op(OpKind::Fence),
        _ => Payload::Commands(vec![cmd("MGET").arg(n).clone(); 2]),
    };
    let flags = SendFlags {
        access: Access::Write,
        unbatched: false,
        asking: matches!(step, Step::FenceAsking),
    };
    let (reply, future) = ReplySender::new();
    let request = Request {
        payload,
        flags,
        reply,
    };
    (request, future)
}

/// Sends the steps, and returns the callers by their numbers.
fn write(pipeline: &mut Pipeline, steps: &[Step]) -> Vec<(u64, Step, ReplyFuture)> {
    let (mut batch, mut callers) = (Vec::new(), Vec::new());
    for (n, &step) in (1..).zip(steps) {
        let channel = |index| Arc::from(format!("c{index}").as_bytes());
        let is_sharded = pipeline.has_shard_channels();
        match step {
            Step::Flush => {
                // Makes the next write ask for the role.
                pipeline.role_checked_at -= ROLE_CHECK_INTERVAL * 2;
                pipeline.send(batch.drain(..));
            }
            Step::Subscribe(index) => {
                let change = [
                    SubscriptionChange::Subscribe,
                    SubscriptionChange::ShardSubscribe,
                ][usize::from(is_sharded)];
                pipeline.change_subscription(change, channel(index));
            }
            Step::Unsubscribe(index) => {
                let changes = [
                    SubscriptionChange::Unsubscribe,
                    SubscriptionChange::ShardUnsubscribe,
                ];
                pipeline.change_subscription(changes[usize::from(is_sharded)], channel(index));
            }
            _ => {
                let (request, future) = request(step, n);
                batch.push(request);
                callers.push((n, step, future));
            }
        }
    }
    pipeline.send(batch.into_iter());
    callers
}

fn commands(mut bytes: &[u8]) -> Vec<Vec<String>> {
    let mut parser = Parser::new();
    let text = |word: &Vec<u8>| String::from_utf8_lossy(word).into_owned();
    std::iter::from_fn(|| parser.parse_value(&mut bytes).ok())
        .map(|command| from_redis_value_ref::<Vec<Vec<u8>>>(&command).unwrap())
        .map(|words| words.iter().map(text).collect())
        .collect()
}

/// The numbers of the requests that a command serves.
fn keys(command: &[String]) -> Vec<u64> {
    let keys = match &*command[0] {
        "EVAL" | "EVALSHA" => &command[3..3 + command[2].parse::<usize>().unwrap()],
        "SET" | "MGET" => &command[1..2],
        _ => &[],
    };
    keys.iter().flat_map(|key| key.parse()).collect()
}

fn success_reply(command: &[String]) -> String {
    let keys = keys(command);
    let bulk = |text: &str| format!("${}\r\n{text}\r\n", text.len());
    match &*command[0] {
        "SET" => ["+OK\r\n", "_\r\n"][keys[0] as usize % 2].to_owned(),
        "MGET" => format!("*1\r\n:{}\r\n", keys[0]),
        // Only `lock.lua` is given auxiliary keys.
        "EVAL" | "EVALSHA" if command[2] != keys.len().to_string() => {
            let numbers = String::from_iter(keys.iter().map(|n| format!(":{n}\r\n")));
            format!("*{}\r\n{numbers}", keys.len())
        }
        "EVAL" | "EVALSHA" => bulk(&String::from_iter(keys.iter().map(|n| (n % 2).to_string()))),
        "ASKING" => "+OK\r\n".to_owned(),
        "HELLO" => format!("%1\r\n{}{}", bulk("role"), bulk("master")),
        "WAIT" => ":1\r\n".to_owned(),
        "PING" => bulk(&command[1]),
        change => format!(">3\r\n{}{}:1\r\n", bulk(change), bulk(&command[1])),
    }
}

fn error_reply(n: u64) -> String {
    format!("-LOADING {n}\r\n")
}

fn is_own(step: Step, n: u64, value: &Value) -> bool {
    let (error, number) = (parse(&error_reply(n)), Value::Int(n as i64));
    match step {
        Step::Commands => value.as_sequence().is_some_and(|values| {
            let read = Value::Array(vec![number]);
            values.len() == 2 && values.iter().all(|it| *it == error || *it == read)
        }),
        _ if *value == error => true,
        Step::SetNx => *value == [Value::Okay, Value::Nil][n as usize % 2],
        Step::FastRelease | Step::FastRenew => *value == Value::Int(n as i64 % 2),
        _ => *value == number,
    }
}

fn close(pipeline: Pipeline) {
    (pipeline.matcher).fail_all(|| SendError::Disconnected(Error::unavailable("closed")));
}

fn result_of(future: ReplyFuture) -> SendResult {
    future.now_or_never().expect("every caller gets a result")
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_mix_of_errors_pushes_and_subscriptions_gives_a_caller_anothers_reply(
        steps in steps(),
        server_behavior in prop::collection::vec(server_behavior(), 40),
        (is_sharded, has_all_keys, has_replicas) in any::<(bool, bool, bool)>(),
    ) {
        let server_info = ServerInfo {
            pubsub_mode: if is_sharded { PubSubMode::Sharded } else { PubSubMode::Plain },
            role: ServerRole::Primary(RoleCommand::Hello(3)),
            has_all_keys,
            ..ServerInfo::default()
        };
        let replication = has_replicas.then_some(Replication { replicas: 1, timeout: ROLE_CHECK_INTERVAL });
        let mut pipeline = Pipeline::new(server_info, replication);
        let callers = write(&mut pipeline, &steps);

        let (mut frames, mut is_ambiguous) = (Vec::new(), false);
        let commands = commands(&pipeline.out);
        for (command, (pushes, fails)) in commands.iter().zip(server_behavior.iter().cycle()) {
            prop_assert!(has_all_keys || keys(command).len() <= 1, "{command:?}");
            frames.extend(pushes.iter().map(|push| parse(push)));
            let first_key = keys(command).first().copied().unwrap_or(0);
            frames.push(parse(&if *fails { error_reply(first_key) } else { success_reply(command) }));
            is_ambiguous |= *fails && command[0] == "PING";
        }
        let mut events = frames.into_iter().map(|it| pipeline.matcher.receive(it.into()));
        let is_in_step = events.all(|event| event.is_ok()) && pipeline.is_idle();
        // Only an error reply to a `PING` is ambiguous, and so closes the connection.
        prop_assert_eq!(is_in_step, !is_ambiguous);

        close(pipeline);
        for (n, step, future) in callers {
            match result_of(future) {
                Ok(value) => prop_assert!(is_own(step, n, &value), "{step:?} {n}: {value:?}"),
                Err(SendError::Disconnected(_)) => prop_assert!(is_ambiguous),
                Err(_) => {}
            }
        }
    }
}

#[test]
fn a_reply_that_cannot_belong_to_its_request_reaches_no_caller() {
    let confirmation = ">3\r\n$9\r\nsubscribe\r\n$2\r\nc1\r\n:1\r\n";
    for (step, reply) in [
        (Step::SetNx, ":1\r\n"),
        (Step::SetNx, "+PONG\r\n"),
        (Step::SetNx, confirmation),
        (Step::FastRelease, "+OK\r\n"),
        (Step::FastRelease, "$2\r\n11\r\n"),
        (Step::FastRenew, ":1\r\n"),
        (Step::FastRenew, "$1\r\nx\r\n"),
        (Step::Fence, "$1\r\n1\r\n"),
        (Step::Fence, "*2\r\n:1\r\n:1\r\n"),
        (Step::FenceAsking, "*1\r\n:1\r\n"),
        (Step::Commands, ":1\r\n"),
        (Step::Subscribe(0), "+OK\r\n"),
        (Step::Subscribe(0), confirmation),
        (Step::Flush, "+OK\r\n"),
    ] {
        let mut pipeline = Pipeline::new(ServerInfo::default(), None);
        let callers = write(&mut pipeline, &[step]);
        let event = pipeline.matcher.receive(parse(reply).into());
        assert_eq!(event, Err(FatalFrame::Mismatch), "{step:?} and {reply:?}");
        close(pipeline);
        for (_, _, future) in callers {
            assert!(matches!(result_of(future), Err(SendError::Disconnected(_))));
        }
    }
}

#[test]
fn only_a_denial_ends_the_use_of_subscriptions() {
    for (reply, event) in [
        ("-BUSY running a script\r\n", Event::Replied(0)),
        ("-NOPERM no channels\r\n", Event::SubscriptionDenied),
    ] {
        let mut pipeline = Pipeline::new(ServerInfo::default(), None);
        let channel = Arc::from(&b"c0"[..]);
        pipeline.subscribe(&channel, Duration::ZERO);
        let frame = Frame::from(parse(reply));
        assert_eq!(pipeline.matcher.receive(frame), Ok(event));
        pipeline.subscribe(&channel, Duration::ZERO);
        assert!(!pipeline.is_idle(), "it subscribes again");
    }
}
