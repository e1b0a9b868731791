//! What the handles and the operator's requests of one `Locker` share.

use std::sync::Arc;

use super::config::Config;
use super::grpc::{Batcher, Client, Watches};
use super::leases::Leases;
use super::names::Names;
use crate::types::error::Result;

pub(super) struct Store {
    pub(super) names: Names,
    pub(super) client: Arc<Client>,
    pub(super) batcher: Batcher,
    pub(super) leases: Leases,
    pub(super) watches: Watches,
}

impl Store {
    /// It makes no connection.
    pub(super) fn new(config: Config, prefix: String) -> Result<Self> {
        let (names, client) = (Names::new(prefix), Arc::new(Client::new(config)));
        Ok(Self {
            batcher: Batcher::start(client.clone(), names.unused())?,
            leases: Leases::new(client.clone()),
            watches: Watches::new(client.clone()),
            names,
            client,
        })
    }
}
