//! Redis and Valkey. docs/redis-format.md describes what is stored.

// Each module uses only those listed below it.
mod ticket;

mod router;

mod node;

mod link;

mod connection;
mod mailbox;
mod pipeline;

mod op;

mod config;
mod names;

use std::sync::Arc;
use std::time::Duration;

use redis::Value;

use self::config::{Endpoint, Login};
use self::link::Target;
use self::mailbox::Mailboxes;
use self::names::{Identity, lock_key, parse_token};
use self::node::Node;
use self::op::{Op, Subject, Verb};
use self::pipeline::Payload;
use self::router::{Router, unexpected};
use self::ticket::ScriptTicket;
use super::{Backend, Profile, Reply, Ticket};
use crate::address::Address;
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::status::Status;
use crate::terms::{Mode, Terms};

pub(super) fn open(
    mut address: Address,
    prefix: String,
    timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let (endpoint, login) = if address.url.scheme().ends_with("+unix") {
        (
            Endpoint::Unix(address.local_path()?),
            Login::of_socket(&mut address, timeout)?,
        )
    } else if let [url] = &address.hosts[..] {
        (
            Endpoint::of(url, 6379)?,
            Login::of(url, url.path(), timeout)?,
        )
    } else {
        return Err(Error::config("this URL scheme takes one host"));
    };
    address.finish()?;
    let identity = Identity::new();
    let mailboxes = Arc::<Mailboxes>::default();
    let target = Target {
        endpoint,
        login,
        mailboxes: mailboxes.clone(),
    };
    let channel = format!("{prefix}distlock:{}", identity.client);
    let router = Arc::new(Router::new(Node::new(target, channel)));
    Ok(Box::new(Redis {
        router,
        mailboxes,
        identity,
        prefix,
    }))
}

struct Redis {
    router: Arc<Router>,
    mailboxes: Arc<Mailboxes>,
    identity: Identity,
    prefix: String,
}

impl Backend for Redis {
    fn profile(&self) -> Profile {
        Profile {
            queues: true,
            in_process: false,
            clock: Clock::Monotonic,
        }
    }

    fn probe(&self) -> Reply<'_, ()> {
        let ping = |_: &_| Payload::Commands(vec![redis::cmd("PING")]);
        Box::pin(async move { self.router.send(None, ping).await.map(drop) })
    }

    fn ticket(&self, key: &Arc<str>, terms: &Terms) -> Arc<dyn Ticket> {
        let (serial, token) = self.identity.next_token();
        let subject = Subject::new(lock_key(&self.prefix, key), token, terms.mode);
        let (router, mailboxes) = (self.router.clone(), self.mailboxes.clone());
        Arc::new(ScriptTicket::new(
            router, mailboxes, subject, serial, *terms,
        ))
    }

    fn status<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(async move {
            let subject = Subject::new(lock_key(&self.prefix, key), String::new(), Mode::Exclusive);
            let op = |_: &_| Payload::Op(Op::new(Verb::Status, &subject, Duration::ZERO));
            parse_status(key, &self.router.send(None, op).await?.value)
        })
    }
}

fn parse_status(key: &str, value: &Value) -> Result<Option<Status>> {
    use Value::{BulkString, Int};
    let duration = |ms: &i64| u64::try_from(*ms).ok().map(Duration::from_millis);
    match (value, value.as_sequence()) {
        (Int(0), _) => Ok(None),
        (_, Some([BulkString(holder), Int(left), Int(held), Int(waiters)])) => Ok(Some(Status {
            key: key.to_owned(),
            holder: parse_token(holder).map(|(_, holder)| holder),
            held_for: duration(held),
            time_left: duration(left),
            waiters: usize::try_from(*waiters).unwrap_or(0),
        })),
        _ => Err(unexpected(value)),
    }
}
