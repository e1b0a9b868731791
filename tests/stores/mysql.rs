//! MySQL and MariaDB.

use std::io::Write;
use std::time::Duration;

use distlock::ErrorKind::Unavailable;
use distlock_test_support::{Space, Store, assert_busy, assert_free, relay, soon, with_option};

use crate::fixture::*;

/// Other releases of distlock rely on this name, and docs/mysql.md gives operators this
/// statement.
#[tokio::test]
async fn the_name_is_the_documented_digest() {
    let space = Store::MySql.shared();
    let _held = connect(&space.url()).await.lock("Coupon:券").await.unwrap();
    let name = format!(
        "CONCAT('dl1:', LEFT(SHA2(_utf8mb4'{}:Coupon:券', 256), 60))",
        space.name
    );
    assert_eq!(
        space.sql(&format!("SELECT IS_USED_LOCK({name})")),
        space.sessions()
    );
}

#[tokio::test]
async fn a_lock_outlasts_wait_timeout_and_a_replica_is_refused() {
    let space = Store::MySql.alone();
    space.sql("SET GLOBAL wait_timeout = 4");
    let locker = connect(&space.url()).await;
    let held = locker.lock(KEY).await.unwrap();
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_busy(&connect(&space.url()).await, KEY).await;
    assert!(held.is_held());
    space.kill_sessions();
    soon("the lease is lost", held.lost()).await;

    let held = locker.lock(KEY).await.unwrap();
    space.sql("SET GLOBAL read_only = ON");
    soon("the demotion ends the lease", held.lost()).await;
    assert_connect_fails(&space.url(), Unavailable, "replica").await;
}

/// From MariaDB 12, `@@read_only` is one of these strings. The relay replaces the variable by
/// each of them in the query.
#[tokio::test]
async fn a_replica_is_refused_where_read_only_is_an_enum() {
    let space = Store::MySql.shared();
    let url_where_it_is =
        |value| url_with_replacements(&space, &[("@@read_only", &format!("'{value}'"))]);
    assert_free(&connect(&url_where_it_is("OFF")).await, KEY).await;
    for value in ["ON", "NO_LOCK", "NO_LOCK_NO_ADMIN"] {
        assert_connect_fails(&url_where_it_is(value), Unavailable, "replica").await;
    }
}

#[tokio::test]
async fn the_urls_of_other_drivers_reach_the_same_lock() {
    let space = Store::MySql.shared();
    let (address, name) = (space.address(), &space.name);
    let held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let socket = &space.sql("SELECT @@socket")[0];
    let login = format!("user={name}&password=secret");
    for url in [
        format!(
            "jdbc:mysql://{address}/{name}?{login}&useSSL=false&allowPublicKeyRetrieval=true\
             &serverTimezone=Asia/Shanghai&useUnicode=true&characterEncoding=UTF-8\
             &autoReconnect=true&connectTimeout=60000&socketTimeout=1&rewriteBatchedStatements=true\
             &zeroDateTimeBehavior=convertToNull&sessionVariables=sql_mode='',wait_timeout=1"
        ),
        format!("jdbc:mariadb://{address}/?{login}&sslMode=disable&pool&maxPoolSize=1"),
        format!("jdbc:mariadb:///{name}?{login}&localSocket={socket}"),
        format!(
            "mysql://{name}:secret@{address}/{name}?ssl-mode=PREFERRED&charset=utf8mb4\
             &collation=utf8mb4_bin&statement-cache-capacity=100&timezone=%2B08:00"
        ),
        format!(
            "mysql://{name}:secret@localhost?socket=({socket})&connection_limit=5&pool_timeout=2"
        ),
    ] {
        let url = with_option(&url, &format!("prefix={name}:"));
        assert_busy(&connect(&url).await, KEY).await;
    }
    held.release().await.unwrap();
}

/// Whether the server is MariaDB. It is MySQL if `DISTLOCK_TEST_MYSQL_SERVER` is set.
pub fn is_mariadb(space: &Space) -> bool {
    space.sql("SELECT VERSION()")[0].contains("MariaDB")
}

/// The URL of a relay to the server that replaces text in each statement.
pub fn url_with_replacements(space: &Space, replacements: &[(&str, &str)]) -> String {
    let owned = replacements
        .iter()
        .map(|&(a, b)| (a.to_owned(), b.to_owned()));
    let replacements = Vec::from_iter(owned);
    let address = relay::start(space.address(), move |client, mut server| {
        loop {
            let length = |[a, b, c, _]: [u8; 4]| u32::from_le_bytes([a, b, c, 0]);
            let (mut header, mut body) = relay::packet(client, length)?;
            for (from, to) in &replacements {
                if let Ok(text) = str::from_utf8(&body) {
                    body = text.replace(from, to).into();
                }
            }
            header[..3].copy_from_slice(&body.len().to_le_bytes()[..3]);
            server.write_all(&[&header[..], &body].concat())?;
        }
    });
    with_option(&space.url_via(address), "ssl-mode=DISABLED")
}
