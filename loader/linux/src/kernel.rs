//! The system calls that the arbiter makes on the domain's buffers, or that may block.
//!
//! All go through one instruction, at which a wake signal turns a restart into `EINTR`.

use std::ffi::{CStr, c_long};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use sfi_core::host::checkpoint::checkpoint;
use sfi_core::host::masks::with_blocked;
use sfi_core::instance::with_running_task;
use sfi_memory::{Buffer, Futex, Memory};
use sfi_module::Error;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::descriptor::Descriptor;
use sfi_os::signals::mask::{self, bit};

pub const STAT_SIZE: usize = size_of::<libc::stat>();
pub const EVENT_SIZE: usize = size_of::<libc::epoll_event>();
pub const FLOCK_SIZE: usize = size_of::<libc::flock>();

/// A descriptor to make a system call on. The host's code may run while a call waits, so a kept one is checked at each try.
#[derive(Clone, Copy)]
pub enum Fd<'a> {
    Kept(&'a Descriptor),
    /// A standard stream, or what was opened for this very call.
    Plain(BorrowedFd<'a>),
    TakenBack,
}

impl<'a> Fd<'a> {
    pub fn get(self) -> Outcome<BorrowedFd<'a>> {
        match self {
            Self::Kept(file) => file.get().map_err(|errno| refusal(errno, "the host has closed the descriptor")),
            Self::Plain(file) => Ok(file),
            Self::TakenBack => Err(refusal(Errno::BADF, "the host has taken the file back")),
        }
    }
}

impl<'a> From<&'a OwnedFd> for Fd<'a> {
    fn from(file: &'a OwnedFd) -> Self {
        Self::Plain(file.as_fd())
    }
}

/// Repeats the call after a signal, unless the domain has to stop.
///
/// # Safety
///
/// Each pointer among the arguments must be good for what the call does with it.
unsafe fn syscall<const N: usize>(number: c_long, arguments: impl FnMut() -> Outcome<[u64; N]>) -> Outcome {
    // SAFETY: the caller vouches for the pointers among the arguments.
    unsafe { blocking(number, arguments, || false) }
}

/// Like [`syscall`], but it gives `EINTR` rather than wait while the domain's thread has a signal to handle.
///
/// # Safety
///
/// As for that.
unsafe fn blocking<const N: usize>(
    number: c_long,
    mut arguments: impl FnMut() -> Outcome<[u64; N]>,
    would_wait: impl Fn() -> bool,
) -> Outcome {
    loop {
        let arguments = arguments()?;
        let [a, b, c, d, e, f] = std::array::from_fn(|index| *arguments.get(index).unwrap_or(&0));
        if with_running_task(|task| task.due() != 0 && would_wait()) == Some(true) {
            return Err(Errno::INTR.into());
        }
        // SAFETY: the caller vouches for the pointers among the arguments.
        match unsafe { sfi_os::syscall::interruptible(a, b, c, d, e, f, number) } {
            result if result == i64::from(-libc::EINTR) => checkpoint()?,
            result @ -4095..0 => return Err(Errno::from_raw_os_error(-result as i32).into()),
            result => return Ok(result as u64),
        }
    }
}

fn raw(file: Fd) -> Outcome {
    Ok(file.get()?.as_raw_fd() as u64)
}

fn source<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).expose_provenance() as u64
}

fn target<T: ?Sized>(value: &mut T) -> u64 {
    ptr::from_mut(value).expose_provenance() as u64
}

/// One of the host's standard streams, which stay open for the life of a process.
pub(crate) fn stream(number: usize) -> Fd<'static> {
    assert!(number < 3);
    // SAFETY: the standard library makes the same assumption.
    Fd::Plain(unsafe { BorrowedFd::borrow_raw(number as i32) })
}

pub(crate) fn is_any_stream_closed() -> bool {
    let mut streams = [0, 1, 2].map(|fd| libc::pollfd { fd, events: 0, revents: 0 });
    // SAFETY: it updates three entries.
    let has_failed = unsafe { libc::poll(streams.as_mut_ptr(), 3, 0) } < 0;
    has_failed || streams.iter().any(|stream| stream.revents & libc::POLLNVAL != 0)
}

fn buffers<'a>(memory: &'a Memory, spans: &[(u64, u64)], writable: bool) -> Outcome<Vec<Buffer<'a>>> {
    // Each may wait for a change of the mappings.
    let buffer = |&(address, length)| Ok(checkpoint().map(|()| memory.buffer(address, length, writable))??);
    spans.iter().map(buffer).collect()
}

