//! Watches for the deletion of keys. All the watches of a connection share one stream, because a server
//! or a proxy may limit the streams, and a renewal must never wait for one.
//!
//! # Algorithm
//!
//! One task owns the stream. etcd answers the requests to create a watch in order, and names each watch
//! in its answer. A watch starts at the member's present revision. One that started earlier would wait
//! for up to 100 ms before etcd sent it anything, and could be refused because of a compaction.
//!
//! # Invariants
//!
//! - A watch reports every deletion after its creation, or else it ends. It ends when its connection is
//!   retired, when etcd cancels it, as after a compaction, and when its owner falls too far behind.
//! - A watch that is dropped is cancelled at the server.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures_util::stream;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use super::client::Client;
use super::connection::Connection;
use super::failure::Failure;
use crate::backend::etcd::proto::{
    EVENT_DELETE, FILTER_NO_PUT, KeyValue, RangeRequest, WatchCancelRequest, WatchCreateRequest,
    WatchRequest, WatchResponse,
};
use crate::types::error::{Error, Result};

/// How many deletions a watch keeps for an owner that does not read them.
const MAX_UNREAD: usize = 1024;

type Commands = mpsc::UnboundedSender<Command>;
type Creator = oneshot::Sender<Result<Watch, Failure>>;

enum Command {
    Create(RangeRequest, Creator),
    Cancel(i64),
}

pub(in crate::backend::etcd) struct Watches {
    client: Arc<Client>,
    /// The latest stream and its connection. A stream's task ends when nobody can command it.
    latest: Mutex<Option<(Weak<Connection>, Commands)>>,
}

/// The deletions in one range of keys.
pub(in crate::backend::etcd) struct Watch {
    id: i64,
    deletions: mpsc::Receiver<KeyValue>,
    commands: Commands,
}

impl Watch {
    /// The next key that was deleted, with the revision of its deletion as its `mod_revision`. It is
    /// `None` once the watch has ended.
    pub(in crate::backend::etcd) fn poll_deletion(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<KeyValue>> {
        self.deletions.poll_recv(cx)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Cancel(self.id));
    }
}

impl Watches {
    pub(in crate::backend::etcd) fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            latest: Mutex::default(),
        }
    }

    /// Returns once the server has created the watch.
    pub(in crate::backend::etcd) async fn watch(&self, range: RangeRequest) -> Result<Watch> {
        let create = |connection: Arc<Connection>| {
            let (creator, created) = oneshot::channel();
            let command = Command::Create(range.clone(), creator);
            connection.expect_reply();
            let _ = self.stream_on(&connection).send(command);
            async move {
                let ended = |_| Err(Error::unavailable("etcd ended the stream of watches").into());
                let created = created.await.unwrap_or_else(ended);
                connection.note_reply();
                created
            }
        };
        Ok(self.client.retry(true, create).await.reply?)
    }

    fn stream_on(&self, connection: &Arc<Connection>) -> Commands {
        let (mut latest, wanted) = (self.latest.lock(), Arc::downgrade(connection));
        latest.take_if(|(its_connection, _)| !its_connection.ptr_eq(&wanted));
        let (_, commands) = latest.get_or_insert_with(|| {
            let (commands, inbox) = mpsc::unbounded_channel();
            tokio::spawn(run(connection.clone(), commands.downgrade(), inbox));
            (wanted, commands)
        });
        commands.clone()
    }
}

/// Runs one stream until it fails, its connection is retired, or nobody can use it any more.
async fn run(
    connection: Arc<Connection>,
    commands: mpsc::WeakUnboundedSender<Command>,
    mut inbox: mpsc::UnboundedReceiver<Command>,
) {
    let (requests, mut outbox) = mpsc::unbounded_channel();
    let router = Mutex::new(Router {
        commands,
        requests,
        creators: VecDeque::new(),
        watches: HashMap::new(),
    });
    let obey = async {
        while let Some(command) = inbox.recv().await {
            router.lock().obey(command);
        }
    };
    let read = async {
        let requests = stream::poll_fn(move |cx| outbox.poll_recv(cx));
        let mut responses = connection.watch(requests).await?;
        let failure = |status| connection.failure(&status);
        while let Some(response) = responses.message().await.map_err(failure)? {
            router.lock().route(response, &connection);
        }
        Ok::<(), Failure>(())
    };
    tokio::select! {
        () = obey => {}
        () = connection.retired() => {}
        ended = read => {
            // A connection has only one stream, so the next watch needs another connection.
            connection.retire();
            if let Err(failure) = ended {
                let fail = |creator: Creator| drop(creator.send(Err(failure.clone())));
                router.lock().creators.drain(..).for_each(fail);
            }
        }
    }
}

/// Matches the responses of one stream to the owners of its watches.
struct Router {
    commands: mpsc::WeakUnboundedSender<Command>,
    requests: mpsc::UnboundedSender<WatchRequest>,
    /// Those who wait for the creation of a watch, in the order of their requests.
    creators: VecDeque<Creator>,
    watches: HashMap<i64, mpsc::Sender<KeyValue>>,
}

impl Router {
    fn obey(&mut self, command: Command) {
        let mut request = WatchRequest::default();
        match command {
            Command::Create(range, creator) => {
                self.creators.push_back(creator);
                request.create = Some(WatchCreateRequest {
                    key: range.key,
                    range_end: range.range_end,
                    filters: vec![FILTER_NO_PUT],
                });
            }
            Command::Cancel(watch_id) => {
                if self.watches.remove(&watch_id).is_none() {
                    return;
                }
                request.cancel = Some(WatchCancelRequest { watch_id });
            }
        }
        let _ = self.requests.send(request);
    }

    fn route(&mut self, response: WatchResponse, connection: &Connection) {
        let id = response.watch_id;
        if response.created
            && let Some(creator) = self.creators.pop_front()
        {
            if response.canceled {
                let status = Status::unknown(response.cancel_reason);
                return drop(creator.send(Err(connection.failure(&status))));
            }
            let (sender, deletions) = mpsc::channel(MAX_UNREAD);
            self.watches.insert(id, sender);
            if let Some(commands) = self.commands.upgrade() {
                let _ = creator.send(Ok(Watch {
                    id,
                    deletions,
                    commands,
                }));
            }
        }
        let Some(owner) = self.watches.get(&id) else {
            return;
        };
        let mut deletions = (response.events.into_iter()).filter(|it| it.kind == EVENT_DELETE);
        if !deletions.all(|event| owner.try_send(event.kv).is_ok()) || response.canceled {
            self.obey(Command::Cancel(id));
        }
    }
}
