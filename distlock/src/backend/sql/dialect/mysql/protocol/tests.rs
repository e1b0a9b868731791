//! Runs the client against scripted servers, for the replies that a real one does not give on request.

use std::io::Cursor;
use std::time::Duration;

use aws_lc_rs::rsa::{KeySize, OAEP_SHA1_MGF1SHA1, OaepPrivateDecryptingKey, PrivateDecryptingKey};
use futures_util::FutureExt;
use mysql_common::constants::{CapabilityFlags, StatusFlags};
use mysql_common::io::ParseBuf;
use mysql_common::packets::HandshakePacket;
use mysql_common::proto::MySerialize;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use tokio::io::{AsyncRead, AsyncReadExt, DuplexStream};

use super::auth::Authenticator;
use super::packets::PacketStream;
use super::{Channel, Client, Handshake, Settings};
use crate::backend::sql::dialect::mysql::options;
use crate::backend::url::StoreUrl;
use crate::types::credentials::Credentials;
use crate::types::error::{ErrorKind, Result};

const PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----
MIIBIjANBgkqhkiG9w0BAQEFAAOCAQ8AMIIBCgKCAQEAog0vgPtbri6OVcpwvI6X
/wHymqO0VOOlh5JcvNRjXVSy3D1oagBneznE5BqJtF9yzvUQ/PENI9sSOt31q/u1
2+vtLet7eetwGy3PibqFvlXhT+QtQPzV/zuItysKtonqAhMMcyM9UB0+vtdXUAts
MH7okfL/VeOUTQoVBnjXtY8NOqEqKXgm0L8nDiSMfipvCNWsIhB7eCrTHwwMYqDX
Vg4RRKcrr1xNsYu8RQfQvjEFpSNvq4wkmp9oIuxx1lVkQ7fz2gnZkF+6QCvY9QKP
G+51QsKF8PBc0bET0polN25lcDzNfNn5e6S3L5zkpZPWDykNz8JKTT/NpUwJbhs+
VQIDAQAB
-----END PUBLIC KEY-----
";

const NONCE: &[u8; 20] = b"abcdefghijklmnopqrst";
const OK: &[u8] = b"\0\0\0\x02\0\0\0";
const EOF: &[u8] = b"\xfe\0\0\x02\0";
const FULL_AUTH: &[u8] = b"\x01\x04";

/// What the server sends. The client gets one entry for each read.
type Script = Vec<Vec<u8>>;

fn packet(number: u8, body: &[u8]) -> Vec<u8> {
    [&body.len().to_le_bytes()[..3], &[number], body].concat()
}

fn greeting() -> Vec<u8> {
    let mut body = Vec::new();
    HandshakePacket::new(
        10,
        &b"8.4.0"[..],
        7,
        NONCE[..8].try_into().unwrap(),
        Some([&NONCE[8..], b"\0"].concat()),
        CapabilityFlags::all(),
        45,
        StatusFlags::empty(),
        Some(&b"caching_sha2_password"[..]),
    )
    .serialize(&mut body);
    packet(0, &body)
}

/// The greeting, and then one reply to each packet of the client.
fn login(replies: &[&[u8]]) -> Script {
    let numbered = replies.iter().zip((2..).step_by(2));
    let replies = numbered.map(|(body, number)| packet(number, body));
    [greeting()].into_iter().chain(replies).collect()
}

fn switch_to(plugin: &str) -> Vec<u8> {
    [b"\xfe", plugin.as_bytes(), b"\0", NONCE, b"\0"].concat()
}

fn key_reply() -> Vec<u8> {
    [b"\x01", PUBLIC_KEY.as_bytes()].concat()
}

/// The reply to a query. It has two columns, and ends with `last`.
fn result(row: &[u8], last: &[u8]) -> Script {
    let bodies: [&[u8]; 6] = [b"\x02", b"\x03def", b"\x03def", EOF, row, last];
    Vec::from_iter(
        bodies
            .iter()
            .zip(1..)
            .map(|(body, number)| packet(number, body)),
    )
}

