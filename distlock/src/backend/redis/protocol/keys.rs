//! The names of a lock's keys, and of its holder.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crc16::{State, XMODEM};

use crate::types::status::Holder;

pub(crate) const SLOTS: u16 = 16384;

#[derive(Clone, Copy)]
pub(crate) enum Helper {
    Holders = b'h' as isize,
    Queue = b'q' as isize,
    Fence = b'f' as isize,
    Wish = b'w' as isize,
}

/// The rule of the cluster specification: only the text in the first braces counts, if there is any.
pub(crate) fn slot(key: &[u8]) -> u16 {
    let after_brace = key.splitn(2, |&b| b == b'{').nth(1).unwrap_or_default();
    let tag = after_brace
        .iter()
        .position(|&b| b == b'}')
        .filter(|&end| end > 0);
    State::<XMODEM>::calculate(tag.map_or(key, |end| &after_brace[..end])) % SLOTS
}
/// No text contains the byte 0xFF, so no lock can be named like a helper.
pub(crate) fn helper_key(lock: &[u8], helper: Helper) -> Vec<u8> {
    let mut name = Vec::with_capacity(lock.len() + 4);
    name.extend_from_slice(lock);
    name.extend([0xFF, helper as u8]);
    steer(name, State::<XMODEM>::calculate(lock) % SLOTS)
}

/// Appends the two bytes that make the checksum of the whole name fall on `slot`.
///
/// A hash tag cannot do this for every lock, since a key may hold any braces. Where the lock has a
/// tag, the longer name has the same one. Where it has none, neither byte is a `}` to close one.
pub(crate) fn steer(mut name: Vec<u8>, slot: u16) -> Vec<u8> {
    let so_far = State::<XMODEM>::calculate(&name);
    let endings = (0..4).map(|high| (so_far ^ unshift(slot | high << 14)).to_be_bytes());
    name.extend(
        endings
            .into_iter()
            .find(|e| !e.contains(&b'}'))
            .unwrap_or_default(),
    );
    name
}

/// Runs the checksum's register back by sixteen bits.
fn unshift(crc: u16) -> u16 {
    (0..16).fold(crc, |crc, _| match crc & 1 {
        0 => crc >> 1,
        _ => (crc ^ 0x1021) >> 1 | 0x8000,
    })
}

/// The names that one `Locker` uses.
pub(crate) struct Names {
    prefix: String,
    client: String,
    /// What comes before and after the serial in a token.
    token: (String, String),
    serial: AtomicU64,
}

impl Names {
    pub(crate) fn new(prefix: String) -> Arc<Self> {
        let Holder { host, pid } = Holder::this_process();
        let host = host.replace(|c: char| c.is_whitespace() || "@~#".contains(c), "_");
        let client = uuid::Uuid::new_v4().simple().to_string();
        Arc::new(Self {
            prefix,
            token: (format!("dl1:{client}:"), format!(":{pid}:{host}")),
            client,
            serial: AtomicU64::new(1),
        })
    }

    pub(crate) fn lock_parts<'a>(&'a self, key: &'a str) -> [&'a [u8]; 2] {
        [self.prefix.as_bytes(), key.as_bytes()]
    }

    pub(crate) fn lock(&self, key: &str) -> Vec<u8> {
        self.lock_parts(key).concat()
    }

    pub(crate) fn channel(&self) -> String {
        format!("{}distlock:{}", self.prefix, self.client)
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// `dl1:<client>:<serial>:<pid>:<host>`
    pub(crate) fn token_parts<'a>(&'a self, serial: &'a str) -> [&'a [u8]; 3] {
        [&self.token.0, serial, &self.token.1].map(str::as_bytes)
    }

    pub(crate) fn token(&self, serial: u64) -> Vec<u8> {
        self.token_parts(itoa::Buffer::new().format(serial))
            .concat()
    }
}

/// The serial, the pid and the host.
fn token_fields(value: &[u8]) -> Option<impl Iterator<Item = &str>> {
    let token = str::from_utf8(value).ok()?.split(['@', '~']).next()?;
    Some(token.strip_prefix("dl1:")?.splitn(4, ':').skip(1))
}

pub(crate) fn parse_serial(token: &[u8]) -> Option<u64> {
    token_fields(token)?.next()?.parse().ok()
}

/// The holder in a token, or in a value that begins with one.
pub(crate) fn parse_token(value: &[u8]) -> Option<Holder> {
    let mut fields = token_fields(value)?.skip(1);
    let pid = fields.next()?.parse().ok()?;
    Some(Holder {
        host: fields.next()?.to_owned(),
        pid,
    })
}
#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HELPERS: [Helper; 4] = [Helper::Holders, Helper::Queue, Helper::Fence, Helper::Wish];
    const TEXT: &str = "([{}:*qhf]|\\PC){0,12}";

    fn lock_key(prefix: &str, key: &str) -> Vec<u8> {
        Names::new(prefix.to_owned()).lock(key)
    }
    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn helpers_share_the_prefix_and_the_slot_of_their_lock(prefix in TEXT, key in TEXT) {
            let lock = lock_key(&prefix, &key);
            for helper in HELPERS {
                let name = helper_key(&lock, helper);
                prop_assert!(name.starts_with(prefix.as_bytes()));
                prop_assert_eq!(slot(&name), slot(&lock));
            }
        }

        #[test]
        fn no_two_names_collide(a in TEXT, b in TEXT) {
            prop_assume!(a != b);
            let mut names = std::collections::HashSet::new();
            for lock in [lock_key("lock:", &a), lock_key("lock:", &b)] {
                for helper in HELPERS {
                    let name = helper_key(&lock, helper);
                    prop_assert!(str::from_utf8(&name).is_err(), "a key could spell it");
                    prop_assert!(names.insert(name));
                }
                prop_assert!(names.insert(lock));
            }
        }
    }

    #[test]
    fn an_open_brace_is_never_closed_whatever_the_slot() {
        for wanted in 0..SLOTS {
            assert_eq!(slot(&steer(b"a{b".to_vec(), wanted)), wanted);
        }
    }

    #[test]
    fn a_token_names_its_process() {
        let value = [&Names::new(String::new()).token(7)[..], b"@1700000000000+"].concat();
        assert_eq!(parse_serial(&value), Some(7));
        assert_eq!(parse_token(&value).unwrap().pid, std::process::id());
    }
}
