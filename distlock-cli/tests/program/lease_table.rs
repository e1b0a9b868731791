//! The program on a lease table.

use std::process::Stdio;

use distlock_test_support::{LeaseTable, Store};

use crate::fixture::{distlock, output_of, stdout_of};

#[test]
fn six_runs_that_start_at_once_through_pgbouncer_run_the_job_once() {
    let table = LeaseTable::behind_pgbouncer(Store::Postgres.shared());
    let arguments = ["run", "nightly", "--wait", "0s", "--min-hold", "20s"];
    let start = || {
        let mut command = distlock(&table.url(), &arguments);
        command.args(["--", "echo", "ran"]).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    // The table does not exist yet, so they also race to create it.
    let outputs = [(); 6]
        .map(|()| start())
        .map(|run| run.wait_with_output().unwrap());
    let mut outcomes = outputs
        .each_ref()
        .map(|it| (it.status.code().unwrap(), &it.stdout[..]));
    outcomes.sort_unstable();
    assert_eq!(outcomes[0], (0, &b"ran\n"[..]), "{outputs:?}");
    assert_eq!(outcomes[1..], [(75, &b""[..]); 5], "{outputs:?}");
}

#[test]
fn every_command_works_on_both_servers() {
    for store in [Store::MySql, Store::Postgres] {
        let table = LeaseTable::on(store.alone());
        table.sync_commits();
        let url = table.url();
        let (_, report, _) = output_of(&url, &["doctor"]);
        for topic in ["trial lock", "table", "durability"] {
            let row = report.lines().find(|row| row.contains(topic));
            assert!(row.is_some_and(|row| row.starts_with("ok")), "{report}");
        }

        stdout_of(&url, &["run", "job", "--min-hold", "2m", "--", "true"]);
        assert!(stdout_of(&url, &["status", "job"]).contains("kept for min_hold"));
        assert!(stdout_of(&url, &["list"]).contains("job"));
        assert!(stdout_of(&url, &["release", "job", "--force"]).contains("evicted"));
        assert_eq!(stdout_of(&url, &["status", "job", "--json"]), "null\n");
    }
}
