//! Which backend a URL's scheme names, and which cargo features that takes.

use crate::error::{Error, Result};

pub(super) enum Kind {
    Memory,
    File,
    #[cfg(feature = "redis")]
    Redis(Form),
    #[cfg(feature = "mysql")]
    MySql,
    #[cfg(feature = "postgres")]
    Postgres,
    #[cfg(feature = "zookeeper")]
    ZooKeeper,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Server,
    Socket,
    Sentinel,
    Cluster,
    Quorum,
}

pub(super) fn wants_tls(scheme: &str) -> bool {
    scheme.starts_with("rediss") || scheme.starts_with("valkeys")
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
        ("redlock", "") => Form::Quorum,
        ("redis" | "valkey", "unix") => Form::Socket,
        ("redis" | "rediss" | "valkey" | "valkeys", form) => match form {
            "" => Form::Server,
            "sentinel" => need("sentinel", cfg!(feature = "sentinel")).map(|()| Form::Sentinel)?,
            "cluster" => need("cluster", cfg!(feature = "cluster")).map(|()| Form::Cluster)?,
            "redlock" => Form::Quorum,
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