pub(crate) fn is_ready(file: Fd, events: i16) -> bool {
    let Ok(file) = file.get() else { return true };
    let mut entry = libc::pollfd { fd: file.as_raw_fd(), events, revents: 0 };
    // SAFETY: it updates one entry.
    unsafe { libc::poll(&mut entry, 1, 0) != 0 }
}

/// Keeps a socket's own limit on a wait, which Linux would start afresh each time that a wake signal breaks the call.
struct SocketLimit<'a> {
    file: Fd<'a>,
    events: i16,
    first_try: Option<Instant>,
}

impl<'a> SocketLimit<'a> {
    /// `events` is `POLLIN` or `POLLOUT`.
    fn new(file: Fd<'a>, events: i16) -> Self {
        Self { file, events, first_try: None }
    }

    /// Before any try but the first, waits for no longer than is left.
    fn before_try(&mut self) -> Outcome<()> {
        let Some(first_try) = self.first_try else {
            self.first_try = Some(Instant::now());
            return Ok(());
        };
        let option = if self.events == libc::POLLIN { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO };
        let (file, mut limit) = (self.file.get()?.as_raw_fd(), [0u64; 2]);
        let mut size = size_of_val(&limit) as libc::socklen_t;
        // SAFETY: it writes `size`, and at most that many bytes of `limit`. For what is no socket it writes neither.
        unsafe { libc::getsockopt(file, libc::SOL_SOCKET, option, limit.as_mut_ptr().cast(), &mut size) };
        let limit = Duration::from_secs(limit[0]).saturating_add(Duration::from_micros(limit[1]));
        if limit.is_zero() || fcntl_getfl(self.file.get()?)?.contains(OFlags::NONBLOCK) {
            return Ok(());
        }
        let events = poll(&[(Some(self.file), self.events)], Some(limit.saturating_sub(first_try.elapsed())))?;
        if events == [0] { Err(Errno::AGAIN.into()) } else { Ok(()) }
    }
}

/// `spans` are addresses and lengths in the domain. With no `offset`, it reads at the file's own.
pub(crate) fn read(file: Fd, memory: &mut Memory, spans: &[(u64, u64)], offset: Option<u64>) -> Outcome {
    let buffers = buffers(memory, spans, true)?;
    let number = if offset.is_some() { libc::SYS_preadv } else { libc::SYS_readv };
    let mut limit = SocketLimit::new(file, libc::POLLIN);
    let arguments = || {
        limit.before_try()?;
        Ok([raw(file)?, source(&buffers[..]), buffers.len() as u64, offset.unwrap_or(0)])
    };
    // SAFETY: each buffer is the domain's, and `memory` stays borrowed.
    unsafe { blocking(number, arguments, || !is_ready(file, libc::POLLIN)) }
}

/// No signal of the host's concerns the domain, so one that cuts the write short does not end it.
pub(crate) fn write(file: Fd, memory: &Memory, spans: &[(u64, u64)], offset: Option<u64>) -> Outcome {
    let mut rest = buffers(memory, spans, false)?;
    let (mut done, total) = (0, spans.iter().map(|span| span.1).sum());
    let number = if offset.is_some() { libc::SYS_pwritev } else { libc::SYS_writev };
    without_signals(total, move || {
        let mut limit = SocketLimit::new(file, libc::POLLOUT);
        loop {
            let arguments = || {
                limit.before_try()?;
                Ok([raw(file)?, source(&rest[..]), rest.len() as u64, offset.unwrap_or(0).saturating_add(done)])
            };
            // SAFETY: each buffer is the domain's.
            let count = match unsafe { blocking(number, arguments, || !is_ready(file, libc::POLLOUT)) } {
                Err(Failure::Errno(..)) if done != 0 => 0,
                outcome => outcome?,
            };
            done += count;
            if count == 0 || done == total {
                return Ok(done);
            }
            rest.iter_mut().fold(count, |count, buffer| buffer.advance(count));
            checkpoint()?;
        }
    })
}