fn settings(options: &str) -> Settings {
    let mut url = StoreUrl::parse(&format!("mysql://db?{options}")).unwrap();
    options::from_url(&mut url, None, Duration::ZERO).unwrap().0
}

fn plain() -> Settings {
    settings("ssl-mode=DISABLED")
}

/// What the client has sent.
struct Sent(DuplexStream);

impl Sent {
    fn take(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).now_or_never();
        bytes
    }

    fn has_password(&mut self) -> bool {
        self.take().windows(6).any(|bytes| bytes == b"secret")
    }
}

/// A connection that closes at the end of the script.
fn scripted(script: Script) -> (PacketStream, Sent) {
    let mut reader: Box<dyn AsyncRead + Send + Unpin> = Box::new(tokio::io::empty());
    for bytes in script {
        reader = Box::new(reader.chain(Cursor::new(bytes)));
    }
    let (writer, sent) = tokio::io::duplex(1 << 16);
    let stream = PacketStream::new(tokio::io::join(reader, writer));
    (stream, Sent(sent))
}

/// Logs in with the password `secret`.
async fn connect(settings: &Settings, is_socket: bool, script: Script) -> (Result<Client>, Sent) {
    let (stream, sent) = scripted(script);
    let channel = Channel {
        is_socket,
        ..Channel::default()
    };
    let client = async {
        let handshake = Handshake::start_on(stream, channel, settings).await?;
        handshake.log_in(&Credentials::new("app", "secret")).await
    };
    (client.await, sent)
}

async fn logged_in(replies: Script) -> (Client, Sent) {
    let (client, mut sent) = connect(&plain(), false, [login(&[OK]), replies].concat()).await;
    sent.take();
    (client.unwrap(), sent)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.err().expect(cause);
    assert!(
        error.kind() == kind && error.to_string().contains(cause),
        "{error:?}"
    );
}

#[tokio::test]
async fn an_error_can_take_the_place_of_the_greeting() {
    for (body, kind, cause) in [
        (
            &b"\xff\x10\x04Too many"[..],
            ErrorKind::Unavailable,
            "1040: Too many",
        ),
        (
            b"\xff\x10\x04#08004Too many",
            ErrorKind::Unavailable,
            "1040 (08004)",
        ),
        (
            b"\xff\x6a\x04Not allowed",
            ErrorKind::Config,
            "1130: Not allowed",
        ),
    ] {
        assert_fails(
            connect(&plain(), false, vec![packet(0, body)]).await.0,
            kind,
            cause,
        );
    }
}

#[tokio::test]
async fn bytes_that_arrive_before_tls_end_the_connection() {
    let script = vec![[greeting(), packet(3, OK)].concat()];
    let (client, _) = connect(&settings("ssl-mode=REQUIRED"), false, script).await;
    assert_fails(client, ErrorKind::Unavailable, "not asked for");
}

#[tokio::test]
async fn a_clear_password_needs_a_private_channel_and_permission() {
    let script = || login(&[&switch_to("mysql_clear_password"), OK]);
    for (options, is_socket, refusal) in [
        (
            "ssl=false&enable-cleartext-plugin=true",
            false,
            Some("needs TLS"),
        ),
        ("", true, Some("add enable-cleartext-plugin")),
        ("allowCleartextPasswords=false", true, Some("rules out")),
        ("enable-cleartext-plugin=true", true, None),
        (
            "defaultAuthenticationPlugin=mysql_clear_password",
            true,
            None,
        ),
    ] {
        let (client, mut sent) = connect(&settings(options), is_socket, script()).await;
        assert_eq!(sent.has_password(), refusal.is_none(), "{options}");
        match refusal {
            Some(cause) => assert_fails(client, ErrorKind::Config, cause),
            None => assert_eq!(client.unwrap().greeting_id, 7),
        }
    }
}

