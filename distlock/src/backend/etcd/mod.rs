//! etcd, with the same keys and the same order as its own lock.
//!
//! Each handle that holds a lock or waits for it has an *entry*, which is a key under `<prefix><key>/`
//! with a lease. The entries, in the order of their creation, are the wait queue, and the first of them
//! hold the lock. Each module uses only those that follow it here.
//!
//! - `handle/` acquires, renews and releases one lock. Its headers give the algorithm.
//! - `admin.rs` has `status`, `list` and `force_release`, and `doctor.rs` reports on the cluster.
//! - `store.rs` holds what those share.
//! - `leases.rs` shares a few leases among many entries, and says why none is kept alive.
//! - `grpc/` carries requests and watches to a member that works.
//! - `queue.rs` decides from the entries who holds the lock.
//! - `names.rs` chooses the name of an entry, and `format.rs` writes and reads its value.
//! - `config.rs` reads the URL.
//! - `txn.rs` builds transactions from the messages in `proto.rs`.

mod admin;
mod config;
mod doctor;
mod format;
mod grpc;
mod handle;
mod leases;
mod names;
mod proto;
mod queue;
mod store;
mod txn;

use std::sync::Arc;
use std::time::Duration;

use self::config::Config;
use self::handle::EtcdHandle;
use self::store::Store;
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::runtime::thread;
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;
use crate::types::options::LockOptions;
use crate::types::status::Status;

pub(super) fn open(
    store_url: StoreUrl,
    prefix: String,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let config = Config::new(store_url, provider, request_timeout)?;
    Ok(Box::new(EtcdBackend(Arc::new(Store::new(config, prefix)?))))
}

struct EtcdBackend(Arc<Store>);

impl EtcdBackend {
    /// Runs a request on the background thread, which owns the connection and the timers.
    fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        request: impl FnOnce(Arc<Store>) -> F,
    ) -> BackendFuture<'static, T> {
        Box::pin(thread::run(request(self.0.clone())))
    }
}

impl Backend for EtcdBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    /// Reads a key under the prefix, which also checks our access to it.
    fn ping(&self) -> BackendFuture<'_, ()> {
        self.run(|store| async move {
            store.client.call(txn::only(&store.names.unused())).await?;
            Ok(())
        })
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(EtcdHandle::new(self.0.clone(), key, options))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let key = key.to_owned();
        self.run(|store| async move { admin::status(&store, &key).await })
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        let start = start.to_owned();
        self.run(|store| async move { admin::list(&store, &start).await })
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let key = key.to_owned();
        self.run(|store| async move { admin::force_release(&store, &key).await })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        self.run(|store| async move { doctor::diagnose(&store).await })
    }
}
