//! Random operations on the Lua scripts, compared step by step with a model.

mod crash;
mod expiry;
mod model;
mod permit_indexes;
mod server;

use distlock_test_support::RedisServer;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use model::{Mode, Model, Owner};
use server::{CHANNEL, HOUR, Scripts, entry, token};

const CALLERS: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire { enqueues: bool },
    Release { keeps: bool, has_entry: bool },
    SetNx,
    FastRelease,
    Renew,
    Fence,
    Expire,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => prop::bool::weighted(0.8).prop_map(|enqueues| Step::Acquire { enqueues }),
        4 => (prop::bool::weighted(0.15), prop::bool::weighted(0.3))
            .prop_map(|(keeps, has_entry)| Step::Release { keeps, has_entry }),
        2 => Just(Step::SetNx),
        1 => Just(Step::FastRelease),
        1 => Just(Step::Renew),
        1 => Just(Step::Fence),
        2 => Just(Step::Expire),
    ]
}

fn caller() -> impl Strategy<Value = (Mode, bool)> {
    let modes = [
        Mode::Exclusive,
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permits(2),
    ];
    let modes = [&modes[..], &modes[..], &[Mode::Permits(1)]].concat();
    (prop::sample::select(modes), prop::bool::weighted(0.8))
}

struct Run<'a> {
    scripts: &'a Scripts<'a>,
    model: Model,
    last_fence: i64,
    /// The owner that took an expired lock with a plain `SET`, and so does not know of the queue.
    ahead_of_queue: Option<Owner>,
}

impl Run<'_> {
    fn apply(&mut self, step: Step, owner: Owner) {
        let Self { scripts, model, .. } = self;
        let holds = model.holders.contains(&owner);
        let is_exclusive = owner.mode == Mode::Exclusive;
        match step {
            Step::Acquire { enqueues } => {
                let is_queued = model.queue.contains(&owner);
                let enqueues = enqueues || is_queued;
                let verb = if enqueues && !is_queued {
                    "enqueue"
                } else {
                    "acquire"
                };
                let entry = if enqueues {
                    entry(owner)
                } else {
                    String::new()
                };
                let reply = scripts.run(verb, owner, HOUR, &entry);
                assert_eq!(reply > 0, model.acquire(owner, enqueues));
            }
            Step::Release { keeps, has_entry } => {
                let keep = if keeps { HOUR } else { "0" };
                let has_entry = has_entry || model.queue.contains(&owner);
                let entry = if has_entry {
                    entry(owner)
                } else {
                    String::new()
                };
                let reply = scripts.run("release", owner, keep, &entry);
                assert_eq!(reply > 0, model.release(owner, keeps));
            }
            // Only an owner's first try is a plain `SET`, so it is never in the queue then.
            Step::SetNx if is_exclusive && !model.queue.contains(&owner) => {
                assert_eq!(scripts.set_nx(owner), model.holder_count() == 0);
                if model.holder_count() == 0 {
                    model.holders.push(owner);
                    self.ahead_of_queue = (!model.queue.is_empty()).then_some(owner);
                }
            }
            Step::SetNx => {}
            Step::FastRelease if is_exclusive => {
                let reply = scripts.fast_release(owner);
                assert_eq!(reply > 0, holds);
                if reply == 1 {
                    assert!(model.queue.is_empty() || self.ahead_of_queue == Some(owner));
                    model.holders.clear();
                }
            }
            Step::FastRelease => assert_eq!(scripts.fast_release(owner), 0),
            Step::Renew if is_exclusive => assert_eq!(scripts.fast_renew(owner) > 0, holds),
            Step::Renew => assert_eq!(scripts.run("renew", owner, HOUR, "") > 0, holds),
            Step::Fence => {
                let number = scripts.run("fence", owner, "0", "");
                assert_eq!(number > 0, holds);
                assert!(!holds || number > std::mem::replace(&mut self.last_fence, number));
            }
            Step::Expire if holds => {
                scripts.expire(&token(owner), model.holder_count() == 1);
                model.holders.retain(|&other| other != owner);
            }
            Step::Expire => {
                if let Some(kept) = model.kept.pop() {
                    scripts.expire(&(token(kept) + "~"), model.holder_count() == 0);
                }
            }
        }
    }

    fn compare(&self) {
        let Model {
            holders,
            kept,
            queue,
            ..
        } = &self.model;
        let kept = kept.iter().map(|&owner| token(owner) + "~");
        let mut expected = Vec::from_iter(holders.iter().copied().map(token).chain(kept));
        expected.sort();
        assert_eq!(self.scripts.holders(), expected);
        assert_eq!(
            self.scripts.queue(),
            Vec::from_iter(queue.iter().copied().map(entry))
        );
    }
}

#[test]
fn the_scripts_do_what_the_model_does() {
    let server = RedisServer::start();
    let scripts = Scripts::load(&server);
    let client = redis::Client::open(server.url()).unwrap();
    let mut runner = TestRunner::new(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let steps = prop::collection::vec((step(), 0..CALLERS, prop::bool::weighted(0.2)), 1..60);
    let cases = (
        prop::collection::vec(caller(), CALLERS),
        steps,
        prop::bool::weighted(0.3),
    );

    let outcome = runner.run(&cases, |(callers, steps, is_batched)| {
        scripts.is_batched.set(is_batched);
        server.run(&["FLUSHALL"]);
        let mut listener = client.get_connection().unwrap();
        let mut listener = listener.as_pubsub();
        listener.subscribe(CHANNEL).unwrap();
        let mut run = Run {
            scripts: &scripts,
            model: Model::default(),
            last_fence: 0,
            ahead_of_queue: None,
        };
        let mut serials = Vec::from_iter(0..CALLERS);

        for (step, caller, is_sent_twice) in steps {
            let (mode, listens) = callers[caller];
            let owner = Owner {
                serial: serials[caller],
                mode,
                listens,
            };
            for _ in 0..=u8::from(is_sent_twice) {
                run.apply(step, owner);
                run.compare();
            }
            // No token is used again after its release.
            if matches!(step, Step::Release { .. }) {
                serials[caller] += CALLERS;
            }
        }
        for key in server.raw_keys() {
            assert!(
                server.pttl(&key) > 0,
                "{} has no expiry",
                key.escape_ascii()
            );
        }

        server.run(&["PUBLISH", CHANNEL, "end"]);
        let messages = std::iter::repeat_with(|| listener.get_message().unwrap());
        let messages = messages.map(|message| message.get_payload::<String>().unwrap());
        let notified = messages
            .take_while(|text| text != "end")
            .filter(|text| text.starts_with("dl1"));
        assert_eq!(
            Vec::from_iter(notified),
            Vec::from_iter(run.model.notified.into_iter().map(token))
        );
        Ok(())
    });
    outcome.unwrap();
}
