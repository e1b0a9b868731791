//! The certificates that ordinary `openssl` commands make, and those that must still be refused.
//!
//! Every store uses the same check, so its cases run on Redis alone.

use std::sync::Arc;

use distlock_test_support::{
    Certificates, Cluster, GroupOptions, RedisServer, SentinelGroup, assert_free, with_option,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ALL_VERSIONS, ServerConfig, SupportedProtocolVersion};

use crate::fixture::*;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// The command that makes the certificate `name`. Unless `more` says otherwise, it is marked as a CA.
fn make(name: &str, issuer: Option<&str>, more: &str) -> String {
    let issuer = issuer.map_or(String::new(), |it| format!("-CA {it}.crt -CAkey {it}.key"));
    format!(
        "req -x509 {NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.crt {issuer} {more}\n"
    )
}

const NOT_A_CA: &str = "-addext basicConstraints=critical,CA:FALSE";
const FOR_LOOPBACK: &str = "-addext subjectAltName=IP:127.0.0.1";

/// Starts a server that asks for no client certificate, and returns it with a URL that trusts `ca.crt`.
fn start(files: &Certificates) -> (RedisServer, String) {
    let builder = RedisServer::builder().tls(files);
    let server = builder.args(&["--tls-auth-clients", "no"]).start();
    let url = format!("rediss://{}?ca={}", server.address(), files.ca());
    (server, url)
}

fn by_name(url: &str) -> String {
    url.replace("127.0.0.1", "localhost")
}

async fn assert_connects(url: &str) {
    println!("{url}");
    assert_free(&connect(url).await, KEY).await;
}

#[tokio::test]
async fn a_self_signed_certificate_or_one_without_extensions_works_on_both_sides() {
    for files in [
        Certificates::self_signed(),
        Certificates::without_extensions(),
    ] {
        let server = RedisServer::builder().tls(&files).start();
        for version in ["TLSv1.2", "TLSv1.3"] {
            server.run(&["CONFIG", "SET", "tls-protocols", version]);
            assert_connects(&by_name(&server.url())).await;
        }
    }
}

#[tokio::test]
async fn a_lookalike_that_the_user_did_not_trust_is_refused() {
    for make in [Certificates::self_signed, Certificates::without_extensions] {
        let (shown, trusted) = (make(), make());
        let (server, url) = start(&shown);
        let url = by_name(&url.replace(&shown.ca(), &trusted.ca()));
        assert_config_error(&url, "UnknownIssuer; set the URL option ca").await;
        let url = by_name(&format!("rediss://{}", server.address()));
        assert_config_error(&url, "UnknownIssuer; set the URL option ca").await;
    }
}

/// Accepts one TLS connection with the certificate of `shown`, and signs with the key of `signing`. Redis
/// would not start with such files.
async fn serve_once(
    listener: &TcpListener,
    [shown, signing]: [&Certificates; 2],
    version: &'static SupportedProtocolVersion,
) -> std::io::Result<()> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let certificate = CertificateDer::from_pem_file(shown.cert("server")).unwrap();
    let key = PrivateKeyDer::from_pem_file(signing.key("server")).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![certificate], key));
    let config = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]);
    let config = config
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    let acceptor = TlsAcceptor::from(Arc::new(config));
    acceptor.accept(listener.accept().await?.0).await.map(drop)
}

#[tokio::test]
async fn a_trusted_certificate_without_its_private_key_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let other = Certificates::self_signed();
    for trusted in [
        Certificates::self_signed(),
        Certificates::without_extensions(),
    ] {
        let url = format!("rediss://{address}?ca={}&tls_name=localhost", trusted.ca());
        for version in ALL_VERSIONS {
            let server = serve_once(&listener, [&trusted, &other], version);
            let (served, _) = tokio::join!(server, assert_config_error(&url, "BadSignature"));
            assert!(served.is_err());
        }
    }
}

#[tokio::test]
async fn every_usual_kind_of_key_works() {
    for key in ["rsa:4096", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-384"] {
        let files = Certificates::from_openssl(&format!(
            "req -x509 -newkey {key} -nodes -subj /CN=ca -keyout ca.key -out ca.crt
             req -newkey {key} -nodes -subj /CN=127.0.0.1 -keyout server.key -out server.csr
             x509 -req -in server.csr -CA ca.crt -CAkey ca.key -out server.crt"
        ));
        assert_connects(&start(&files).1).await;
    }
}