/// The script stands for what the server sends inside TLS.
#[tokio::test]
async fn over_tls_a_clear_password_needs_a_verified_server_or_permission() {
    let greeting = greeting();
    let greeting: HandshakePacket<'_> = ParseBuf(&greeting[4..]).parse(()).unwrap();
    let channel = Channel {
        is_encrypted: true,
        ..Channel::default()
    };
    for (options, is_sent) in [
        ("ssl-mode=REQUIRED", false),
        ("ssl-mode=REQUIRED&enable-cleartext-plugin", true),
        ("ssl-mode=VERIFY_IDENTITY", true),
    ] {
        let script = vec![packet(0, &switch_to("mysql_clear_password")), packet(2, OK)];
        let ((mut stream, mut sent), settings) = (scripted(script), settings(options));
        let authenticator = Authenticator::new(&settings, channel, "secret", &greeting);
        assert_eq!(
            authenticator.finish(&mut stream).await.is_ok(),
            is_sent,
            "{options}"
        );
        assert_eq!(sent.has_password(), is_sent, "{options}");
    }
}

#[tokio::test]
async fn without_tls_the_password_is_encrypted_for_the_server() {
    let private_key = PrivateDecryptingKey::generate(KeySize::Rsa2048).unwrap();
    let mut with_key = plain();
    with_key.auth.public_key = Some(private_key.public_key());
    let private_key = OaepPrivateDecryptingKey::new(private_key).unwrap();
    for request in [FULL_AUTH, &switch_to("sha256_password")] {
        let (client, mut sent) = connect(&with_key, false, login(&[request, OK])).await;
        let (sent, mut output) = (sent.take(), [0; 256]);
        let encrypted = &sent[sent.len() - 256..];
        let masked = private_key.decrypt(&OAEP_SHA1_MGF1SHA1, encrypted, &mut output, None);
        let password = Vec::from_iter(masked.unwrap().iter().zip(NONCE).map(|(a, b)| a ^ b));
        assert!(client.is_ok() && password == b"secret\0");

        let script = || login(&[request, &key_reply(), OK]);
        let (client, mut sent) = connect(&plain(), false, script()).await;
        assert!(client.is_ok() && !sent.has_password());
        let no_retrieval = settings("useSSL=false&allowPublicKeyRetrieval=false");
        let (client, _) = connect(&no_retrieval, false, script()).await;
        assert_fails(client, ErrorKind::Config, "serverRSAPublicKeyFile");
    }
}

#[tokio::test]
async fn a_plugin_that_is_missing_is_named() {
    for (request, name) in [
        (switch_to("client_ed25519"), "client_ed25519"),
        (vec![0xfe], "mysql_old_password"),
    ] {
        let (client, _) = connect(&plain(), false, login(&[&request])).await;
        assert_fails(client, ErrorKind::Config, name);
    }
}

#[tokio::test]
async fn a_query_gives_rows_a_count_or_an_error_and_the_next_one_works() {
    let (mut client, _sent) = logged_in(
        [
            result(b"\x011\xfb", b"\xff\x25\x05#70100Interrupted"),
            result(b"\x0242\xfb", EOF),
            vec![packet(1, b"\0\x03\0\x02\0\0\0")],
        ]
        .concat(),
    )
    .await;
    assert_fails(
        client.query("a").await,
        ErrorKind::Unavailable,
        "1317 (70100)",
    );
    let row = client.query_row("b").await.unwrap();
    assert_eq!((row.number(0), row.text(1)), (42, None));
    assert_eq!(client.query("c").await.unwrap().affected_rows, 3);
}

#[tokio::test]
async fn after_a_bad_reply_nothing_is_sent_and_no_later_reply_counts() {
    for (reply, cause) in [
        (packet(1, b"\xfbnotes.txt"), "local file"),
        (b"\xff\xff\xff\x01".to_vec(), "larger than"),
        (packet(2, OK), "out of sync"),
        (packet(1, b"\xfd\xff\xff\xff"), "number of columns"),
    ] {
        let (mut client, mut sent) =
            logged_in([vec![reply], result(b"\x011\x011", EOF)].concat()).await;
        assert_fails(client.query("a").await, ErrorKind::Unavailable, cause);
        assert_fails(
            client.query("b").await,
            ErrorKind::Unavailable,
            "has failed",
        );
        drop(client);
        assert_eq!(sent.take(), packet(0, b"\x03a"));
    }
}

