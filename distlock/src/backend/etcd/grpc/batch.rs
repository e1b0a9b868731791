//! Combines the transactions of many callers into one, which costs the cluster one entry in its log.
//!
//! # Algorithm
//!
//! A transaction is sent at once if few batches are in flight. Otherwise it waits, and goes with all
//! the others that have gathered by the time that a batch is answered. They are nested in one outer
//! transaction. One of them can make etcd refuse the whole batch, and each is then sent alone.
//!
//! # Invariants
//!
//! - A batch has at most one transaction for each *subject*, which the caller names. etcd evaluates every
//!   comparison of a batch before it runs any of its writes, and gives all the writes one revision. So
//!   two transactions that must see each other, or must have an order, need the same subject.
//! - A batch that gets no reply delays later ones only briefly.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use prost::Message;
use prost::bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::STORE;
use super::client::{Client, Sent};
use super::failure::{Cause, Failure};
use crate::backend::etcd::proto::{KeyValue, RequestOp, TxnRequest, TxnResponse};
use crate::backend::etcd::txn;
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// By default, etcd allows 128 operations in an outer and a nested transaction together.
const MAX_TRANSACTIONS: usize = 100;

/// By default, etcd allows 1.5 MiB in a request.
const MAX_BYTES: usize = 512 * 1024;

/// With two, the cluster can write one batch to disk while the replies to the other are used.
const MAX_IN_FLIGHT: usize = 2;

/// After this long, a batch no longer counts as in flight.
const MAX_DELAY: Duration = Duration::from_millis(100);

/// What a transaction did.
pub(in crate::backend::etcd) struct Outcome {
    /// Whether all of its comparisons held.
    pub(in crate::backend::etcd) succeeded: bool,
    /// The revision of its writes, if it made any.
    pub(in crate::backend::etcd) revision: i64,
    /// What it read, if the last operation that ran was a read.
    pub(in crate::backend::etcd) read: Vec<KeyValue>,
    /// Whether an earlier copy of it may have run, or may still run.
    pub(in crate::backend::etcd) was_repeated: bool,
}

struct Pending {
    subject: Bytes,
    request: TxnRequest,
    caller: oneshot::Sender<Result<Outcome, Failure>>,
}

/// Its task ends when it is dropped.
pub(in crate::backend::etcd) struct Batcher {
    queue: mpsc::UnboundedSender<Pending>,
    timeout: Duration,
}

impl Batcher {
    /// `unused_key` is a key that the user may write, and that nobody does.
    pub(in crate::backend::etcd) fn start(client: Arc<Client>, unused_key: Bytes) -> Result<Self> {
        let (queue, arrivals) = mpsc::unbounded_channel();
        let timeout = client.config.request_timeout;
        thread::runtime()?.spawn(run(Arc::new(Sender { client, unused_key }), arrivals));
        Ok(Self { queue, timeout })
    }

    /// Runs a transaction that is safe to run twice.
    pub(in crate::backend::etcd) async fn run(
        &self,
        subject: Bytes,
        request: TxnRequest,
    ) -> Result<Outcome, Failure> {
        let (caller, outcome) = oneshot::channel();
        let _ = self.queue.send(Pending {
            subject,
            request,
            caller,
        });
        match tokio::time::timeout(self.timeout, outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Error::unavailable("etcd's reply is incomplete").into()),
            Err(_) => Err(Error::timed_out(STORE, self.timeout).into()),
        }
    }
}

async fn run(sender: Arc<Sender>, mut arrivals: mpsc::UnboundedReceiver<Pending>) {
    let in_flight = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
    let mut waiting = VecDeque::new();
    loop {
        let permit = in_flight.clone().acquire_owned().await;
        if waiting.is_empty() {
            let Some(first) = arrivals.recv().await else {
                return;
            };
            waiting.push_back(first);
        }
        waiting.extend(std::iter::from_fn(|| arrivals.try_recv().ok()));
        let (sender, batch) = (sender.clone(), take_batch(&mut waiting));
        tokio::spawn(async move {
            let mut sending = std::pin::pin!(sender.send(batch));
            if tokio::time::timeout(MAX_DELAY, &mut sending).await.is_err() {
                drop(permit);
                sending.await;
            }
        });
    }
}

