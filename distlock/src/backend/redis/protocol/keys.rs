//! The names of a lock's keys, their cluster slots, and owner tokens.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crc16::{State, XMODEM};

use crate::types::status::Holder;

/// The number of slots in a Redis Cluster.
pub(super) const SLOTS: u16 = 16384;

/// The auxiliary keys that a lock may have. Each value is the letter in the key's name.
#[derive(Clone, Copy)]
pub(crate) enum AuxKey {
    /// The sorted set of readers or permit holders.
    Holders = b'h' as isize,
    /// The list of waiting processes.
    Queue = b'q' as isize,
    /// The last fencing number.
    Fence = b'f' as isize,
    /// Under Redlock, the mode of a waiter that holders of another mode would otherwise starve.
    Intent = b'w' as isize,
    /// Under Redlock, the sorted set that tells which permit indexes are taken.
    Indexes = b'i' as isize,
}

/// The cluster slot of `key`. If the key has a hash tag, which is non-empty text between its first
/// `{` and the next `}`, only the tag is hashed.
pub(crate) fn slot(key: &[u8]) -> u16 {
    let after_brace = key.splitn(2, |&b| b == b'{').nth(1).unwrap_or_default();
    let tag = after_brace
        .iter()
        .position(|&b| b == b'}')
        .filter(|&end| end > 0);
    State::<XMODEM>::calculate(tag.map_or(key, |end| &after_brace[..end])) % SLOTS
}

/// The name of one of `lock`'s auxiliary keys, which is in the same cluster slot as the lock.
///
/// It contains the byte 0xFF. No UTF-8 text does, so no lock can have the same name.
pub(crate) fn aux_key(lock: &[u8], aux: AuxKey) -> Vec<u8> {
    let mut name = Vec::with_capacity(lock.len() + 4);
    name.extend_from_slice(lock);
    name.extend([0xFF, aux as u8]);
    with_slot_suffix(name, State::<XMODEM>::calculate(lock) % SLOTS)
}

/// Appends the two bytes that make the checksum of the whole name fall on `slot`.
///
/// A hash tag cannot do this for every lock, because a key may contain any braces. If `name`
/// already has a tag, the longer name has the same one, and the suffix has no effect.
pub(crate) fn with_slot_suffix(mut name: Vec<u8>, slot: u16) -> Vec<u8> {
    let checksum = State::<XMODEM>::calculate(&name);
    // A slot is the low 14 bits of the checksum, so four suffixes give the right slot. The first
    // one without a `}` is used, because that byte could close a hash tag.
    let suffixes = (0..4).map(|high| (checksum ^ unshift(slot | high << 14)).to_be_bytes());
    name.extend(
        suffixes
            .into_iter()
            .find(|e| !e.contains(&b'}'))
            .unwrap_or_default(),
    );
    name
}

/// Undoes sixteen steps of the CRC16. The result is what the checksum so far, combined with two
/// more bytes by XOR, must be for the final checksum to be `crc`.
fn unshift(crc: u16) -> u16 {
    (0..16).fold(crc, |crc, _| match crc & 1 {
        0 => crc >> 1,
        _ => (crc ^ 0x1021) >> 1 | 0x8000,
    })
}

/// Builds the key names, channel names and owner tokens of one `Locker`.
pub(crate) struct KeySpace {
    prefix: String,
    /// A random id that tells this `Locker` from every other.
    client: String,
    /// The text before and after the serial in an owner token.
    token_affixes: (String, String),
    /// The next serial. It only has to be unique, so it needs no ordering.
    serial: AtomicU64,
}

impl KeySpace {
    pub(crate) fn new(prefix: String) -> Arc<Self> {
        let Holder { host, pid } = Holder::this_process();
        // These characters separate the fields of a stored value or a queue entry.
        let host = host.replace(|c: char| c.is_whitespace() || "@~#".contains(c), "_");
        let client = uuid::Uuid::new_v4().simple().to_string();
        Arc::new(Self {
            prefix,
            token_affixes: (format!("dl1:{client}:"), format!(":{pid}:{host}")),
            client,
            serial: AtomicU64::new(1),
        })
    }

