//! Answers the server's authentication plugins, and decides in which form the password may be sent.
//!
//! | Plugin | First answer | If the server needs the password itself |
//! | --- | --- | --- |
//! | `mysql_native_password` | A hash. | It never does. |
//! | `caching_sha2_password` | A hash. | It is sent over TLS or a socket, or else encrypted with RSA. |
//! | `sha256_password` | The password. | It is sent over TLS, or else encrypted with RSA. |
//! | `mysql_clear_password` | The password. | It is sent over TLS or a socket, or else not at all. |

use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthSwitchRequest, HandshakePacket};
use mysql_common::scramble::{scramble_native, scramble_sha256};
use tokio_rustls::rustls::pki_types::SubjectPublicKeyInfoDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::errors::{malformed, server_error};
use super::handshake::Channel;
use super::packets::{ERR, OK, PacketStream};
use super::settings::{Plugin, Settings, SslMode};
use crate::types::error::{Error, Result};

/// The first byte of the server's other packets during a login.
const MORE_DATA: u8 = 0x01;
const AUTH_SWITCH: u8 = 0xfe;

/// What `caching_sha2_password` says about a hash.
const FAST_AUTH_SUCCESS: u8 = 3;
const PERFORM_FULL_AUTH: u8 = 4;

/// How each plugin's client asks for the server's RSA key.
const SHA256_KEY_REQUEST: u8 = 1;
const CACHING_SHA2_KEY_REQUEST: u8 = 2;

const NONCE_BYTES: usize = 20;

/// The most packets that a login reads. MariaDB can try several plugins in turn for one account.
const MAX_PACKETS: usize = 16;

pub(super) struct Authenticator<'a> {
    settings: &'a Settings,
    channel: Channel,
    password: &'a str,
    plugin: Plugin,
    nonce: Vec<u8>,
    has_requested_key: bool,
}

