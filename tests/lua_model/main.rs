//! Random operations on the Lua scripts, compared step by step with a model.

mod crash;
mod expiry;
mod model;
mod server;

use distlock_test_support::RedisServer;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use model::{Mode, Model, Ticket};
use server::{HEARD, HOUR, Scripts, entry, token};

const CALLERS: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire { joins: bool },
    Release { keeps: bool, has_entry: bool },
    ShortTake,
    ShortRelease,
    Renew,
    Fence,
    Expire,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => prop::bool::weighted(0.8).prop_map(|joins| Step::Acquire { joins }),
        4 => (prop::bool::weighted(0.15), prop::bool::weighted(0.3))
            .prop_map(|(keeps, has_entry)| Step::Release { keeps, has_entry }),
        2 => Just(Step::ShortTake),
        1 => Just(Step::ShortRelease),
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
    /// Who took an expired lock ahead of the queue, and so need not know of it.
    jumped: Option<Ticket>,
}

impl Run<'_> {
    fn apply(&mut self, step: Step, ticket: Ticket) {
        let Self { scripts, model, .. } = self;
        let holds = model.holders.contains(&ticket);
        let is_exclusive = ticket.mode == Mode::Exclusive;
        match step {
            Step::Acquire { joins } => {
                let is_queued = model.queue.contains(&ticket);
                let joins = joins || is_queued;
                let verb = if joins && !is_queued { "A" } else { "a" };
                let entry = if joins { entry(ticket) } else { String::new() };
                let answer = scripts.run(verb, ticket, HOUR, &entry);
                assert_eq!(answer > 0, model.acquire(ticket, joins));
            }
            Step::Release { keeps, has_entry } => {
                let keep = if keeps { HOUR } else { "0" };
                let has_entry = has_entry || model.queue.contains(&ticket);
                let entry = if has_entry {
                    entry(ticket)
                } else {
                    String::new()
                };
                let answer = scripts.run("r", ticket, keep, &entry);
                assert_eq!(answer > 0, model.release(ticket, keeps));
            }
            // Only a ticket's first try is a plain `SET`, which knows of no queue.
            Step::ShortTake if is_exclusive && !model.queue.contains(&ticket) => {
                assert_eq!(scripts.short_take(ticket), model.taken() == 0);
                if model.taken() == 0 {
                    model.holders.push(ticket);
                    self.jumped = (!model.queue.is_empty()).then_some(ticket);
                }
            }
            Step::ShortTake => {}
            Step::ShortRelease if is_exclusive => {
                let answer = scripts.short_release(ticket);
                assert_eq!(answer > 0, holds);
                if answer == 1 {
                    assert!(model.queue.is_empty() || self.jumped == Some(ticket));
                    model.holders.clear();
                }
            }
            Step::ShortRelease => assert_eq!(scripts.short_release(ticket), 0),
            Step::Renew if is_exclusive => assert_eq!(scripts.short_renewal(ticket) > 0, holds),
            Step::Renew => assert_eq!(scripts.run("n", ticket, HOUR, "") > 0, holds),
            Step::Fence => {
                let number = scripts.run("f", ticket, "0", "");
                assert_eq!(number > 0, holds);
                assert!(!holds || number > std::mem::replace(&mut self.last_fence, number));
            }
            Step::Expire if holds => {
                scripts.expire(&token(ticket), model.taken() == 1);
                model.holders.retain(|&other| other != ticket);
            }
            Step::Expire => {
                if let Some(kept) = model.kept.pop() {
                    scripts.expire(&(token(kept) + "~"), model.taken() == 0);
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
        let kept = kept.iter().map(|&ticket| token(ticket) + "~");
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

    let outcome = runner.run(&cases, |(callers, steps, in_company)| {
        scripts.in_company.set(in_company);
        server.run(&["FLUSHALL"]);
        let mut listener = client.get_connection().unwrap();
        let mut listener = listener.as_pubsub();
        listener.subscribe(HEARD).unwrap();
        let mut run = Run {
            scripts: &scripts,
            model: Model::default(),
            last_fence: 0,
            jumped: None,
        };
        let mut serials = Vec::from_iter(0..CALLERS);

        for (step, caller, is_sent_twice) in steps {
            let (mode, listens) = callers[caller];
            let ticket = Ticket {
                serial: serials[caller],
                mode,
                listens,
            };
            for _ in 0..=u8::from(is_sent_twice) {
                run.apply(step, ticket);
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

        server.run(&["PUBLISH", HEARD, "end"]);
        let messages = std::iter::repeat_with(|| listener.get_message().unwrap());
        let messages = messages.map(|message| message.get_payload::<String>().unwrap());
        let told = messages
            .take_while(|text| text != "end")
            .filter(|text| text.starts_with("dl1"));
        assert_eq!(
            Vec::from_iter(told),
            Vec::from_iter(run.model.told.into_iter().map(token))
        );
        Ok(())
    });
    outcome.unwrap();
}