/// Takes the next batch from the front, and drops the transactions whose callers have given up.
fn take_batch(waiting: &mut VecDeque<Pending>) -> Vec<Pending> {
    let (mut batch, mut deferred) = (Vec::new(), Vec::new());
    let (mut subjects, mut bytes) = (HashSet::new(), 0);
    while batch.len() < MAX_TRANSACTIONS
        && bytes < MAX_BYTES
        && let Some(next) = waiting.pop_front()
    {
        if next.caller.is_closed() {
            continue;
        }
        if subjects.insert(next.subject.clone()) {
            bytes += next.request.encoded_len();
            batch.push(next);
        } else {
            deferred.push(next);
        }
    }
    (deferred.into_iter().rev()).for_each(|it| waiting.push_front(it));
    batch
}

struct Sender {
    client: Arc<Client>,
    unused_key: Bytes,
}

impl Sender {
    async fn send(&self, batch: Vec<Pending>) {
        let mut was_repeated = false;
        if batch.len() > 1 {
            let sent = self.client.send(self.combine(&batch), true).await;
            was_repeated = sent.was_repeated;
            match sent.reply {
                Ok(reply) => {
                    for (pending, nested) in batch.into_iter().zip(reply.responses) {
                        if let Some(nested) = nested.txn {
                            let outcome = outcome(nested, reply.header.revision, was_repeated);
                            let _ = pending.caller.send(Ok(outcome));
                        }
                    }
                    return;
                }
                Err(failure) if failure.is_of_connection() => {
                    let failure = repeated(failure, was_repeated);
                    let fail = |it: Pending| drop(it.caller.send(Err(failure.clone())));
                    return batch.into_iter().for_each(fail);
                }
                Err(failure) => was_repeated |= failure.may_have_run(),
            }
        }
        join_all(
            batch
                .into_iter()
                .map(|it| self.send_alone(it, was_repeated)),
        )
        .await;
    }

    async fn send_alone(&self, pending: Pending, was_in_doubt: bool) {
        let Sent {
            reply,
            was_repeated,
        } = self.client.send(pending.request, true).await;
        let was_repeated = was_repeated || was_in_doubt;
        let _ = pending.caller.send(match reply {
            Ok(reply) => {
                let revision = reply.header.revision;
                Ok(outcome(reply, revision, was_repeated))
            }
            Err(failure) => Err(repeated(failure, was_repeated)),
        });
    }

    fn combine(&self, batch: &[Pending]) -> TxnRequest {
        let nest = |pending: &Pending| RequestOp {
            txn: Some(pending.request.clone()),
            ..Default::default()
        };
        TxnRequest {
            compare: Vec::new(),
            success: batch.iter().map(nest).collect(),
            // This never runs. Some versions of etcd do not look inside a nested transaction when they
            // check permissions and the quota, and this makes them treat a batch as the write it is.
            failure: vec![txn::put(&self.unused_key, Some(Bytes::new()), Some(0))],
        }
    }
}

fn outcome(mut reply: TxnResponse, revision: i64, was_repeated: bool) -> Outcome {
    let last_read = reply.responses.pop().and_then(|it| it.range);
    Outcome {
        succeeded: reply.succeeded,
        revision,
        read: last_read.map(|it| it.kvs).unwrap_or_default(),
        was_repeated,
    }
}

/// The refusal of a transaction's last copy does not show that an earlier copy did not run.
fn repeated(failure: Failure, was_repeated: bool) -> Failure {
    match was_repeated {
        true => Failure {
            cause: Cause::Unknown,
            ..failure
        },
        false => failure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits transactions with these subjects into batches, and returns the subjects of each.
    fn batches(subjects: &[&'static str]) -> Vec<Vec<Bytes>> {
        let pending = subjects.iter().map(|&subject| {
            let (caller, outcome) = oneshot::channel();
            let (subject, request) = (subject.into(), TxnRequest::default());
            (
                Pending {
                    subject,
                    request,
                    caller,
                },
                outcome,
            )
        });
        let (mut waiting, _callers): (VecDeque<_>, Vec<_>) = pending.unzip();
        let batches = std::iter::repeat_with(|| take_batch(&mut waiting));
        let subjects = |batch: Vec<Pending>| batch.into_iter().map(|it| it.subject).collect();
        batches
            .take_while(|batch| !batch.is_empty())
            .map(subjects)
            .collect()
    }

    #[test]
    fn two_transactions_with_one_subject_are_never_in_one_batch() {
        let expected = [vec!["a", "b", "c"], vec!["a", "b"], vec!["a"]];
        assert_eq!(batches(&["a", "a", "b", "a", "c", "b"]), expected);
    }

    #[test]
    fn many_transactions_with_one_subject_hold_up_no_other() {
        let subjects = [&["a"; 500][..], &["b"]].concat();
        assert_eq!(batches(&subjects)[0], ["a", "b"]);
    }
}
