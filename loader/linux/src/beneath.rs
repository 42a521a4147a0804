//! Opening plain names beneath a directory, through no symbolic link.
//!
//! `openat2` does that. Where a seccomp filter denies it, as systemd's `RestrictSUIDSGID` does, each name is opened in
//! turn from the one before, with `O_NOFOLLOW`. That too follows no link, whatever is renamed meanwhile.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::*;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sfi_module::halt::{Failure, Outcome};

use crate::kernel::{self, Fd};
use crate::passages::names;

#[derive(Clone, Copy, PartialEq)]
pub enum Mounts {
    /// It fails with `EXDEV` rather than enter another file system.
    Same,
    Any,
}

/// `path` is relative, with no `..`. It fails with `ELOOP` rather than follow a symbolic link.
pub fn open(directory: Fd, path: &[u8], flags: c_int, mode: u32, mounts: Mounts) -> Outcome<OwnedFd> {
    let resolve = if mounts == Mounts::Same { RESOLVE_NO_XDEV } else { 0 };
    match kernel::open_beneath(directory, &c_string(path)?, flags, mode, resolve) {
        Err(Failure::Errno(errno @ (Errno::NOSYS | Errno::PERM), _)) if is_always_refused_with(errno) => {
            open_by_steps(directory, path, flags, mode, mounts)
        }
        outcome => outcome,
    }
}

fn c_string(text: &[u8]) -> Result<CString, Errno> {
    CString::new(text).map_err(|_| Errno::INVAL)
}

/// The kernel's own answer to an empty path is `ENOENT`.
fn is_always_refused_with(errno: Errno) -> bool {
    fs::openat2(fs::CWD, c"", OFlags::PATH, Mode::empty(), ResolveFlags::empty()).err() == Some(errno)
}

fn open_by_steps(top: Fd, path: &[u8], flags: c_int, mode: u32, mounts: Mounts) -> Outcome<OwnedFd> {
    let device = fs::fstat(top.get()?)?.st_dev;
    let look_at = |directory: Fd, name: &OsStr| {
        let handle = kernel::open_entry(directory, &c_string(name.as_bytes())?, O_PATH, 0)?;
        let stat = fs::fstat(&handle)?;
        Outcome::Ok(if mounts == Mounts::Same && stat.st_dev != device { Err(Errno::XDEV)? } else { (handle, stat) })
    };
    let mut way: Vec<_> = names(Path::new(OsStr::from_bytes(path))).collect();
    if way.is_empty() || way.iter().any(|name| name == "..") {
        return Err(Errno::INVAL.into());
    }
    let (last, mut here) = (way.remove(0), None::<OwnedFd>);
    for name in way.iter().rev() {
        let (handle, stat) = look_at(here.as_ref().map_or(top, Into::into), name)?;
        if is_link(&stat) {
            return Err(Errno::LOOP.into());
        }
        here = Some(handle);
    }
    // With the slash still on it, the kernel would follow the last name in spite of `O_NOFOLLOW`.
    let (parent, has_slash) = (here.as_ref().map_or(top, Into::into), path.ends_with(b"/"));
    let follows = has_slash || flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
    match look_at(parent, &last) {
        Ok(_) | Err(Failure::Errno(Errno::NOENT, _)) if has_slash && flags & O_CREAT != 0 && last != "." => {
            return Err(Errno::ISDIR.into());
        }
        Ok((_, link)) if is_link(&link) && follows => {
            return Err(
                if is_protected(&link, &fs::fstat(parent.get()?)?) { Errno::ACCESS } else { Errno::LOOP }.into()
            );
        }
        Ok(_) | Err(Failure::Errno(Errno::NOENT, _)) => {}
        Err(failure) => return Err(failure),
    }
    let flags = if has_slash && flags & O_CREAT == 0 { flags | O_DIRECTORY } else { flags };
    kernel::open_entry(parent, &c_string(last.as_bytes())?, flags, mode)
}

fn is_link(stat: &fs::Stat) -> bool {
    stat.st_mode & S_IFMT == S_IFLNK
}

/// The rule of `fs.protected_symlinks`, which distributions turn on.
fn is_protected(link: &fs::Stat, directory: &fs::Stat) -> bool {
    let is_shared = directory.st_mode & (S_ISVTX | S_IWOTH) == S_ISVTX | S_IWOTH;
    is_shared && ![rustix::process::geteuid().as_raw(), directory.st_uid].contains(&link.st_uid)
}
