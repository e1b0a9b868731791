//! How long `distlock run` keeps the lock after its command has ended, with or without a stop
//! signal.

use crate::fixture::*;

#[tokio::test]
async fn the_lock_outlasts_a_foreground_worker_after_term() {
    let mut job = Job::start(LONG_TTL, "sh worker; true").await;
    job.run.process.signal("TERM");
    job.worker.wait_for_signal().await;
    job.assert_held_until_worker_ends(128 + 15).await;
}

/// The worker survives only if the lease is renewed and the watchdog learns each new deadline.
#[tokio::test]
async fn the_lease_is_renewed_while_the_worker_takes_longer_than_a_ttl_to_stop() {
    let mut job = Job::start(SHORT_TTL, "sh worker; true").await;
    job.run.process.signal("TERM");
    job.assert_held_after_command_ends(SHORT_TTL).await;
    job.assert_held_until_worker_ends(128 + 15).await;
}

#[tokio::test]
async fn the_lock_outlasts_a_background_worker_after_each_stop_signal() {
    let script = "trap 'exit 9' HUP INT QUIT TERM USR1 USR2; sh worker & wait";
    for signal in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"] {
        println!("sending {signal}");
        let mut job = Job::start(LONG_TTL, script).await;
        job.run.process.signal(signal);
        // A shell starts a background job with these two ignored.
        if !["INT", "QUIT"].contains(&signal) {
            job.worker.wait_for_signal().await;
        }
        job.assert_held_until_worker_ends(9).await;
    }
}

#[tokio::test]
async fn the_lock_outlasts_the_worker_of_a_shell_that_was_killed() {
    let mut job = Job::start(LONG_TTL, "sh worker & read _; kill -s KILL $$").await;
    job.run.tell("");
    job.assert_held_until_worker_ends(128 + 9).await;
}

#[tokio::test]
async fn a_lease_lost_while_the_worker_stops_kills_it() {
    let mut job = Job::start(SHORT_TTL, "sh worker; true").await;
    job.run.process.signal("TERM");
    job.worker.wait_for_signal().await;
    job.force_release();
    job.assert_killed().await;
}

#[tokio::test]
async fn a_command_that_exits_normally_leaves_its_background_worker_running() {
    let mut job = Job::start(LONG_TTL, "sh worker & read _").await;
    // These two are forwarded, but are not stop signals.
    job.run.process.signal("WINCH");
    job.run.process.signal("CONT");
    job.run.tell("");
    job.assert_exits_and_releases(0).await;
    job.worker.finish().await;
}

/// `distlock` is frozen, so the shell exits before `distlock` can forward its own copy of the
/// signal.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_lock_outlasts_the_worker_when_the_shell_gets_the_signal_too() {
    let script = "trap 'exit 143' TERM; sh worker & read _; kill -s TERM $$; wait";
    let mut job = Job::start(LONG_TTL, script).await;
    job.run.process.freeze();
    job.run.process.signal("TERM");
    job.run.tell("");
    job.wait_for_command_to_end().await;
    job.run.process.thaw();
    job.worker.wait_for_signal().await;
    job.assert_held_until_worker_ends(143).await;
}

/// The command is in Perl, because a shell cannot trap a signal that it inherits as ignored.
#[tokio::test]
async fn under_nohup_a_hangup_is_forwarded_but_is_not_a_stop_signal() {
    let script = "$SIG{HUP} = sub { exit 9 }; system 'sh worker &'; sleep 1 while 1";
    let argv = ["perl", "-e", script];
    let mut job = Job::start_with_action("HUP", "IGNORE", LONG_TTL, &argv).await;
    job.run.process.signal("HUP");
    job.assert_exits_and_releases(9).await;
    job.worker.finish().await;
}

/// A shell starts a background job with `INT` and `QUIT` ignored.
#[tokio::test]
async fn int_and_quit_stop_a_distlock_that_was_started_in_the_background() {
    for signal in ["INT", "QUIT"] {
        println!("sending {signal}");
        let argv = ["sh", "-c", "trap 'exit 9' INT QUIT; sh worker & wait"];
        let mut job = Job::start_with_action(signal, "IGNORE", LONG_TTL, &argv).await;
        job.run.process.signal(signal);
        job.assert_held_until_worker_ends(9).await;
    }
}
