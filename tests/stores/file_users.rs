//! `file://`, in a directory that several users share. These tests must run as root.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use distlock_test_support::STORED_KEY;
use tempfile::TempDir;

use crate::file_peer::{INCREMENTS, Peer, User, assert_root};

const GROUP: u32 = 65534;
const ROOT: User = User { uid: 0, gid: 0 };
const NOBODY: User = User {
    uid: 65534,
    gid: GROUP,
};
const MEMBER: User = User {
    uid: 65533,
    gid: GROUP,
};
const OUTSIDER: User = User {
    uid: 65532,
    gid: 65532,
};

/// The modes with which a directory of root and [`GROUP`] is shared.
const MODES: [u32; 6] = [0o777, 0o1777, 0o2770, 0o770, 0o3770, 0o2775];

/// The SHA-256 of `lock:coupon:7`.
const NAME: &str = "535509512f982cfe94947493fd081ccd9d6c7fd503abc49d568aefb581a86ebc.lock";

/// In microseconds, this is in the year 2255. A counter with this number is ahead of the clock, so
/// only its file can keep the numbers rising.
const FUTURE: u64 = 9_000_000_000_000_000;

/// A lock directory, inside a temporary directory that every user may search.
struct Directory {
    parent: TempDir,
    path: PathBuf,
}

impl Directory {
    fn new(mode: u32) -> Self {
        assert_root();
        // The harness shows this if the test fails.
        println!("mode {mode:o}");
        let parent = tempfile::tempdir_in("/tmp").unwrap();
        set_mode(parent.path(), 0o755);
        let path = parent.path().join("locks");
        fs::create_dir(&path).unwrap();
        chown(&path, None, Some(GROUP)).unwrap();
        set_mode(&path, mode);
        Self { parent, path }
    }

    fn peer(&self, user: User) -> Peer {
        Peer::start(&self.path, user, 0o077)
    }

    /// Writes a file as release 0.1.0 does when root runs it with umask 022.
    fn leave_old_file(&self, name: &str, text: &str) -> File {
        write(&self.path.join(name), text, 0o644);
        File::open(self.path.join(name)).unwrap()
    }

    fn leave_old_record(&self, mode: &str, keep_until: u64) -> File {
        self.leave_old_file(
            NAME,
            &format!("dl1 {mode} 1 {keep_until} 1 host\n{STORED_KEY}"),
        )
    }

