//! Kvrocks stores each write of a script by itself, so its crash can leave a script half done.

use distlock_test_support::RedisServer;

use crate::model::Mode;
use crate::server::{HOUR, Scripts, before_each_command, listening_owner, redisson_call, token};

/// While the key `commands-left` exists, this lets only that many commands run.
const CRASH: &str = "
if server.call('EXISTS', 'commands-left') == 1 and server.call('DECR', 'commands-left') < 0 then
  error('crashed')
end";

#[test]
fn a_release_that_is_cut_short_at_any_command_keeps_the_min_hold() {
    let server = RedisServer::kvrocks();
    let scripts = Scripts::load_with(&server, &before_each_command(CRASH));
    let mut connection = server.new_connection();

    for mode in [Mode::Exclusive, Mode::Shared, Mode::Permits(1)] {
        let me = listening_owner(1, mode);
        for commands in 0.. {
            assert!(commands < 100, "the release never ran to its end");
            println!("{mode:?}, cut after {commands} commands");
            server.run(&["DEL", "lock", "holders"]);
            assert_eq!(scripts.run("acquire", me, HOUR, ""), 1);

            server.run(&["SET", "commands-left", &commands.to_string()]);
            let release = scripts.call("release", me, HOUR, "").exec(&mut connection);
            server.run(&["DEL", "commands-left"]);
            assert!(!scripts.holders().is_empty(), "the lock came free");

            // The client has had no reply, so it sends the release again.
            scripts.run("release", me, HOUR, "");
            assert_eq!(scripts.holders(), [token(me) + "~"]);
            for key in ["lock", "holders"] {
                assert_ne!(server.pttl(key), -1, "{key} has no expiry");
            }
            if release.is_ok() {
                assert!(commands > 0, "the prelude saw no command");
                break;
            }
        }
    }
}

#[test]
fn a_redisson_release_that_is_cut_short_keeps_the_lock_for_the_min_hold_and_no_longer() {
    let server = RedisServer::kvrocks();
    let mut connection = server.new_connection();
    let (prelude, min_hold) = (before_each_command(CRASH), 600_000);
    let release = redisson_call(&prelude, "release", &min_hold.to_string());
    let kept = token(listening_owner(1, Mode::Exclusive)) + "~";

    for commands in 0.. {
        assert!(commands < 100, "the release never ran to its end");
        println!("cut after {commands} commands");
        server.run(&["DEL", "lock"]);
        let acquire = redisson_call("", "acquire", HOUR);
        assert_eq!(server.execute::<i64>(&acquire), 1);

        server.run(&["SET", "commands-left", &commands.to_string()]);
        let outcome = release.exec(&mut connection);
        server.run(&["DEL", "commands-left"]);
        assert!(server.pttl("lock") > 0, "the lock came free");

        // The client has had no reply, so it sends the release again.
        release.exec(&mut connection).unwrap();
        assert_eq!(server.query::<Vec<String>>(&["HKEYS", "lock"]), [&*kept]);
        let left = server.pttl("lock");
        assert!((1..=min_hold).contains(&left), "{left} ms are left");
        if outcome.is_ok() {
            assert!(commands > 0, "the prelude saw no command");
            break;
        }
    }
}
