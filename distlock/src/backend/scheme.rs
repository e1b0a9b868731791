//! Which backend a URL's scheme names, and which cargo features that takes.

use crate::error::{Error, Result};

pub(super) enum Kind {
    Memory,
    File,
    #[cfg(feature = "redis")]
    Redis(Form),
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

pub(super) fn kind(scheme: &str) -> Result<Kind> {
    let need = |feature: &str, is_on: bool| match is_on {
        true => Ok(()),
        false => Err(missing(scheme, feature)),
    };
    let form = match scheme.split_once('+').unwrap_or((scheme, "")) {
        ("memory", "") => return Ok(Kind::Memory),
        ("file", "") => return Ok(Kind::File),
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
    #[cfg(feature = "redis")]
    return Ok(Kind::Redis(form));
    #[cfg(not(feature = "redis"))]
    Err(missing(scheme, "redis"))
}

fn missing(scheme: &str, feature: &str) -> Error {
    Error::config(format!(
        "{scheme}:// needs distlock's cargo feature {feature:?}"
    ))
}

fn unknown(scheme: &str) -> Error {
    Error::config(format!(
        "unknown URL scheme {scheme:?}; use redis, rediss, valkey, redis+unix, redis+sentinel, \
         redis+cluster, redlock, file or memory"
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
        ] {
            let refusal = kind(scheme).err().map(|error| error.to_string());
            let expected = format!("{scheme}:// needs distlock's cargo feature {feature:?}");
            assert_eq!(refusal, (!is_on).then_some(expected));
        }
    }
}
