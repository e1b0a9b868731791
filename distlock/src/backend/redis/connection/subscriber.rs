//! The second socket of a connection to a server without RESP3.
//!
//! In RESP2 a socket that has subscribed can run no other commands. So messages arrive here, and replies on
//! the first socket, and there is no order between the two.
//!
//! # Why that is safe
//!
//! A message never grants, renews or ends a lease. It only makes a waiter send another acquire, and the
//! server's reply to that decides. So any order, repetition or loss of messages leaves exclusion intact.
//!
//! No waiter misses its turn either:
//!
//! | What can happen | Why the waiter still tries again at once |
//! | --- | --- |
//! | A hand-off's message overtakes the reply to the acquire that queued the waiter. | The waiter registered before it sent that acquire, and the message is remembered until it waits. |
//! | The message arrives after the waiter has polled and got the lock. | The waiter is no longer registered, so the message is dropped. |
//! | A waiter queues before the connection's own channel is subscribed. | That cannot happen, since the handshake waits for the subscription. |
//! | With `layout=redisson`, an acquire overtakes the subscription to its lock's channel. | The confirmation wakes that channel's waiters, like a message. |
//! | This socket closes, or stops replying. | The whole connection then closes, which wakes every waiter. |

use std::io;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use redis::cmd;

use super::Shared;
use super::frame::{Frame, SubscriptionChange};
use super::matcher::Event;
use super::pipeline::Pipeline;
use super::reply::ReplySender;
use super::request::{Payload, Request, SendFlags};
use super::server_info::{PubSubMode, ServerInfo};
use super::socket::Socket;

/// The pause between two `PING`s, which find a socket that a network device has silently dropped.
const PING_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Subscriber {
    socket: Socket,
    pipeline: Pipeline,
    /// When the last reply arrived or the oldest request without one was made, whichever is later.
    last_progress: Instant,
}

impl Subscriber {
    pub(super) fn new(socket: Socket) -> Box<Self> {
        let server_info = ServerInfo {
            pubsub_mode: PubSubMode::Plain,
            ..ServerInfo::default()
        };
        Box::new(Self {
            socket,
            pipeline: Pipeline::new(server_info, None),
            last_progress: Instant::now(),
        })
    }

    /// Removes the subscriptions from `requests`, for the next `poll` to write.
    pub(super) fn take_subscriptions(&mut self, requests: &mut Vec<Request>) {
        let is_subscription = |it: &mut Request| matches!(it.payload, Payload::Subscribe(..));
        self.add(|pipeline| pipeline.send(requests.extract_if(.., is_subscription)));
    }

    /// Does the periodic work, and fails if a reply has been due for longer than `timeout`.
    pub(super) fn tick(&mut self, timeout: Duration) -> io::Result<()> {
        let (is_idle, silence) = (self.pipeline.is_idle(), self.last_progress.elapsed());
        if !is_idle && silence > timeout {
            return Err(io::Error::other("its subscription stopped replying"));
        }
        let ping = (is_idle && silence > PING_INTERVAL).then(|| Request {
            payload: Payload::Commands(vec![cmd("PING")]),
            flags: SendFlags::default(),
            reply: ReplySender::new().0,
        });
        self.add(|pipeline| {
            pipeline.send(ping.into_iter());
            pipeline.drop_unused_subscriptions();
        });
        Ok(())
    }

    fn add(&mut self, add_commands: impl FnOnce(&mut Pipeline)) {
        let was_idle = self.pipeline.is_idle();
        add_commands(&mut self.pipeline);
        if was_idle && !self.pipeline.is_idle() {
            self.last_progress = Instant::now();
        }
    }

    /// Writes what the socket accepts, and handles the frames that have arrived.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, shared: &Shared) -> io::Result<()> {
        let _ = self.socket.poll_write_all(cx, &mut self.pipeline.out)?;
        while let Poll::Ready(value) = self.socket.replies.poll_next_unpin(cx) {
            let value = value.ok_or(io::ErrorKind::UnexpectedEof)?;
            let frame = Frame::from(value.map_err(io::Error::other)?);
            if let Frame::Confirmation(SubscriptionChange::Subscribe, channel) = &frame {
                shared.target.notifications.channel_waiters.notify(channel);
            }
            let event = (self.pipeline.matcher.receive(frame)).map_err(io::Error::other)?;
            if matches!(event, Event::Replied(_) | Event::SubscriptionDenied) {
                self.last_progress = Instant::now();
            }
            shared.notify_waiters(event);
        }
        Ok(())
    }
}
