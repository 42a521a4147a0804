//! The permissions and owners that a domain gives to files.
//!
//! A domain has the host's umask until it sets its own. The kernel applies the host's even then, so what it has taken
//! from a new file is put back.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{self, Mode};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use sfi_module::halt::{Outcome, refusal};

/// `nobody`, and its group.
pub const USER: u64 = 65534;

/// Never set-user-ID or set-group-ID.
pub fn permissions(mode: u64) -> Mode {
    Mode::from_bits_retain(mode as u32 & 0o1777)
}

/// A `chown` succeeds if it would change nothing, as when a program copies a file with its owner. The domain's own user
/// and group stand for the host's, who own what it makes.
pub fn keep_owner(file: BorrowedFd, [user, group]: [u64; 2]) -> Outcome {
    let stat = fs::fstat(file)?;
    let stays = |asked: u64, now, hosts| {
        [u32::MAX, now].contains(&(asked as u32)) || asked as u32 == USER as u32 && now == hosts
    };
    if stays(user, stat.st_uid, geteuid().as_raw()) && stays(group, stat.st_gid, getegid().as_raw()) {
        Ok(0)
    } else {
        Err(refusal(Errno::PERM, "a domain cannot change a file's owner"))
    }
}

/// Only procfs tells it without changing it. With none, the guess is one that makes no file more open than the host meant.
pub fn host_umask() -> u32 {
    let status = std::fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o077)
}

/// Unlike `fchmod` it takes a bare handle, which needs no permission to read. With no procfs it fails with `ENOENT`.
pub fn change_by_handle(file: BorrowedFd, mode: Mode) -> Result<(), Errno> {
    fs::chmod(format!("/proc/thread-self/fd/{}", file.as_raw_fd()), mode)
}

/// For what was just made. A file system that has no modes may refuse, which is no reason for the making to fail.
pub fn undo_host_umask(file: BorrowedFd, wanted: Mode) {
    let Ok(stat) = fs::fstat(file) else { return };
    let given = Mode::from_raw_mode(stat.st_mode);
    if !given.contains(wanted) {
        // A directory may have inherited set-group-ID.
        let is_directory = stat.st_mode & libc::S_IFMT == libc::S_IFDIR;
        let mode = if is_directory { wanted | given & Mode::SGID } else { wanted };
        let _ = fs::fchmod(file, mode).or_else(|_| change_by_handle(file, mode));
    }
}
