//! Keeping the host's `fcntl` read locks clear of the loader's closes.
//!
//! The loader tests that a file has no record lock and then closes it, which releases any that the process has taken in
//! between. Nothing that a read-only descriptor can ask of the kernel keeps a read lock out. So the host's `fcntl` comes
//! through here, and if any close has overlapped it, takes its lock again while none of that file can.
//!
//! A close never waits. The host waits only for closes that have begun, and no signal handler runs within either part.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::thread::{Timespec, nanosleep};

use crate::descriptor::Identity;
use crate::signals::mask::with_all_blocked;

/// The C library's, whose third argument is an integer or a pointer. Cancellation unwinds from it.
pub type Fcntl = unsafe extern "C-unwind" fn(c_int, c_int, ...) -> c_int;

static CLOSES_BEGUN: AtomicU64 = AtomicU64::new(0);
static CLOSES_ENDED: AtomicU64 = AtomicU64::new(0);

/// How many are closing, and how many locking again, the files whose inodes share a remainder.
static USERS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];
const CLOSER: u64 = 1;
const LOCKER: u64 = 1 << 32;

/// The process whose threads are counted. One that was cloned without `fork`'s handlers would wait for them for ever.
static PROCESS: AtomicU32 = AtomicU32::new(0);

const READ: i16 = libc::F_RDLCK as i16;
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000 };

/// For the start of a process, which has no other thread here.
pub fn adopt() {
    PROCESS.store(std::process::id(), Relaxed);
    USERS.iter().for_each(|users| users.store(0, Relaxed));
}

fn users_of(file: Identity) -> &'static AtomicU64 {
    &USERS[file.inode as usize % USERS.len()]
}

/// Runs `close`, unless the host may be locking the file, and says whether it ran and gave true.
///
/// Forks must be postponed. A signal handler on another thread may wait for `close`, so it must not lock or allocate.
pub fn close_unless_locking(file: Identity, close: impl FnOnce() -> bool) -> bool {
    let users = users_of(file);
    with_all_blocked(|| {
        if users.fetch_update(SeqCst, SeqCst, |count| (count < LOCKER).then_some(count + CLOSER)).is_err() {
            return false;
        }
        CLOSES_BEGUN.fetch_add(1, SeqCst);
        let is_closed = close();
        CLOSES_ENDED.fetch_add(1, SeqCst);
        users.fetch_sub(CLOSER, SeqCst);
        is_closed
    })
}

/// Does what `next` does, and is as safe in a signal handler. It has nothing to undo if the thread is cancelled or
/// leaves by `longjmp` while it waits for a lock.
///
/// # Safety
///
/// The argument must suit the command.
pub unsafe fn fcntl(next: Fcntl, number: c_int, command: c_int, argument: usize) -> c_int {
    if command != libc::F_SETLK && command != libc::F_SETLKW {
        // SAFETY: it is the caller's own request.
        return unsafe { next(number, command, argument) };
    }
    let request = std::ptr::with_exposed_provenance::<libc::flock>(argument);
    // SAFETY: it is the caller's own request, or one that differs only in not waiting.
    let lock = |command| unsafe { next(number, command, request) };
    loop {
        let ended = CLOSES_ENDED.load(SeqCst);
        let result = lock(command);
        // SAFETY: the request has succeeded, so it can be read.
        if result != 0 || CLOSES_BEGUN.load(SeqCst) == ended || unsafe { request.read_unaligned() }.l_type != READ {
            return result;
        }
        // SAFETY: the caller has it open, as it has just been locked.
        let Ok(file) = Identity::of(unsafe { BorrowedFd::borrow_raw(number) }) else { return result };
        if PROCESS.load(Relaxed) != std::process::id() {
            return result;
        }
        let result = between_closes(file, || lock(libc::F_SETLK));
        // If it fails, the lock was lost and another process has the file now.
        if result == 0 || command == libc::F_SETLK {
            return result;
        }
    }
}

fn between_closes(file: Identity, lock: impl FnOnce() -> c_int) -> c_int {
    let users = users_of(file);
    with_all_blocked(|| {
        users.fetch_add(LOCKER, SeqCst);
        while !users.load(SeqCst).is_multiple_of(LOCKER) {
            // Unlike the C library's, this is no cancellation point and leaves `errno` alone.
            let _ = nanosleep(&PAUSE);
        }
        let result = lock();
        users.fetch_sub(LOCKER, SeqCst);
        result
    })
}
