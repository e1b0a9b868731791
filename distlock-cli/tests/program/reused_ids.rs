//! `distlock run` without a subreaper, when an unrelated process gets an id that the job once had.
//!
//! A new PID namespace lets a script choose the next id. It also keeps the host's `/proc`, which
//! `distlock` then cannot use, so that it has only process groups, as on macOS.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::fixture::*;
use crate::worker::Worker;

/// Starts `distlock`, then an unrelated worker (the bystander) as the leader of a group whose id is
/// the one in the file `id`, and then sends `distlock` a `TERM`. Each `read _` waits for the test.
const SESSION: &str = r#"
"$@" & run=$!
read _; read id <id
until [ $! = $id ]; do
    echo $((id - 1)) >/proc/sys/kernel/ns_last_pid
    setsid sh -c '[ $$ = $1 ] && cd "$0" && sh worker | sed -u s/^/bystander:/' "$0" $id &
done
read _; kill -s TERM $run && echo sent TERM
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

/// Runs `script` as the command. It must write an id to the file `id`, leave a worker running, and
/// be ended by a signal. Neither a stop signal nor a lost lease may then reach the bystander.
async fn assert_spares_the_bystander(script: &str) {
    let probe = in_a_namespace("echo 1 >/proc/sys/kernel/ns_last_pid").status();
    assert!(
        probe.is_ok_and(|status| status.success()),
        "this test needs unshare(1) and user namespaces; on Ubuntu, run \
         `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    );
    let bystander = Worker::new();
    let mut command = in_a_namespace(SESSION);
    command.arg(bystander.dir()).arg(PROGRAM);
    command.args(run_arguments(SHORT_TTL)).args(["sh", "-c"]);
    let mut job = Job::spawn(command.arg(format!("echo $$ >command-pid; {script}")));
    job.run.says("working").await;
    job.wait_until_exit_is_processed().await;
    job.run.tell("");
    job.run.says("bystander:working").await;
    job.run.tell("");
    job.run.says("sent TERM").await;
    job.force_release();
    job.run.says("distlock: 76").await;
    bystander.finish().await;
    job.run.says("the bystander ends: 0").await;
    assert!(!bystander.was_signalled());
}

#[tokio::test]
async fn a_group_with_the_id_of_the_ended_command_is_left_alone() {
    assert_spares_the_bystander("echo $$ >id; sh worker & kill -s KILL $$").await;
}

#[tokio::test]
async fn a_group_with_the_id_of_the_commands_first_group_is_left_alone() {
    let script = "perl -e 'print getpgrp' >id; exec setsid sh -c 'sh worker & kill -s KILL $$'";
    assert_spares_the_bystander(script).await;
}
