//! Chooses the store that a URL's scheme names, and checks that its cargo features are enabled.

use std::time::Duration;

use super::url::{DeploymentKind, StoreUrl, wants_tls};
use super::{Backend, DEFAULT_PREFIX};
use crate::types::credentials::Provider;
use crate::types::error::{Error, Result};
use crate::types::key::check_prefix;

/// Opens the store that `url` names. It sends no request, so it succeeds while a server is down.
///
/// A `prefix` that is given here overrides the URL's `prefix` option. A store without a login
/// never calls `provider`.
pub(crate) fn open(
    url: &str,
    prefix: Option<String>,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let mut store_url = StoreUrl::parse(url)?;
    let kind = store_kind(store_url.url.scheme())?;
    // The option is taken even if it is overridden, or it would be reported as unknown.
    let prefix = prefix.or(store_url.take("prefix"));
    check_prefix(prefix.as_deref().unwrap_or_default())?;
    #[cfg_attr(
        not(unix),
        allow(unused, reason = "the other stores that use it are optional")
    )]
    let or_default = |prefix: Option<String>| prefix.unwrap_or_else(|| DEFAULT_PREFIX.to_owned());
    match kind {
        StoreKind::Memory => super::memory::open(&store_url),
        #[cfg(unix)]
        StoreKind::File => super::file::open(&store_url, or_default(prefix)),
        #[cfg(not(unix))]
        StoreKind::File => Err(Error::unsupported("file://", std::env::consts::OS).with_note(
            "it needs the advisory file locks of Unix, so use a store with a server, such as redis://",
        )),
        #[cfg(feature = "redis")]
        StoreKind::Redis(deployment) => {
            super::redis::open(store_url, deployment, prefix, provider, request_timeout)
        }
        #[cfg(feature = "mysql")]
        StoreKind::MySql => {
            super::sql::open_mysql(store_url, or_default(prefix), provider, request_timeout)
        }
        #[cfg(feature = "postgres")]
        StoreKind::Postgres => {
            super::sql::open_postgres(store_url, or_default(prefix), provider, request_timeout)
        }
        #[cfg(feature = "zookeeper")]
        StoreKind::ZooKeeper => {
            super::zookeeper::open(store_url, or_default(prefix), provider, request_timeout)
        }
        #[cfg(feature = "etcd")]
        StoreKind::Etcd => super::etcd::open(store_url, or_default(prefix), provider, request_timeout),
    }
}

/// The stores that this build contains.
enum StoreKind {
    Memory,
    File,
    #[cfg(feature = "redis")]
    Redis(DeploymentKind),
    #[cfg(feature = "mysql")]
    MySql,
    #[cfg(feature = "postgres")]
    Postgres,
    #[cfg(feature = "zookeeper")]
    ZooKeeper,
    #[cfg(feature = "etcd")]
    Etcd,
}

/// Gives `Ok($kind)` if the feature is enabled, and otherwise an error that names the feature. It
/// is a macro because the variant in `$kind` does not exist without the feature.
macro_rules! if_feature {
    ($feature:literal, $kind:expr, $scheme:expr) => {{
        #[cfg(feature = $feature)]
        let kind = Ok($kind);
        #[cfg(not(feature = $feature))]
        let kind = Err(missing_feature($scheme, $feature));
        kind
    }};
}

fn store_kind(scheme: &str) -> Result<StoreKind> {
    let require = |feature: &str, is_enabled: bool| match is_enabled {
        true => Ok(()),
        false => Err(missing_feature(scheme, feature)),
    };
    let deployment = match scheme.split_once('+').unwrap_or((scheme, "")) {
        ("memory", "") => return Ok(StoreKind::Memory),
        ("file", "") => return Ok(StoreKind::File),
        ("mysql" | "mariadb", "") => return if_feature!("mysql", StoreKind::MySql, scheme),
        ("postgres" | "postgresql", "") => {
            return if_feature!("postgres", StoreKind::Postgres, scheme);
        }
        ("zookeeper", "") => return if_feature!("zookeeper", StoreKind::ZooKeeper, scheme),
        ("etcd" | "etcds", "") => return if_feature!("etcd", StoreKind::Etcd, scheme),
        ("redlock", "") => DeploymentKind::Redlock,
        ("redis" | "valkey", "unix") => DeploymentKind::Socket,
        ("redis" | "rediss" | "valkey" | "valkeys", suffix) => match suffix {
            "" => DeploymentKind::Server,
            "sentinel" => require("sentinel", cfg!(feature = "sentinel"))
                .map(|()| DeploymentKind::Sentinel)?,
            "cluster" => {
                require("cluster", cfg!(feature = "cluster")).map(|()| DeploymentKind::Cluster)?
            }
            "redlock" => DeploymentKind::Redlock,
            _ => return Err(unknown_scheme(scheme)),
        },
        _ => return Err(unknown_scheme(scheme)),
    };
    require("tls", cfg!(feature = "tls") || !wants_tls(scheme))?;
    if_feature!("redis", StoreKind::Redis(deployment), scheme)
}

fn missing_feature(scheme: &str, feature: &str) -> Error {
    Error::config(format!(
        "{scheme}:// needs distlock's cargo feature {feature:?}"
    ))
}

fn unknown_scheme(scheme: &str) -> Error {
    Error::config(format!(
        "unknown URL scheme {scheme:?}; use redis, rediss, valkey, redis+unix, redis+sentinel, \
         redis+cluster, redlock, mysql, postgres, zookeeper, etcd, etcds, file or memory"
    ))
}

#[cfg(test)]
mod tests {
    use super::store_kind;

    /// `.ci/run` also runs this with the features off, and selects it by the word "scheme".
    #[test]
    fn a_scheme_is_known_with_its_feature_and_names_it_without() {
        for (scheme, feature, is_enabled) in [
            ("redis", "redis", cfg!(feature = "redis")),
            ("redlock", "redis", cfg!(feature = "redis")),
            ("rediss", "tls", cfg!(feature = "tls")),
            ("rediss+redlock", "tls", cfg!(feature = "tls")),
            ("redis+sentinel", "sentinel", cfg!(feature = "sentinel")),
            ("valkey+cluster", "cluster", cfg!(feature = "cluster")),
            ("mariadb", "mysql", cfg!(feature = "mysql")),
            ("postgresql", "postgres", cfg!(feature = "postgres")),
            ("zookeeper", "zookeeper", cfg!(feature = "zookeeper")),
            ("etcd", "etcd", cfg!(feature = "etcd")),
            ("etcds", "etcd", cfg!(feature = "etcd")),
        ] {
            let error = store_kind(scheme).err().map(|error| error.to_string());
            let expected = format!("{scheme}:// needs distlock's cargo feature {feature:?}");
            assert_eq!(error, (!is_enabled).then_some(expected));
        }
    }
}
