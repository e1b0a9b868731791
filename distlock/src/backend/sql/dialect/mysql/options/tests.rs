//! What each URL is read as. tests/stores/ connects with such URLs.

use std::time::Duration;

use crate::backend::sql::dialect::mysql::protocol::SslMode::*;
use crate::backend::sql::dialect::mysql::protocol::{Plugin, Settings};
use crate::backend::url::StoreUrl;
use crate::types::error::{ErrorKind, Result};

fn read(url: &str) -> Result<Settings> {
    let mut store_url = StoreUrl::parse(url)?;
    let (settings, _) = super::from_url(&mut store_url, None, Duration::from_secs(1))?;
    store_url.finish().map(|()| settings)
}

fn with(options: &str) -> Settings {
    read(&format!("mysql://db?{options}")).expect(options)
}

#[test]
fn each_drivers_tls_options_select_the_mode_that_they_stand_for() {
    for (mode, all_options) in [
        (
            Disabled,
            "ssl-mode=DISABLED sslMode=disable useSSL=false ssl=false tls=false skip-ssl \
                    useSSL=false&verifyServerCertificate=false useSSL=no&trustServerCertificate=false",
        ),
        (
            Preferred,
            "charset=utf8 ssl_mode=preferred useSSL=true&requireSSL=false \
                     verifyServerCertificate=false trustServerCertificate=true",
        ),
        (
            Required,
            "sslmode=require sslMode=trust useSSL=true requireSSL=true ssl tls=skip-verify \
                    useSsl=true&trustServerCertificate=true sslaccept=accept_invalid_certs \
                    sslMode=REQUIRED&useSSL=false ssl={\"rejectUnauthorized\":false}",
        ),
        (
            VerifyIdentity,
            "sslMode=verify-full sslMode=true sslaccept=strict tls=true \
                          ssl={\"rejectUnauthorized\":true} ssl-verify-server-cert \
                          ssl-mode=REQUIRED&sslaccept=strict trustServerCertificate=false",
        ),
        // Without a CA file, the name is checked even where the option asks only for the issuer.
        (
            VerifyIdentity,
            "ssl-mode=VERIFY_CA useSSL=true&verifyServerCertificate=true \
                          useSsl=true&disableSslHostnameVerification=true",
        ),
    ] {
        for options in all_options.split(' ') {
            assert_eq!(with(options).tls.mode, mode, "{options}");
        }
    }
    let mariadb = read("jdbc:mariadb://db?useSsl=true").unwrap();
    assert_eq!(mariadb.tls.mode, VerifyIdentity);
}

#[test]
fn the_address_and_the_timeout_can_be_options() {
    let settings = read("mysql:///?host=db&port=3307&dbname=app").unwrap();
    assert_eq!((&*settings.host, settings.port), ("db", 3307));
    assert_eq!(settings.database.as_deref(), Some("app"));
    let settings = read("mysql:///?socket=(/run/mysqld.sock)").unwrap();
    assert_eq!(settings.socket.as_deref(), Some("/run/mysqld.sock"));
    let timeout = |options| with(options).connect_timeout.map(|it| it.as_millis());
    assert_eq!(timeout("connectTimeout=5"), Some(5));
    assert_eq!(timeout("connect_timeout=5"), Some(5000));
    assert_eq!(timeout("connectTimeout=0"), None);
}

#[test]
fn plugins_can_be_ruled_out_by_name_or_by_class() {
    let plugins = |options| with(options).auth.plugins;
    assert_eq!(
        plugins("restrictedAuth=client_ed25519,caching_sha2_password"),
        [Plugin::CachingSha2]
    );
    let disabled = "disabledAuthenticationPlugins=sha256_password,mysql_old_password,\
                    com.mysql.cj.protocol.a.authentication.MysqlClearPasswordPlugin";
    assert_eq!(plugins(disabled), [Plugin::Native, Plugin::CachingSha2]);
}

#[test]
fn a_refusal_names_its_cause_and_never_the_password() {
    for (rest, cause) in [
        ("db?useSLL=true", "\"useSLL\""),
        ("db?protocol=tcp&socket=/run/mysql", "protocol must be"),
        ("db?protocol=socket", "protocol must be"),
        ("db?protocol=pipe", "protocol must be"),
        ("db?useSSL=maybe", "useSSL must be true or false"),
        ("db?useSSL=false&requireSSL=true", "contradict"),
        ("db?useSSL=false&verifyServerCertificate=true", "contradict"),
        ("db?sslMode=DISABLED&useSSL=true", "contradict"),
        ("db?sslMode=DISABLED&ssl-mode=REQUIRED", "contradict"),
        ("db?sslaccept=lax", "strict or accept_invalid_certs"),
        ("db?ssl={\"passphrase\":\"secret\"}", "rejectUnauthorized"),
        ("db?tlsVersions=TLSv1.1", "TLSv1.2"),
        ("db?tlsCiphersuites=TLS_AES_256_GCM_SHA384", "on the server"),
        ("db?ssl-crl=revoked.pem", "revocation"),
        ("db?ssl-fips-mode=ON", "FIPS"),
        ("db?trustCertificateKeyStorePassword=secret", "keytool"),
        ("db?sslidentity=id.p12&sslpassword=secret", "openssl pkcs12"),
        ("db?serverSslCert=classpath:ca.pem", "path of a file"),
        ("db?ssl-key=-----BEGIN%20secret", "path of a file"),
        (
            "db?sslMode=VERIFY_CA&fallbackToSystemTrustStore=false",
            "add ssl-ca",
        ),
        (
            "db?disabledAuthenticationPlugins=mysql_claer_password",
            "list of plugins",
        ),
        (
            "db?defaultAuthenticationPlugin=authentication_oci_client",
            "that distlock has",
        ),
        ("db?credentialType=AWS-IAM", "LockerBuilder::credentials"),
        ("db?socksProxyHost=proxy", "tunnel"),
        ("db?initSql=DO%201", "its own statements"),
        ("db?xdevapi.ssl-mode=REQUIRED", "X Protocol"),
        ("db?connectTimeout=soon", "milliseconds"),
        ("db?dnsSrv=true", "name only the primary"),
        ("a,b/app?password=secret", "name only the primary"),
        ("(host=db,password=secret)/app", "parentheses"),
        ("/app", "names no host"),
        ("u:secret1@db?password=secret2", "remove one"),
        ("db?password=secret&password_file=f", "remove one"),
        ("db?password=top&secret", "%26"),
        ("db?password:secret", "name=value"),
        ("db?user=u;password=secret", "separate them with `&`"),
        ("db/app;password=secret", "separate them with `&`"),
    ] {
        let error = read(&format!("jdbc:mysql://{rest}")).err().expect(rest);
        assert_eq!(error.kind(), ErrorKind::Config);
        let text = format!("{error} {error:?}");
        assert!(
            text.contains(cause) && !text.contains("secret"),
            "{rest}: {text}"
        );
    }
    let error = read("jdbc:mysql:loadbalance://db/app").err().unwrap();
    assert!(
        error.to_string().contains("name only the primary"),
        "{error}"
    );
}