#[tokio::test]
async fn the_reply_to_a_cancelled_query_is_not_taken_for_the_next_one() {
    let (near, mut server) = tokio::io::duplex(1 << 16);
    let mut client = Client::new(PacketStream::new(near), Channel::default(), 7);
    assert!(client.closed().now_or_never().is_none());
    assert!(client.query("a").now_or_never().is_none());
    let reply = result(b"\x011\x011", EOF).concat();
    tokio::io::AsyncWriteExt::write_all(&mut server, &reply)
        .await
        .unwrap();
    assert_fails(
        client.query("b").await,
        ErrorKind::Unavailable,
        "has failed",
    );
    // The socket is still open, so the server has not freed the locks.
    assert!(server.read_to_end(&mut Vec::new()).now_or_never().is_none());
}

#[tokio::test]
async fn the_end_of_an_idle_connection_is_seen_without_a_statement() {
    let (mut client, mut sent) = logged_in(Vec::new()).await;
    assert!(client.closed().now_or_never().is_some());
    assert_eq!(sent.take(), b"");
}

/// Every kind of packet that the client parses, in an order that it accepts.
fn whole_conversation() -> Script {
    let (native, sha2) = (
        switch_to("mysql_native_password"),
        switch_to("caching_sha2_password"),
    );
    [
        login(&[&native, &sha2, FULL_AUTH, &key_reply(), OK]),
        vec![packet(1, b"\0\x01\0\x02\0\0\0\x02ok")],
        vec![packet(1, b"\xff\x25\x05#70100Interrupted")],
        result(b"\x0242\xfb", EOF),
    ]
    .concat()
}

fn converse(settings: &Settings, script: Script) -> Result<u64> {
    pollster::block_on(async {
        let (client, _sent) = connect(settings, false, script).await;
        let mut client = client?;
        client.query("a").await?;
        drop(client.query("b").await);
        Ok(client.query_row("c").await?.number(0))
    })
}

#[test]
fn garbage_from_the_server_gives_an_error() {
    let (settings, script) = (plain(), whole_conversation());
    assert_eq!(converse(&settings, script.clone()).unwrap(), 42);
    let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let config = ProptestConfig {
        cases: 5000,
        failure_persistence: None,
        ..Default::default()
    };
    let cases = (
        0..script.len(),
        0..80_usize,
        any::<Vec<u8>>(),
        any::<bool>(),
    );
    let outcome =
        TestRunner::new_with_rng(config, rng).run(&cases, |(index, kept, bytes, is_framed)| {
            // The server sends the start of one packet, goes on with garbage, and closes the connection.
            let mut script = script[..=index].to_vec();
            let original = script.pop().unwrap();
            let body = [&original[4..][..kept.min(original.len() - 5)], &bytes].concat();
            // Garbage at the end of the last packet leaves it valid.
            prop_assume!(
                !(is_framed
                    && index + 1 == whole_conversation().len()
                    && body.starts_with(b"\xfe"))
            );
            script.push(if is_framed {
                packet(original[3], &body)
            } else {
                bytes
            });
            prop_assert!(converse(&settings, script).is_err());
            Ok(())
        });
    outcome.unwrap();
}

/// A changed byte can leave a packet valid, so this counts the errors. A panic fails it.
#[test]
fn no_single_wrong_byte_causes_a_panic() {
    let (settings, script) = (plain(), whole_conversation());
    for (index, bytes) in script.iter().enumerate() {
        let mut errors = 0;
        for at in 0..bytes.len() {
            for byte in [0, 1, 0x7f, 0x80, 0xfb, 0xfc, 0xfe, 0xff] {
                let mut script = script.clone();
                script[index][at] = byte;
                errors += usize::from(converse(&settings, script).is_err());
            }
        }
        assert!(errors > 0, "packet {index} is not read");
    }
}
