//! The customers. Each clicks twice, and the two claims reach different servers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Client, StatusCode};

use crate::server::Server;
use crate::shop::{ALREADY_CLAIMED, GRANTED, HEALTH_ROUTE, SOLD_OUT};

pub const USERS: usize = 500;
pub const CLAIMS: usize = USERS * CLICKS;

const CLICKS: usize = 2;
/// File descriptors that are reserved for the runtime, the pipes and the records.
const SPARE_FILES: usize = 64;
/// Stays below a listen backlog of 128, past which connections are delayed or reset.
const CONNECTING_AT_ONCE: usize = 64;
/// Longer than the handler's `wait`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Customers {
    connections: usize,
}

pub struct ClaimResults {
    pub elapsed: Duration,
    /// Responses that neither granted a claim nor refused it.
    pub failures: Vec<StatusCode>,
}

impl Customers {
    /// Plans one connection for each claim, or as many as the hard limit on open files allows.
    pub fn within_open_file_limit() -> Result<Self> {
        let wanted = CLAIMS + SPARE_FILES;
        let limit = rlimit::increase_nofile_limit(wanted as u64)
            .context("cannot raise the open-file limit")?;
        let files = limit.min(wanted as u64) as usize;
        ensure!(
            files >= 2 * SPARE_FILES,
            "the open-file limit of {limit} is too low"
        );
        Ok(Self {
            connections: files - SPARE_FILES,
        })
    }

    pub fn connections(&self) -> usize {
        self.connections
    }

    /// Sends all the claims. The connections are opened first, so that the claims leave together.
    pub async fn send_claims(
        &self,
        servers: &[Server],
        route: &str,
        coupon_id: u64,
    ) -> Result<ClaimResults> {
        let connections: Vec<_> = stream::iter(servers.iter().cycle().take(self.connections))
            .map(Connection::open)
            .buffered(CONNECTING_AT_ONCE)
            .try_collect()
            .await
            .context("cannot connect to a server")?;

        let start = Instant::now();
        let senders = connections
            .iter()
            .enumerate()
            .map(async |(first, connection)| {
                let mut statuses = Vec::new();
                for claim in (first..CLAIMS).step_by(self.connections) {
                    statuses.push(connection.claim(route, coupon_id, claim / CLICKS).await?);
                }
                reqwest::Result::Ok(statuses)
            });
        let statuses = try_join_all(senders)
            .await
            .context("a claim got no response")?;
        Ok(ClaimResults {
            elapsed: start.elapsed(),
            failures: statuses
                .into_iter()
                .flatten()
                .filter(|status| ![GRANTED, ALREADY_CLAIMED, SOLD_OUT].contains(status))
                .collect(),
        })
    }
}

/// A client whose pool holds one open connection.
struct Connection {
    client: Client,
    origin: String,
}

impl Connection {
    async fn open(server: &Server) -> reqwest::Result<Self> {
        let client = Client::builder()
            .no_proxy()
            .timeout(REQUEST_TIMEOUT)
            .build()?;
        let origin = format!("http://{}", server.address);
        client
            .get(format!("{origin}{HEALTH_ROUTE}"))
            .send()
            .await?
            .error_for_status()?;
        Ok(Self { client, origin })
    }

    async fn claim(
        &self,
        route: &str,
        coupon_id: u64,
        user_id: usize,
    ) -> reqwest::Result<StatusCode> {
        let url = format!(
            "{}{route}?coupon_id={coupon_id}&user_id={user_id}",
            self.origin
        );
        Ok(self.client.post(url).send().await?.status())
    }
}
