//! Which backend a URL's scheme names, and which cargo features that takes.

use std::time::Duration;

use super::url::{DeploymentKind, StoreUrl, wants_tls};
use super::{Backend, DEFAULT_PREFIX};
use crate::types::error::{Error, Result};

/// Picks the backend by the URL's scheme. It makes no request.
pub(crate) fn open(
    url: &str,
    prefix: Option<String>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let mut store_url = StoreUrl::parse(url)?;
    let kind = kind(store_url.url.scheme())?;
    let prefix = prefix.or(store_url.take("prefix"));
    crate::types::key::check_prefix(prefix.as_deref().unwrap_or_default())?;
    let or_default = |prefix: Option<String>| prefix.unwrap_or_else(|| DEFAULT_PREFIX.to_owned());
    match kind {
        Kind::Memory => super::memory::open(&store_url),
        Kind::File => super::file::open(&store_url, or_default(prefix)),
        #[cfg(feature = "redis")]
        Kind::Redis(form) => super::redis::open(store_url, form, prefix, request_timeout),
        #[cfg(feature = "mysql")]
        Kind::MySql => {
            super::sql::open::<super::sql::MySql>(store_url, or_default(prefix), request_timeout)
        }
        #[cfg(feature = "postgres")]
        Kind::Postgres => {
            super::sql::open::<super::sql::Postgres>(store_url, or_default(prefix), request_timeout)
        }
        #[cfg(feature = "zookeeper")]
        Kind::ZooKeeper => super::zookeeper::open(&store_url, or_default(prefix), request_timeout),
    }
}

pub(super) enum Kind {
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
}

macro_rules! kind_behind {
    ($feature:literal, $kind:expr, $scheme:expr) => {{
        #[cfg(feature = $feature)]
        let kind = Ok($kind);
        #[cfg(not(feature = $feature))]
        let kind = Err(missing($scheme, $feature));
        kind
    }};
}

pub(super) fn kind(scheme: &str) -> Result<Kind> {
    let need = |feature: &str, is_on: bool| match is_on {
        true => Ok(()),
        false => Err(missing(scheme, feature)),
    };
    let form = match scheme.split_once('+').unwrap_or((scheme, "")) {
        ("memory", "") => return Ok(Kind::Memory),
        ("file", "") => return Ok(Kind::File),
        ("mysql" | "mariadb", "") => return kind_behind!("mysql", Kind::MySql, scheme),
        ("postgres" | "postgresql", "") => return kind_behind!("postgres", Kind::Postgres, scheme),
        ("zookeeper", "") => return kind_behind!("zookeeper", Kind::ZooKeeper, scheme),
        ("redlock", "") => DeploymentKind::Redlock,
        ("redis" | "valkey", "unix") => DeploymentKind::Socket,
        ("redis" | "rediss" | "valkey" | "valkeys", form) => match form {
            "" => DeploymentKind::Server,
            "sentinel" => {
                need("sentinel", cfg!(feature = "sentinel")).map(|()| DeploymentKind::Sentinel)?
            }
            "cluster" => {
                need("cluster", cfg!(feature = "cluster")).map(|()| DeploymentKind::Cluster)?
            }
            "redlock" => DeploymentKind::Redlock,
            _ => return Err(unknown(scheme)),
        },
        _ => return Err(unknown(scheme)),
    };
    need("tls", cfg!(feature = "tls") || !wants_tls(scheme))?;
    kind_behind!("redis", Kind::Redis(form), scheme)
}

fn missing(scheme: &str, feature: &str) -> Error {
    Error::config(format!(
        "{scheme}:// needs distlock's cargo feature {feature:?}"
    ))
}

fn unknown(scheme: &str) -> Error {
    Error::config(format!(
        "unknown URL scheme {scheme:?}; use redis, rediss, valkey, redis+unix, redis+sentinel, \
         redis+cluster, redlock, mysql, postgres, zookeeper, file or memory"
    ))
}

#[cfg(test)]
mod tests {
    use super::kind;

    /// `.ci/run` also runs this with the features off.
    #[test]
    fn a_scheme_is_known_with_its_feature_and_names_it_without() {
        for (scheme, feature, is_on) in [
            ("redis", "redis", cfg!(feature = "redis")),
            ("redlock", "redis", cfg!(feature = "redis")),
            ("rediss", "tls", cfg!(feature = "tls")),
            ("rediss+redlock", "tls", cfg!(feature = "tls")),
            ("redis+sentinel", "sentinel", cfg!(feature = "sentinel")),
            ("valkey+cluster", "cluster", cfg!(feature = "cluster")),
            ("mariadb", "mysql", cfg!(feature = "mysql")),
            ("postgresql", "postgres", cfg!(feature = "postgres")),
            ("zookeeper", "zookeeper", cfg!(feature = "zookeeper")),
        ] {
            let refusal = kind(scheme).err().map(|error| error.to_string());
            let expected = format!("{scheme}:// needs distlock's cargo feature {feature:?}");
            assert_eq!(refusal, (!is_on).then_some(expected));
        }
    }
}