#[tokio::test]
async fn a_trusted_certificate_needs_no_name_unless_it_lists_some() {
    let self_signed = |more| {
        Certificates::from_openssl(&(make("server", None, more) + "cat server.crt > ca.crt"))
    };
    let (_server, url) = start(&self_signed(""));
    assert_connects(&url).await;
    assert_config_error(&with_option(&url, "tls_name=other"), "not valid for name").await;

    let (_server, url) = start(&self_signed("-addext subjectAltName=DNS:redis.internal"));
    assert_config_error(
        &url,
        r#"but for ["redis.internal"]; put its name in the URL"#,
    )
    .await;
    assert_connects(&with_option(&url, "tls_name=redis.internal")).await;
    assert_config_error(&with_option(&url, "tls_name=server"), "not valid for name").await;
}

#[tokio::test]
async fn a_certificate_that_a_ca_signed_must_have_the_hosts_name_or_tls_name() {
    let (_server, url) = start(&Certificates::without_extensions());
    assert_config_error(&url, r#"the common name "localhost""#).await;
    assert_connects(&with_option(&url, "tls_name=LocalHost")).await;
    let url = with_option(&by_name(&url), "tls_name=other");
    assert_config_error(&url, "not valid for name other").await;
}

/// The server's certificate is marked as a CA in each case, so rustls refuses them all.
#[tokio::test]
async fn a_chain_is_followed_only_through_cas_that_may_issue_it() {
    let chain = |root: &str, middle: &str, server: &str| {
        let commands = [
            make("ca", None, root),
            make("middle", Some("ca"), middle),
            make(
                "server",
                Some("middle"),
                &format!("{FOR_LOOPBACK} {server}"),
            ),
            "cat server.crt middle.crt > server.crt".to_owned(),
        ];
        start(&Certificates::from_openssl(&commands.concat()))
    };
    assert_connects(&chain("", "", "-addext nsCertType=server").1).await;

    let only_elsewhere = "-addext nameConstraints=permitted;IP:10.0.0.0/255.0.0.0";
    for (root, middle, server, cause) in [
        ("", NOT_A_CA, "", "UnknownIssuer"),
        (NOT_A_CA, "", "", "UnknownIssuer"),
        (
            "-addext basicConstraints=CA:TRUE,pathlen:0",
            "",
            "",
            "UnknownIssuer",
        ),
        ("", "-addext keyUsage=digitalSignature", "", "UnknownIssuer"),
        ("", only_elsewhere, "", "Extension"),
        (only_elsewhere, "", "", "Extension"),
        ("", "", "-addext 1.2.3.4=critical,ASN1:NULL", "Extension"),
        ("", "", "-addext extendedKeyUsage=clientAuth", "Purpose"),
        ("", "", "-addext keyUsage=keyCertSign", "Purpose"),
        ("", "", "-addext nsCertType=client", "Purpose"),
    ] {
        assert_config_error(&chain(root, middle, server).1, cause).await;
    }
}

#[tokio::test]
async fn a_trusted_certificate_that_is_not_a_ca_vouches_for_no_other() {
    let commands = [
        make("ca", None, NOT_A_CA),
        make("server", Some("ca"), &format!("{NOT_A_CA} {FOR_LOOPBACK}")),
    ];
    let files = Certificates::from_openssl(&commands.concat());
    assert_config_error(&start(&files).1, "UnknownIssuer").await;
}

#[tokio::test]
async fn a_directory_trusts_only_what_openssl_would_or_what_is_named_like_a_certificate() {
    let (files, other) = (Certificates::self_signed(), Certificates::self_signed());
    let (_server, url) = start(&files);
    let directory = other.ca().replace("/ca.crt", "");
    let url = url.replace(&files.ca(), &directory);
    let retired = format!("{directory}/old.pem.retired");
    std::fs::copy(files.ca(), &retired).unwrap();
    assert_config_error(&url, "UnknownIssuer").await;
    other.run("rehash .");
    std::fs::rename(retired, other.cert("new")).unwrap();
    assert_config_error(&url, "UnknownIssuer").await;
    other.run("rehash .");
    assert_connects(&url).await;
}

#[tokio::test]
async fn a_common_name_cannot_get_around_a_name_constraint() {
    let files = Certificates::from_openssl(
        &[
            make(
                "ca",
                None,
                "-addext nameConstraints=permitted;DNS:example.com",
            ),
            make("middle", Some("ca"), ""),
            make("localhost", Some("middle"), NOT_A_CA),
            "cat ca.crt middle.crt > ca.crt\n".to_owned(),
            "cat localhost.crt > server.crt\ncat localhost.key > server.key".to_owned(),
        ]
        .concat(),
    );
    assert_config_error(&by_name(&start(&files).1), "not valid for name").await;
}

#[tokio::test]
async fn an_expired_certificate_is_refused_even_if_it_is_in_the_ca_file() {
    let files = Certificates::from_openssl(&format!(
        "req {NEW_KEY} -subj /CN=127.0.0.1 -keyout server.key -out server.csr
         x509 -req -in server.csr -key server.key -days -1 -out server.crt
         cat server.crt > ca.crt"
    ));
    assert_config_error(&start(&files).1, "Expired").await;
}

#[tokio::test]
async fn files_work_as_people_save_them_or_name_their_fault() {
    let files = Certificates::without_extensions();
    let server = RedisServer::builder().tls(&files).start();
    files.run("x509 -in ca.crt -outform DER -out der.crt");
    files.run("x509 -in ca.crt -text -out text.crt");
    files.run("cat client.key client.crt > both.crt");
    files.run("rsa -in client.key -traditional -out old.key");
    files.run("pkey -in client.key -aes128 -passout pass:secret -out encrypted.key");
    let pem = std::fs::read_to_string(files.ca()).unwrap();
    let on_windows = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    std::fs::write(files.cert("windows"), on_windows).unwrap();

    let url = |ca: &str, identity: String| {
        by_name(&format!("rediss://{}?ca={ca}&{identity}", server.address()))
    };
    let with_key = |name| format!("cert={}&key={}", files.cert("client"), files.key(name));
    let directory = files.ca().replace("/ca.crt", "");
    for ca in [
        files.cert("der"),
        files.cert("text"),
        files.cert("windows"),
        directory,
    ] {
        assert_connects(&url(&ca, with_key("old"))).await;
    }
    assert_connects(&url(&files.ca(), format!("cert={}", files.cert("both")))).await;
    assert_config_error(
        &url(&files.ca(), with_key("encrypted")),
        "remove the passphrase",
    )
    .await;
}

#[tokio::test]
async fn tls_verify_off_accepts_any_certificate_and_no_ca() {
    let (server, with_ca) = start(&Certificates::without_extensions());
    assert_connects(&format!("rediss://{}?tls_verify=off", server.address())).await;
    assert_config_error(&with_option(&with_ca, "tls_verify=off"), "no effect").await;
    assert_config_error(&with_option(&with_ca, "tls_verify=no"), "on or off").await;
    let without_tls = format!("redis://{}?tls_verify=off", server.address());
    assert_config_error(&without_tls, "tls_verify").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn servers_that_are_announced_by_address_may_show_the_name_in_the_url() {
    let names = format!("{NOT_A_CA} -addext subjectAltName=DNS:localhost");
    let commands = ["server", "client"].map(|name| make(name, Some("ca"), &names));
    let files = Certificates::from_openssl(&(make("ca", None, "") + &commands.concat()));
    let options = GroupOptions {
        server: RedisServer::builder().tls(&files),
        ..GroupOptions::steady()
    };
    let (cluster, sentinel) = (
        Cluster::start_with(&options),
        SentinelGroup::start_with(&options),
    );
    for url in [cluster.url(), sentinel.url()] {
        assert_config_error(&url, "not valid for name 127.0.0.1").await;
        for url in [by_name(&url), with_option(&url, "tls_name=localhost")] {
            let keys = (0..30).map(|n| format!("job:{n}"));
            let guard = connect(&url).await.lock_all(keys).await.unwrap();
            guard.release().await.unwrap();
        }
    }
}
