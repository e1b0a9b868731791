//! Tells whether a directory is on a local file system, for `distlock doctor`.

use std::io;
use std::path::Path;

use crate::types::diagnostic::Diagnostic;

const TOPIC: &str = "file system";

pub(super) fn check_file_system(dir: &Path) -> Diagnostic {
    identify(dir).unwrap_or_else(|error| {
        let remedy = "check that the directory exists and that this user can reach it";
        Diagnostic::ok(TOPIC, format!("unknown: {error}")).with_remedy(remedy)
    })
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn not_local(name: &str) -> Diagnostic {
    Diagnostic::ok(TOPIC, format!("{name}, where locks may not be shared")).with_remedy(
        "a lock can be granted twice; use a directory on a local file system, or a store with a \
         server for several hosts",
    )
}

#[cfg(target_os = "linux")]
fn identify(dir: &Path) -> io::Result<Diagnostic> {
    // The field's type differs between architectures, but every number has 32 bits.
    Ok(by_magic_number(rustix::fs::statfs(dir)?.f_type as u32))
}

/// Judges a file system by the `f_type` that statfs(2) reports.
#[cfg(target_os = "linux")]
fn by_magic_number(number: u32) -> Diagnostic {
    let local = |seen: &str| Diagnostic::ok(TOPIC, seen);
    match number {
        0xEF53 => local("ext2, ext3 or ext4, local"),
        0x5846_5342 => local("XFS, local"),
        0x9123_683E => local("Btrfs, local"),
        0x2FC1_2FC1 => local("ZFS, local"),
        0xF2F5_2010 => local("F2FS, local"),
        0x0102_1994 => local("tmpfs, local; a reboot ends min_hold and clears the fencing counter"),
        0x794C_7630 => local("overlayfs, local; other containers do not share these locks"),
        0x6969 => not_local("NFS"),
        0x517B | 0xFF53_4D42 | 0xFE53_4D42 => not_local("SMB"),
        0x6573_5546 => not_local("FUSE"),
        0x0102_1997 => not_local("9P"),
        0x00C3_6400 => not_local("CephFS"),
        0x5346_414F | 0x6B41_4653 => not_local("AFS"),
        0x7375_7245 => not_local("Coda"),
        0x0BD0_0BD0 => not_local("Lustre"),
        0x0116_1970 => not_local("GFS2"),
        0x7461_636F => not_local("OCFS2"),
        0x4750_4653 => not_local("GPFS"),
        0x1983_0326 => not_local("BeeGFS"),
        0x786F_4256 => not_local("a VirtualBox shared folder"),
        _ => local(&format!(
            "type {number:#x}, not a known network file system"
        )),
    }
}

#[cfg(target_vendor = "apple")]
fn identify(dir: &Path) -> io::Result<Diagnostic> {
    const MNT_LOCAL: u32 = 0x1000;
    let found = rustix::fs::statfs(dir)?;
    let letters = found.f_fstypename.iter().take_while(|&&letter| letter != 0);
    let name: String = letters.map(|&letter| char::from(letter as u8)).collect();
    let is_local = found.f_flags & MNT_LOCAL != 0 && !name.contains("fuse");
    Ok(match is_local {
        true => Diagnostic::ok(TOPIC, format!("{name}, local")),
        false => not_local(&name),
    })
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn identify(dir: &Path) -> io::Result<Diagnostic> {
    let seen = "not identified on this system; it must be local";
    dir.metadata().map(|_| Diagnostic::ok(TOPIC, seen))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::by_magic_number;

    #[test]
    fn only_a_network_or_fuse_file_system_is_a_problem() {
        for (number, name, is_problem) in [
            (rustix::fs::NFS_SUPER_MAGIC as u32, "NFS", true),
            (0xFE53_4D42, "SMB", true),
            (0x6573_5546, "FUSE", true),
            (0x0102_1994, "tmpfs", false),
            (0x794C_7630, "overlayfs", false),
            (0x1234, "type 0x1234", false),
        ] {
            let found = by_magic_number(number);
            assert!(found.seen.starts_with(name), "{found:?}");
            assert_eq!(found.remedy.is_some(), is_problem, "{found:?}");
        }
    }
}