    /// The name of `key`'s lock in two pieces, for a caller that need not allocate it.
    pub(super) fn lock_parts<'a>(&'a self, key: &'a str) -> [&'a [u8]; 2] {
        [self.prefix.as_bytes(), key.as_bytes()]
    }

    /// The name of the Redis key that stores `key`'s lock.
    pub(crate) fn lock(&self, key: &str) -> Vec<u8> {
        self.lock_parts(key).concat()
    }

    /// The start of the name of each channel on which this `Locker` receives notifications.
    pub(crate) fn channel(&self) -> String {
        format!("{}distlock:{}", self.prefix, self.client)
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// The owner token `dl1:<client>:<serial>:<pid>:<host>`, in three pieces.
    pub(super) fn token_parts<'a>(&'a self, serial: &'a str) -> [&'a [u8]; 3] {
        [&self.token_affixes.0, serial, &self.token_affixes.1].map(str::as_bytes)
    }

    pub(crate) fn token(&self, serial: u64) -> Vec<u8> {
        self.token_parts(itoa::Buffer::new().format(serial))
            .concat()
    }
}

/// The owner token at the start of `value`. It is `None` for a value that distlock did not write.
pub(crate) fn owner_token(value: &[u8]) -> Option<&str> {
    let token = str::from_utf8(value).ok()?.split(['@', '~']).next()?;
    token.starts_with("dl1:").then_some(token)
}

/// Whether the owner token at the start of `value` is followed by `~`, which says that its holder
/// has released the lock and that it is kept only for `min_hold`.
pub(crate) fn is_released(value: &[u8]) -> bool {
    owner_token(value).is_some_and(|token| value.get(token.len()) == Some(&b'~'))
}

/// The serial, the pid and the host of the owner token at the start of `value`.
fn token_fields(value: &[u8]) -> Option<impl Iterator<Item = &str>> {
    Some(owner_token(value)?.splitn(5, ':').skip(2))
}

pub(crate) fn parse_serial(token: &[u8]) -> Option<u64> {
    token_fields(token)?.next()?.parse().ok()
}

/// The process that the owner token at the start of `value` names. It is `None` for a value that
/// distlock did not write.
pub(crate) fn parse_holder(value: &[u8]) -> Option<Holder> {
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

    const AUX_KEYS: [AuxKey; 4] = [
        AuxKey::Holders,
        AuxKey::Queue,
        AuxKey::Fence,
        AuxKey::Intent,
    ];
    const TEXT: &str = "([{}:*qhf]|\\PC){0,12}";

    fn lock_key(prefix: &str, key: &str) -> Vec<u8> {
        KeySpace::new(prefix.to_owned()).lock(key)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn auxiliary_keys_share_the_prefix_and_the_slot_of_their_lock(prefix in TEXT, key in TEXT) {
            let lock = lock_key(&prefix, &key);
            for aux in AUX_KEYS {
                let name = aux_key(&lock, aux);
                prop_assert!(name.starts_with(prefix.as_bytes()));
                prop_assert_eq!(slot(&name), slot(&lock));
            }
        }

        #[test]
        fn no_two_names_collide(a in TEXT, b in TEXT) {
            prop_assume!(a != b);
            let mut names = std::collections::HashSet::new();
            for lock in [lock_key("lock:", &a), lock_key("lock:", &b)] {
                for aux in AUX_KEYS {
                    let name = aux_key(&lock, aux);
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
            assert_eq!(slot(&with_slot_suffix(b"a{b".to_vec(), wanted)), wanted);
        }
    }

    #[test]
    fn a_token_names_its_process() {
        let value = [
            &KeySpace::new(String::new()).token(7)[..],
            b"@1700000000000+",
        ]
        .concat();
        assert_eq!(parse_serial(&value), Some(7));
        assert_eq!(parse_holder(&value).unwrap().pid, std::process::id());
    }
}