    /// Asserts that these users, who all use the key at once, never hold it together.
    fn assert_excludes(&self, users: &[User]) {
        let counter = self.parent.path().join("counter");
        write(&counter, "0 0", 0o666);
        let peers: Vec<_> = users.iter().map(|&user| self.peer(user)).collect();
        peers.iter().for_each(|peer| peer.assert_sees(&[]));
        for peer in &peers {
            peer.send(&format!("count {}", counter.display()));
        }
        for peer in &peers {
            assert_eq!(peer.reply(), "ok");
        }
        let text = fs::read_to_string(counter).unwrap();
        let expected = (users.len() * INCREMENTS).to_string();
        assert_eq!(text.split(' ').next(), Some(&*expected));
    }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode_of(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn write(path: &Path, text: &str, mode: u32) {
    fs::write(path, text).unwrap();
    set_mode(path, mode);
}

fn make_fifo(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

/// Calls `case` with two users of a new directory, for each mode, umask and kind of first user.
fn with_two_users(case: impl Fn(Peer, Peer)) {
    for mode in MODES {
        for (first, umask) in [(ROOT, 0o022), (ROOT, 0o077), (MEMBER, 0o077)] {
            let directory = Directory::new(mode);
            println!("{first:?} with umask {umask:o}");
            case(
                Peer::start(&directory.path, first, umask),
                directory.peer(NOBODY),
            );
        }
    }
}

#[test]
fn a_second_user_waits_and_acquires() {
    with_two_users(|first, second| {
        first.assert_ok("try");
        let first_fence = first.fence();
        second.assert_busy("try");
        second.assert_busy("try shared");
        second.assert_sees(&[&first]);
        second.send("wait");
        first.assert_ok("release");
        assert_eq!(second.reply(), "ok");
        first.assert_busy("try");
        assert!(second.fence() > first_fence);
        second.assert_ok("release");
        first.assert_ok("try");
    });
}

#[test]
fn the_file_of_a_killed_holder_is_usable() {
    with_two_users(|first, second| {
        first.assert_ok("try");
        drop(first);
        for request in ["try", "try shared"] {
            second.assert_sees(&[]);
            second.assert_ok(request);
            second.assert_sees(&[&second]);
            second.assert_ok("release");
        }
        second.assert_ok("try min_hold");
        second.assert_ok("release");
        second.assert_busy("try");
    });
}

#[test]
fn a_min_hold_binds_another_user_until_it_is_force_released() {
    with_two_users(|first, second| {
        first.assert_ok("try min_hold");
        first.assert_ok("release");
        second.assert_busy("try");
        second.assert_ok("force_release");
        second.assert_ok("try");
        first.assert_busy("try");
    });
}

#[test]
fn two_users_share_a_lock_and_both_are_listed() {
    with_two_users(|first, second| {
        first.assert_ok("try shared");
        second.assert_ok("try shared");
        first.assert_sees(&[&first, &second]);
        second.assert_sees(&[&first, &second]);
        first.assert_ok("release");
        first.assert_busy("try");
        second.assert_ok("release");
        first.assert_ok("try");
    });
}

#[test]
fn users_that_create_the_file_at_the_same_time_exclude_each_other() {
    for mode in [0o777, 0o1777, 0o2770] {
        Directory::new(mode).assert_excludes(&[ROOT, NOBODY, MEMBER]);
    }
}

#[test]
fn users_that_meet_old_files_at_the_same_time_exclude_each_other() {
    for (mode, users) in [
        (0o777, [NOBODY, MEMBER, OUTSIDER]),
        (0o1777, [NOBODY, MEMBER, OUTSIDER]),
        (0o1777, [NOBODY, MEMBER, ROOT]),
    ] {
        let directory = Directory::new(mode);
        directory.leave_old_record("s", 0);
        directory.leave_old_file("fence", &FUTURE.to_string());
        directory.assert_excludes(&users);
    }
}

#[test]
fn only_a_sticky_directory_refuses_the_force_release_of_another_user() {
    for mode in MODES {
        let directory = Directory::new(mode);
        let (holder, other) = (directory.peer(MEMBER), directory.peer(NOBODY));
        holder.assert_ok("try");
        if mode & 0o1000 == 0 {
            other.assert_ok("force_release");
        } else {
            other.assert_refused("force_release", "sticky", "as that user or as root");
            other.assert_busy("try");
            directory.peer(ROOT).assert_ok("force_release");
        }
        other.assert_ok("try");
    }
}

#[test]
fn a_read_only_file_of_the_first_release_excludes_and_is_then_acquired() {
    for mode in MODES {
        for record in ["x", "s"] {
            let directory = Directory::new(mode);
            let (one, other) = (directory.peer(NOBODY), directory.peer(MEMBER));
            let old_holder = directory.leave_old_record(record, 0);
            if record == "x" {
                old_holder.lock().unwrap();
                one.assert_busy("try shared");
            } else {
                old_holder.lock_shared().unwrap();
                one.assert_ok("try shared");
                one.assert_ok("release");
            }
            one.assert_busy("try");
            assert_eq!(one.request("status"), "[1]");
            assert_eq!(fs::metadata(directory.path.join(NAME)).unwrap().uid(), 0);
            old_holder.unlock().unwrap();

            one.assert_sees(&[]);
            one.assert_ok("try");
            let busy = other.request("try");
            assert!(busy.contains(&format!("pid {}", one.pid())), "{busy}");
            other.assert_busy("try shared");
            other.assert_sees(&[&one]);
            let old_waiter = File::open(directory.path.join(NAME)).unwrap();
            assert!(old_waiter.try_lock_shared().is_err());
            one.assert_ok("release");
            other.assert_ok("try");
        }
    }
}

#[test]
fn readers_share_the_read_only_file_of_an_exclusive_holder_that_is_gone() {
    for mode in MODES {
        let directory = Directory::new(mode);
        directory.leave_old_record("x", 0);
        let [one, other, writer] = [NOBODY, MEMBER, ROOT].map(|user| directory.peer(user));
        one.assert_ok("try shared");
        other.assert_ok("try shared");
        writer.assert_busy("try");
        writer.assert_sees(&[&one, &other]);
    }
}

#[test]
fn the_owner_of_a_sticky_directory_joins_a_reader_who_cannot_replace_the_file() {
    let directory = Directory::new(0o1777);
    chown(&directory.path, Some(MEMBER.uid), None).unwrap();
    directory.leave_old_record("x", 0);
    let [reader, owner, writer] = [NOBODY, MEMBER, ROOT].map(|user| directory.peer(user));
    reader.assert_ok("try shared");
    owner.assert_ok("try shared");
    reader.assert_ok("release");
    writer.assert_busy("try");
}

#[test]
fn a_min_hold_of_the_first_release_binds_another_user() {
    for mode in MODES {
        let directory = Directory::new(mode);
        directory.leave_old_record("x", FUTURE);
        let peer = directory.peer(NOBODY);
        peer.assert_busy("try");
        directory.leave_old_record("x", 2);
        peer.assert_ok("try");
    }
}

#[test]
fn a_min_hold_that_cannot_be_written_is_refused() {
    let directory = Directory::new(0o1777);
    directory.leave_old_record("x", 0);
    let peer = directory.peer(NOBODY);
    peer.assert_refused("try min_hold", "min_hold must be written", "chmod a+rwX");
    set_mode(&directory.path.join(NAME), 0o666);
    peer.assert_ok("try min_hold");
}

#[test]
fn fences_rise_across_users_from_a_read_only_counter() {
    for mode in MODES {
        let directory = Directory::new(mode);
        directory.leave_old_file("fence", &FUTURE.to_string());
        let mut last = FUTURE;
        for user in [NOBODY, MEMBER, ROOT, NOBODY, ROOT] {
            let peer = directory.peer(user);
            peer.assert_ok("try");
            let next = peer.fence();
            assert!(next > std::mem::replace(&mut last, next), "{user:?}");
        }
        let counter = fs::read_to_string(directory.path.join("fence")).unwrap();
        assert_eq!(counter, last.to_string());
    }
}

/// Nothing can tell whether such a file is locked, so flock(1) refuses it too.
#[test]
fn a_file_that_cannot_be_read_is_refused_and_left_in_place() {
    let directory = Directory::new(0o777);
    let peer = directory.peer(NOBODY);
    write(&directory.path.join("fence"), "1", 0o600);
    peer.assert_ok("try");
    peer.assert_refused("fence", "mode 600", "chmod a+rwX");
    peer.assert_ok("release");
    write(&directory.path.join(NAME), "", 0o600);
    for request in ["try", "status", "list", "force_release"] {
        peer.assert_refused(request, "mode 600", "chmod a+rwX");
    }
    assert_eq!(mode_of(&directory.path.join(NAME)), 0o600);
}

#[test]
fn files_are_opened_only_to_those_who_may_write_to_the_directory() {
    for (mode, umask, file_mode, readers_mode) in [
        (0o755, 0o077, 0o600, 0o700),
        (0o755, 0o022, 0o644, 0o755),
        (0o775, 0o077, 0o660, 0o770),
        (0o2775, 0o077, 0o660, 0o2770),
        (0o757, 0o077, 0o600, 0o700),
        (0o1777, 0o077, 0o666, 0o1777),
    ] {
        let directory = Directory::new(mode);
        let peer = Peer::start(&directory.path, ROOT, umask);
        peer.assert_ok("try shared");
        peer.fence();
        let readers = directory.path.join("readers");
        assert_eq!(mode_of(&readers), readers_mode);
        let reader_file = readers.read_dir().unwrap().next().unwrap().unwrap().path();
        for path in [
            directory.path.join(NAME),
            directory.path.join("fence"),
            reader_file,
        ] {
            assert_eq!(mode_of(&path), file_mode, "{path:?}");
        }
        assert_eq!(directory.path.read_dir().unwrap().count(), 3);
    }
}

/// With an access control list, the group's bits of a mode do not say what the group may do.
#[cfg(target_os = "linux")]
#[test]
fn an_access_control_list_does_not_open_files_to_the_group() {
    let directory = Directory::new(0o755);
    // These are the owner, one named user, the group, the mask and all others.
    let entries = [(1_u16, 7_u16), (2, 7), (4, 5), (0x10, 7), (0x20, 5)];
    let mut list = 2_u32.to_le_bytes().to_vec();
    for (tag, permissions) in entries {
        list.extend([tag, permissions].map(u16::to_le_bytes).as_flattened());
        list.extend(OUTSIDER.uid.to_le_bytes());
    }
    let flags = rustix::fs::XattrFlags::empty();
    let set = |name| rustix::fs::setxattr(&directory.path, name, &list, flags).unwrap();
    set("system.posix_acl_access");
    let root = directory.peer(ROOT);
    root.assert_ok("try");
    assert_eq!(mode_of(&directory.path.join(NAME)), 0o600);
    let named = directory.peer(OUTSIDER);
    named.assert_refused("try", "mode 600", "setfacl");
    root.assert_ok("release");

    set("system.posix_acl_default");
    root.assert_ok("try");
    named.assert_busy("try");
    drop(root);
    named.assert_ok("try min_hold");
}

#[test]
fn the_owner_of_a_private_directory_can_use_the_files_of_root() {
    let directory = Directory::new(0o700);
    chown(&directory.path, Some(NOBODY.uid), None).unwrap();
    let (root, owner) = (directory.peer(ROOT), directory.peer(NOBODY));
    root.assert_ok("try shared");
    let first_fence = root.fence();
    owner.assert_ok("try shared");
    owner.assert_sees(&[&root, &owner]);
    assert!(owner.fence() > first_fence);
}

#[test]
fn a_user_who_may_not_write_to_the_directory_is_told_the_remedy() {
    for mode in [0o2770, 0o2775] {
        let directory = Directory::new(mode);
        let (root, outsider) = (
            Peer::start(&directory.path, ROOT, 0o022),
            directory.peer(OUTSIDER),
        );
        outsider.assert_refused("try", "may not create files", "chmod 2770");
        root.assert_ok("try");
        for request in ["try", "force_release"] {
            outsider.assert_refused(request, "may not create files", "chmod 2770");
        }
    }
}

#[test]
fn a_directory_that_distlock_creates_is_not_shared_until_its_mode_is_changed() {
    for umask in [0o022, 0o077] {
        let directory = Directory::new(0o1777);
        let created = directory.path.join("created");
        let root = Peer::start(&created, ROOT, umask);
        root.assert_sees(&[]);
        assert_eq!(mode_of(&created), 0o777 & !umask);
        let other = Peer::start(&created, NOBODY, umask);
        other.assert_refused("try", "may not create files", "chmod 2770");
        chown(&created, None, Some(GROUP)).unwrap();
        set_mode(&created, 0o2770);
        root.assert_ok("try");
        other.assert_busy("try");
    }
}

#[test]
fn a_link_or_a_fifo_under_the_name_of_a_file_is_refused() {
    for kind in ["link", "dangling link", "fifo", "directory"] {
        let directory = Directory::new(0o777);
        let (target, missing) = (
            directory.parent.path().join("a"),
            directory.parent.path().join("b"),
        );
        write(&target, "7", 0o600);
        let plant = |name| {
            let path = directory.path.join(name);
            match kind {
                "link" => symlink(&target, path).unwrap(),
                "dangling link" => symlink(&missing, path).unwrap(),
                "fifo" => make_fifo(&path),
                _ => fs::create_dir(path).unwrap(),
            }
        };
        let cause = if kind.ends_with("link") {
            "symbolic link"
        } else {
            "not a regular file"
        };
        let root = directory.peer(ROOT);
        root.assert_ok("try");
        for name in ["fence.fallback", "fence"] {
            let _ = fs::remove_file(directory.path.join(name));
            plant(name);
            root.assert_refused(
                "fence",
                cause,
                &format!("remove {:?}", directory.path.join(name)),
            );
        }
        root.assert_ok("release");
        plant(NAME);
        for request in ["try", "try shared", "status", "force_release"] {
            root.assert_refused(request, cause, "remove");
        }
        assert_eq!(root.request("list"), "[]");
        assert_eq!(fs::read_to_string(&target).unwrap(), "7");
        assert_eq!(mode_of(&target), 0o600);
        assert!(!missing.exists());
    }
}

#[test]
fn a_held_file_that_is_replaced_by_a_fifo_does_not_block_the_release() {
    let directory = Directory::new(0o777);
    let root = directory.peer(ROOT);
    root.assert_ok("try");
    fs::remove_file(directory.path.join(NAME)).unwrap();
    make_fifo(&directory.path.join(NAME));
    let reply = root.request("release");
    assert!(reply.contains("Lost"), "{reply}");
}

#[test]
fn a_file_behind_a_hard_link_is_not_changed() {
    for mode in [0o777, 0o1777] {
        let directory = Directory::new(mode);
        let target = directory.parent.path().join("target");
        write(&target, "7", 0o600);
        for name in [NAME, "fence"] {
            fs::hard_link(&target, directory.path.join(name)).unwrap();
        }
        let root = directory.peer(ROOT);
        root.assert_ok("try min_hold");
        root.fence();
        root.assert_ok("release");
        assert_eq!(fs::read_to_string(&target).unwrap(), "7");
        assert_eq!(mode_of(&target), 0o600);
    }
}

#[test]
fn links_and_fifos_among_the_reader_files_are_ignored() {
    for is_link in [true, false] {
        let directory = Directory::new(0o777);
        let elsewhere = directory.parent.path().join("elsewhere");
        fs::create_dir(&elsewhere).unwrap();
        set_mode(&elsewhere, 0o700);
        write(&elsewhere.join("file"), "dl1 1 host\n", 0o600);
        let readers = directory.path.join("readers");
        if is_link {
            symlink(&elsewhere, readers).unwrap();
        } else {
            fs::create_dir(&readers).unwrap();
            make_fifo(&readers.join("fifo"));
            symlink(elsewhere.join("file"), readers.join("link")).unwrap();
        }
        let root = directory.peer(ROOT);
        root.assert_ok("try shared");
        root.assert_sees(&[&root]);
        let names = elsewhere
            .read_dir()
            .unwrap()
            .map(|it| it.unwrap().file_name());
        assert_eq!(names.collect::<Vec<_>>(), ["file"]);
        assert_eq!(mode_of(&elsewhere), 0o700);
    }
}

#[test]
fn a_link_is_followed_in_a_directory_to_which_no_other_user_can_write() {
    let directory = Directory::new(0o755);
    let counter = directory.parent.path().join("counter");
    symlink(&counter, directory.path.join("fence")).unwrap();
    let root = directory.peer(ROOT);
    root.assert_ok("try");
    assert_eq!(
        root.fence().to_string(),
        fs::read_to_string(counter).unwrap()
    );
}

#[test]
fn a_link_to_a_file_that_cannot_be_created_is_refused() {
    let directory = Directory::new(0o755);
    chown(&directory.path, Some(NOBODY.uid), None).unwrap();
    let missing = directory.parent.path().join("missing");
    symlink(missing, directory.path.join(NAME)).unwrap();
    let owner = directory.peer(NOBODY);
    owner.assert_refused("try", "cannot be created", "remove");
}