impl<'a> Authenticator<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        channel: Channel,
        password: &'a str,
        greeting: &HandshakePacket<'_>,
    ) -> Self {
        // The greeting names the server's default plugin, and the account may have another. So the login
        // starts with a hash, and the server asks for a switch if it needs one.
        let plugin = match greeting.auth_plugin_name_ref().and_then(Plugin::named) {
            Some(Plugin::CachingSha2) => Plugin::CachingSha2,
            _ => Plugin::Native,
        };
        Self {
            settings,
            channel,
            password,
            plugin,
            nonce: greeting.nonce(),
            has_requested_key: false,
        }
    }

    /// The plugin and the data for the response to the greeting.
    pub(super) fn first_answer(&mut self) -> Result<(Plugin, Vec<u8>)> {
        if !self.is_allowed() {
            self.plugin = match self.plugin {
                Plugin::Native => Plugin::CachingSha2,
                _ => Plugin::Native,
            };
        }
        match self.is_allowed() {
            true => Ok((self.plugin, self.answer()?)),
            false => Ok((self.plugin, Vec::new())),
        }
    }

    /// Answers the server until it accepts or refuses the login.
    pub(super) async fn finish(mut self, stream: &mut PacketStream) -> Result<()> {
        for _ in 0..MAX_PACKETS {
            let packet = stream.receive().await?;
            let is_caching_sha2 = self.plugin == Plugin::CachingSha2 && self.is_allowed();
            let answer = match &packet[..] {
                [OK, ..] => return Ok(()),
                [ERR, ..] => return Err(server_error(&packet)),
                [AUTH_SWITCH] => return Err(unknown_plugin(b"mysql_old_password")),
                [AUTH_SWITCH, ..] => self.switch(&packet)?,
                [MORE_DATA, pem @ ..] if self.has_requested_key => {
                    self.has_requested_key = false;
                    self.encrypt(&parse_public_key(pem).ok_or_else(|| malformed("RSA key"))?)?
                }
                [MORE_DATA, FAST_AUTH_SUCCESS] if is_caching_sha2 => continue,
                [MORE_DATA, PERFORM_FULL_AUTH] if is_caching_sha2 => match self.is_private() {
                    true => self.terminated_password(),
                    false => self.encrypt_or_request_key(CACHING_SHA2_KEY_REQUEST)?,
                },
                _ => break,
            };
            stream.send(&answer).await?;
        }
        Err(malformed("reply to the login"))
    }

    fn switch(&mut self, packet: &[u8]) -> Result<Vec<u8>> {
        let request = ParseBuf(packet).parse::<AuthSwitchRequest<'_>>(());
        let request = request.map_err(|_| malformed("request to switch plugins"))?;
        let plugin = request.auth_plugin();
        let name = plugin.as_bytes();
        self.plugin = Plugin::named(name).ok_or_else(|| unknown_plugin(name))?;
        self.nonce = request.plugin_data().to_vec();
        self.has_requested_key = false;
        if !self.is_allowed() {
            return Err(Error::config(format!(
                "MySQL asks for the authentication plugin {}, which an option of the URL rules \
                 out; allow it there, or give the account another plugin",
                self.plugin.name()
            )));
        }
        self.answer()
    }

    /// The first answer of the current plugin.
    fn answer(&mut self) -> Result<Vec<u8>> {
        let password = self.password.as_bytes();
        // An empty password has no hash, and is sent as no data.
        Ok(match self.plugin {
            Plugin::Native => scramble_native(self.nonce()?, password).map_or(vec![], Vec::from),
            Plugin::CachingSha2 => {
                scramble_sha256(self.nonce()?, password).map_or(vec![], Vec::from)
            }
            Plugin::Sha256 if self.channel.is_encrypted || password.is_empty() => {
                self.terminated_password()
            }
            Plugin::Sha256 => self.encrypt_or_request_key(SHA256_KEY_REQUEST)?,
            Plugin::Cleartext => {
                self.check_cleartext()?;
                self.terminated_password()
            }
        })
    }

    fn is_allowed(&self) -> bool {
        self.settings.auth.plugins.contains(&self.plugin)
    }

    /// Whether nobody on the way to the server can read the packets.
    fn is_private(&self) -> bool {
        self.channel.is_encrypted || self.channel.is_socket
    }

    fn check_cleartext(&self) -> Result<()> {
        let is_verified = self.channel.is_encrypted && self.settings.tls.mode >= SslMode::VerifyCa;
        let remedy = match self.is_private() {
            true if is_verified || self.settings.auth.is_cleartext_enabled => return Ok(()),
            true => "set ssl-mode=VERIFY_IDENTITY, or add enable-cleartext-plugin=true",
            false => "that needs TLS or a Unix socket, so set ssl-mode=VERIFY_IDENTITY",
        };
        let cause = "MySQL asks for the password in clear text (mysql_clear_password)";
        Err(Error::config(cause).with_note(remedy))
    }

    fn nonce(&self) -> Result<&[u8]> {
        (self.nonce.get(..NONCE_BYTES)).ok_or_else(|| malformed("nonce"))
    }

    fn terminated_password(&self) -> Vec<u8> {
        [self.password.as_bytes(), &[0]].concat()
    }

    fn encrypt_or_request_key(&mut self, request: u8) -> Result<Vec<u8>> {
        match &self.settings.auth.public_key {
            Some(key) => self.encrypt(key),
            None if self.settings.auth.may_request_public_key => {
                self.has_requested_key = true;
                Ok(vec![request])
            }
            None => Err(Error::config(
                "without TLS this login needs the MySQL server's RSA key, and \
                 allowPublicKeyRetrieval=false forbids asking for it; use TLS, or set \
                 serverRSAPublicKeyFile",
            )),
        }
    }

    /// `mysql_common` has a function for this, but that panics on a bad key or a long password.
    fn encrypt(&self, key: &PublicEncryptingKey) -> Result<Vec<u8>> {
        let mut masked = self.terminated_password();
        for (byte, mask) in masked.iter_mut().zip(self.nonce()?.iter().cycle()) {
            *byte ^= mask;
        }
        let mut output = vec![0; key.key_size_bytes()];
        let encrypted = OaepPublicEncryptingKey::new(key.clone())
            .and_then(|key| key.encrypt(&OAEP_SHA1_MGF1SHA1, &masked, &mut output, None));
        encrypted.map(|bytes| bytes.to_vec()).map_err(|_| {
            Error::config("the password is too long for the MySQL server's RSA key; use TLS")
        })
    }
}

/// Reads an RSA key of 2048 to 8192 bits, in the PEM form that the server keeps it in.
pub(crate) fn parse_public_key(pem: &[u8]) -> Option<PublicEncryptingKey> {
    PublicEncryptingKey::from_der(&SubjectPublicKeyInfoDer::from_pem_slice(pem).ok()?).ok()
}

fn unknown_plugin(name: &[u8]) -> Error {
    let remedy = match name {
        b"dialog" => "start MariaDB with pam_use_cleartext_plugin",
        _ => "use an account with caching_sha2_password or mysql_native_password",
    };
    Error::config(format!(
        "MySQL asks for the authentication plugin {:.64}, which distlock does not have; {remedy}",
        name.escape_ascii().to_string()
    ))
}