/// `deadline` says whether it is on the real-time clock.
pub(crate) fn await_wake(futex: &Futex, expected: u32, deadline: Option<(Duration, bool)>, bits: u32) -> Outcome {
    let clock = if deadline.is_some_and(|(_, is_real)| is_real) { libc::FUTEX_CLOCK_REALTIME } else { 0 };
    let operation = (libc::FUTEX_WAIT_BITSET | libc::FUTEX_PRIVATE_FLAG | clock) as u64;
    let end = deadline.map(|(end, _)| timespec(end));
    let arguments =
        || Ok([futex.address(), operation, expected.into(), end.as_ref().map_or(0, source), 0, bits.into()]);
    // SAFETY: it reads the domain's word and one `timespec`.
    unsafe { blocking(libc::SYS_futex, arguments, || true) }
}

/// The futex operations that do not wait, with their three numbers.
pub(crate) fn wake(command: i32, first: &Futex, [a, b, c]: [u64; 3], second: Option<&Futex>) -> Outcome {
    use libc::{FUTEX_CMP_REQUEUE, FUTEX_REQUEUE, FUTEX_WAKE, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP};
    assert!([FUTEX_WAKE, FUTEX_WAKE_BITSET, FUTEX_REQUEUE, FUTEX_CMP_REQUEUE, FUTEX_WAKE_OP].contains(&command));
    let operation = (command | libc::FUTEX_PRIVATE_FLAG) as u64;
    // SAFETY: for these commands the only pointers are the two words, which are the domain's.
    unsafe { syscall(libc::SYS_futex, || Ok([first.address(), operation, a, b, second.map_or(0, Futex::address), c])) }
}

fn timespec(time: Duration) -> [u64; 2] {
    [time.as_secs().min(i64::MAX as u64), time.subsec_nanos().into()]
}

pub(crate) fn truncate(file: Fd, length: u64) -> Outcome {
    // SAFETY: there is no pointer.
    without_signals(0, || unsafe { syscall(libc::SYS_ftruncate, || Ok([raw(file)?, length])) })
}

/// It goes a part at a time, as the kernel may finish each before it heeds a time limit.
pub(crate) fn allocate(file: Fd, bytes: Range<u64>) -> Outcome {
    const PART: u64 = 16 << 20;
    for start in bytes.clone().step_by(PART as usize) {
        let arguments = || Ok([raw(file)?, 0, start, PART.min(bytes.end - start)]);
        // SAFETY: there is no pointer.
        without_signals(0, || unsafe { syscall(libc::SYS_fallocate, arguments) })?;
        checkpoint()?;
    }
    Ok(0)
}

/// A seccomp filter may refuse the call that [`without_signals`] needs, where no error could be reported.
pub(crate) fn check_writes_are_safe() -> Result<(), Error> {
    mask::check_waiting().map_err(Error::system("keep a domain's SIGPIPE from the host, with rt_sigtimedwait"))
}

/// A write to a closed pipe, or past the limit on file size, sends a signal that would kill the
/// host. It comes only with a result other than `success`.
fn without_signals(success: u64, body: impl FnOnce() -> Outcome) -> Outcome {
    const DEADLY: u64 = bit(libc::SIGPIPE) | bit(libc::SIGXFSZ);
    with_blocked(DEADLY, || {
        let outcome = body();
        if outcome.as_ref().ok() != Some(&success) {
            // SAFETY: it reads a mask, and a time of zero.
            unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &DEADLY, 0usize, &[0u64; 2], 8usize) };
        }
        outcome
    })
}

/// It fails with `ELOOP` rather than follow a symbolic link. `resolve` adds to the restrictions.
pub(crate) fn open_beneath(directory: Fd, path: &CStr, flags: i32, mode: u32, resolve: u64) -> Outcome<OwnedFd> {
    let resolve = resolve | libc::RESOLVE_BENEATH | libc::RESOLVE_NO_SYMLINKS;
    let how = [(flags | libc::O_CLOEXEC) as u64, mode.into(), resolve];
    let arguments = || Ok([raw(directory)?, source(path), source(&how), size_of_val(&how) as u64]);
    // SAFETY: it reads `path` and `how`, and the new descriptor is ours.
    Ok(unsafe { OwnedFd::from_raw_fd(syscall(libc::SYS_openat2, arguments)? as i32) })
}

/// For one name with no slash in it. It does not follow a symbolic link.
pub(crate) fn open_entry(directory: Fd, name: &CStr, flags: i32, mode: u32) -> Outcome<OwnedFd> {
    let flags = (flags | libc::O_NOFOLLOW | libc::O_CLOEXEC) as u64;
    let arguments = || Ok([raw(directory)?, source(name), flags, mode.into()]);
    // SAFETY: it reads `name`, and the new descriptor is ours.
    Ok(unsafe { OwnedFd::from_raw_fd(syscall(libc::SYS_openat, arguments)? as i32) })
}

