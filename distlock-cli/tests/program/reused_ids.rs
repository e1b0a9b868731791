//! `distlock run` without a subreaper, when another process gets an id that the job has had.
//!
//! A new PID namespace lets a script choose the next id. It also keeps the host's `/proc`, which
//! `distlock` then cannot use, so that it has only process groups, as on macOS.
#![cfg(target_os = "linux")]

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess};

use crate::rig::*;
use crate::worker::Worker;

/// Each `read` waits for the test. The bystander leads a group that has the id in the file `id`.
const SESSION: &str = r#"
"$@" & run=$!
read _; read id <id
until [ $! = $id ]; do
    echo $((id - 1)) >/proc/sys/kernel/ns_last_pid
    setsid sh -c '[ $$ = $1 ] && cd "$0" && sh worker | sed -u s/^/bystander:/' "$0" $id &
done
read _; kill -s TERM $run
wait $run; echo "distlock: $?"
wait $id; echo "the bystander ends: $?"
"#;

fn in_a_namespace(script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--pid",
        "--kill-child",
        "sh",
        "-c",
        script,
    ]);
    command
}

async fn assert_spares_the_bystander(job: &str) {
    let probe = in_a_namespace("echo 1 >/proc/sys/kernel/ns_last_pid").status();
    assert!(
        probe.is_ok_and(|status| status.success()),
        "this test needs unshare(1) and user namespaces; on Ubuntu, run \
         `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    );
    let (server, worker, bystander) = (RedisServer::start(), Worker::new(), Worker::new());
    let mut command = in_a_namespace(SESSION);
    command.arg(bystander.dir()).current_dir(worker.dir());
    command.args([PROGRAM, "run", "job", "--ttl", "2s", "--"]);
    command.args(["sh", "-c", job]);
    let mut session = TestProcess::of(command.env("DISTLOCK_URL", server.url()));
    session.says("working").await;
    assert_renewed(&connect(&server.url()).await).await;
    session.tell("");
    session.says("bystander:working").await;
    session.tell("");
    printed(&server.url(), &["release", "job", "--force"]);
    session.says("distlock: 76").await;
    bystander.finish();
    session.says("the bystander ends").await;
    assert!(session.has_said("the bystander ends: 0"), "{job}");
    assert!(!bystander.was_signalled(), "{job}");
}

#[tokio::test]
async fn a_group_with_the_id_of_the_ended_command_is_left_alone() {
    assert_spares_the_bystander("echo $$ >id; sh worker & kill -s KILL $$").await;
}

#[tokio::test]
async fn a_group_with_the_id_of_the_commands_first_group_is_left_alone() {
    let job = "perl -e 'print getpgrp' >id; exec setsid sh -c 'sh worker & kill -s KILL $$'";
    assert_spares_the_bystander(job).await;
}