pub(crate) fn stat(file: Fd) -> Outcome<[u8; STAT_SIZE]> {
    let mut stat = [0; STAT_SIZE];
    // SAFETY: it writes one `struct stat`.
    unsafe { syscall(libc::SYS_fstat, || Ok([raw(file)?, target(&mut stat)])) }?;
    Ok(stat)
}

pub(crate) fn statfs(file: Fd) -> Outcome<FileSystem> {
    let mut words = [0; _];
    // SAFETY: it writes one `struct statfs`.
    unsafe { syscall(libc::SYS_fstatfs, || Ok([raw(file)?, target(&mut words)])) }?;
    Ok(FileSystem(words))
}

/// A `struct statfs`.
pub(crate) struct FileSystem(pub [u64; size_of::<libc::statfs>() / 8]);

impl FileSystem {
    pub fn read_only(mut self) -> Self {
        const FLAGS: usize = 10;
        self.0[FLAGS] |= libc::ST_RDONLY;
        self
    }

    /// With zeros for the counts of blocks and files, and for the identifier.
    pub fn without_usage(mut self) -> Self {
        const USAGE: Range<usize> = 2..8;
        self.0[USAGE].fill(0);
        self
    }
}

pub(crate) fn access(file: Fd, mode: u64) -> Outcome {
    let flags = (libc::AT_EMPTY_PATH | libc::AT_EACCESS) as u64;
    // SAFETY: it reads the empty path.
    unsafe { syscall(libc::SYS_faccessat2, || Ok([raw(file)?, source(c""), mode, flags])) }
}

pub(crate) fn set_times(file: Fd, times: Option<&[u64; 4]>) -> Outcome {
    let (times, flags) = (times.map_or(0, source), libc::AT_EMPTY_PATH as u64);
    // SAFETY: it reads the empty path and two `timespec`s.
    unsafe { syscall(libc::SYS_utimensat, || Ok([raw(file)?, source(c""), times, flags])) }
}

pub(crate) fn read_directory(file: Fd, buffer: &Buffer) -> Outcome {
    let (start, length) = (buffer.address(), buffer.length());
    // SAFETY: it writes at most `length` bytes.
    unsafe { syscall(libc::SYS_getdents64, || Ok([raw(file)?, start, length])) }
}

pub(crate) fn seek(file: Fd, offset: u64, whence: u64) -> Outcome {
    // SAFETY: there is no pointer.
    unsafe { syscall(libc::SYS_lseek, || Ok([raw(file)?, offset, whence])) }
}

pub(crate) fn flock(file: Fd, operation: u64) -> Outcome {
    let may_wait = operation as i32 & libc::LOCK_NB == 0;
    // SAFETY: there is no pointer.
    let got_without_waiting =
        || raw(file).is_ok_and(|file| unsafe { libc::flock(file as i32, operation as i32 | libc::LOCK_NB) } == 0);
    // SAFETY: there is no pointer.
    unsafe { blocking(libc::SYS_flock, || Ok([raw(file)?, operation]), || may_wait && !got_without_waiting()) }
}

/// Tests, takes or waits for a lock that belongs to the open file, and so not to the host.
pub(crate) fn lock(file: Fd, command: i32, lock: &mut [u8; FLOCK_SIZE]) -> Outcome {
    assert!((libc::F_OFD_GETLK..=libc::F_OFD_SETLKW).contains(&command));
    let lock = target(lock);
    // SAFETY: these commands read and write one `struct flock`.
    unsafe {
        let would_wait = || {
            command == libc::F_OFD_SETLKW
                && raw(file).is_ok_and(|file| libc::fcntl(file as i32, libc::F_OFD_SETLK, lock) != 0)
        };
        blocking(libc::SYS_fcntl, || Ok([raw(file)?, command as u64, lock]), would_wait)
    }
}

/// Gives the kind of lock that the kernel leaves in the request.
fn request_for_all_of(file: BorrowedFd, command: i32, kind: i32) -> Result<i32, Errno> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the commands that come here read or write one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::NOLCK)),
    }
}

/// Whether the file has any record lock but this open file's. Unlike `F_GETLK`, it sees those of the process.
pub(crate) fn is_locked(file: BorrowedFd) -> bool {
    request_for_all_of(file, libc::F_OFD_GETLK, libc::F_WRLCK).is_ok_and(|kind| kind != libc::F_UNLCK)
}

/// Takes a record lock for this open file, without waiting.
pub(crate) fn lock_all_of(file: BorrowedFd, kind: i32) -> Result<(), Errno> {
    request_for_all_of(file, libc::F_OFD_SETLK, kind).map(drop)
}

/// Releases this open file's record locks.
pub(crate) fn unlock(file: BorrowedFd) {
    let _ = lock_all_of(file, libc::F_UNLCK);
}

/// The answer to an `ioctl` that changes nothing, or none for any other.
pub(crate) fn query(file: Fd, request: u32) -> Option<Outcome<Vec<u8>>> {
    const TCGETS2: libc::Ioctl = 0x802c_542a;
    let size = match request.into() {
        libc::TCGETS => 36,
        TCGETS2 => 44,
        libc::TIOCGWINSZ => 8,
        libc::FIONREAD => 4,
        _ => return None,
    };
    let mut answer = [0u8; 64];
    // SAFETY: each of those writes `size` bytes.
    let outcome = unsafe { syscall(libc::SYS_ioctl, || Ok([raw(file)?, request.into(), target(&mut answer)])) };
    Some(outcome.map(|_| answer[..size].to_vec()))
}

/// Returns the events that came to each. With no files it is a sleep, and with no limit either it lasts until the domain is stopped.
pub(crate) fn poll(wanted: &[(Option<Fd>, i16)], limit: Option<Duration>) -> Outcome<Vec<i16>> {
    // The kernel counts this down, so a repeated call waits only for what is left.
    let mut left = limit.map(timespec);
    let (left, mut files) = (left.as_mut().map_or(0, target), Vec::new());
    let arguments = || {
        files.clear();
        for &(file, events) in wanted {
            let fd = file.map(raw).transpose()?.map_or(-1, |file| file as i32);
            files.push(libc::pollfd { fd, events, revents: 0 });
        }
        Ok([target(&mut files[..]), wanted.len() as u64, left])
    };
    // SAFETY: it updates that many entries and one `timespec`.
    unsafe { blocking(libc::SYS_ppoll, arguments, || limit != Some(Duration::ZERO)) }?;
    Ok(files.iter().map(|file| file.revents).collect())
}

pub(crate) fn new_epoll() -> Outcome<OwnedFd> {
    let arguments = || Ok([libc::EPOLL_CLOEXEC as u64]);
    // SAFETY: there is no pointer, and the new descriptor is ours.
    Ok(unsafe { OwnedFd::from_raw_fd(syscall(libc::SYS_epoll_create1, arguments)? as i32) })
}

pub(crate) fn control_epoll(epoll: Fd, operation: u64, file: Fd, event: &[u8; EVENT_SIZE]) -> Outcome {
    // SAFETY: it reads one `struct epoll_event`.
    unsafe { syscall(libc::SYS_epoll_ctl, || Ok([raw(epoll)?, operation, raw(file)?, source(event)])) }
}

/// Those that have come already.
pub(crate) fn take_events(epoll: Fd, most: usize) -> Outcome<Vec<[u8; EVENT_SIZE]>> {
    let mut events = vec![[0; EVENT_SIZE]; most];
    // SAFETY: it writes at most that many events.
    let count = unsafe { syscall(libc::SYS_epoll_wait, || Ok([raw(epoll)?, target(&mut events[..]), most as u64, 0])) };
    events.truncate(count? as usize);
    Ok(events)
}

/// Fills all of the buffer, whatever signals the host gets.
pub(crate) fn random(buffer: &Buffer) -> Outcome {
    let (mut done, start, length) = (0, buffer.address(), buffer.length());
    while done < length {
        checkpoint()?;
        // SAFETY: it writes at most that many bytes.
        done += unsafe { syscall(libc::SYS_getrandom, || Ok([start + done, length - done])) }?;
    }
    Ok(done)
}

/// A clock's time, or its resolution.
pub(crate) fn clock(id: u64, resolution: bool) -> Outcome<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let read = if resolution { libc::clock_getres } else { libc::clock_gettime };
    // Negative numbers name other processes' clocks, and open files.
    // SAFETY: it writes `time`.
    if (id as i32) < 0 || unsafe { read(id as i32, &mut time) } != 0 {
        return Err(Errno::INVAL.into());
    }
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
