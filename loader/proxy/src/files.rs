//! Paths, descriptors and streams that the program passes, and its standard output and error.
//!
//! - A *descriptor* is duplicated, and given to the domain as a file.
//! - A *path* is opened by the proxy if the library opens just that string, for no more than the description allows.
//! - A *stream* is a `FILE *`. The library gets an unbuffered one of its own, on a descriptor that does not exist. What it
//!   reads and writes there goes through the program's `FILE`, so the two can take turns as they did.

#![expect(non_upper_case_globals, reason = "the system calls have their names from libc")]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::*;
use sfi_loader::sync::{Mutex, cancellation, locked};
use sfi_loader::{Config, Crossing, Entries, Error, Guest, Syscall, Trace, Wrapper};
use sfi_marshal::SharedContext;
use sfi_marshal::description::{Access, FileBy, Grant};

use crate::settings::Settings;
use crate::{program, report};

/// Far above any descriptor that a domain can have.
const FIRST_STREAM: u64 = 1 << 30;
/// The library decides how much it asks for, so a transfer goes in pieces.
const LARGEST_PIECE: usize = 1 << 20;

thread_local! {
    /// The function that this thread is running in a domain, the address of that call's context, and its number.
    pub static RUNNING: Cell<(&'static str, usize, u64)> = const { Cell::new(("", 0, 0)) };
}

unsafe extern "C" {
    static stdout: *mut FILE;
    static stderr: *mut FILE;
}

#[derive(Clone)]
enum What {
    Path(CString),
    /// The program's own, if it is to be closed at the end.
    Descriptor(Option<c_int>),
    Stream {
        theirs: u64,
        ours: u64,
    },
}

#[derive(Clone)]
struct Granted {
    number: u64,
    what: What,
    /// `O_RDONLY`, or the most that the library may ask of `open`.
    flags: c_int,
    context: SharedContext,
    /// The program's word, which a slot holds until something replaces it.
    original: u64,
    /// The number of the call that it came with.
    call: u64,
    rule: Arc<Grant>,
    /// How many files the domain has been given for it.
    given: usize,
    /// For a stream: what the library may push back.
    last_byte: u8,
}

#[derive(Default)]
pub struct Files {
    granted: Mutex<Vec<Granted>>,
    numbers: AtomicU64,
    /// Whether the library's side of a stream may have a byte pushed back, or be at an end.
    is_unsettled: AtomicBool,
}

pub fn identity(context: &SharedContext) -> usize {
    Arc::as_ptr(context).addr()
}

fn name(number: u64, index: usize) -> String {
    format!("/sfi-proxy/{number}.{index}")
}

fn flags_of(access: Access, words: &[u64]) -> c_int {
    let anew = O_CREAT | O_TRUNC;
    let of_mode = |mode: &CStr| {
        let has = |letter| mode.to_bytes().contains(&letter);
        let (access, rest) = if has(b'w') { (O_WRONLY, anew) } else { (O_WRONLY, O_CREAT | O_APPEND) };
        let (access, rest) = if has(b'w') || has(b'a') { (access, rest) } else { (O_RDONLY, 0) };
        rest | if has(b'+') { O_RDWR } else { access } | if has(b'x') { O_EXCL } else { 0 }
    };
    match access {
        Access::Read => O_RDONLY,
        Access::Write => O_WRONLY | anew,
        Access::ReadWrite => O_RDWR | anew,
        Access::Mode(word) => {
            words.get(word).filter(|&&it| it != 0).map_or(O_RDONLY, |&it| program::with_string(it, of_mode))
        }
    }
}

fn allows(granted: c_int, access: c_int) -> bool {
    granted & O_ACCMODE == O_RDWR || granted & O_ACCMODE == access
}

fn negative_errno() -> u64 {
    -i64::from(program::errno().max(1)) as u64
}

fn file(address: u64) -> *mut FILE {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// It is flushed at once, as the library's own `fflush` cannot be seen, and a failure must reach the library.
fn write_to(stream: *mut FILE, guest: &Guest, [_, address, size, ..]: [u64; 6], is_flushed: bool) -> u64 {
    let Ok(bytes) = guest.memory().read_vec(address, (size as usize).min(LARGEST_PIECE)) else { return -EFAULT as u64 };
    // SAFETY: the stream is one that the program has open, and the bytes are ours.
    let has_failed = unsafe {
        fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream) < bytes.len() || is_flushed && fflush(stream) != 0
    };
    if has_failed { negative_errno() } else { bytes.len() as u64 }
}

impl Files {
    /// Gives its number, and the word for the library.
    pub fn grant(
        &self,
        callee: &mut Guest,
        rule: &Grant,
        (original, words): (u64, &[u64]),
        (context, call): (&SharedContext, u64),
    ) -> Result<(u64, u64), Error> {
        let (number, flags) = (self.numbers.fetch_add(1, Relaxed) % FIRST_STREAM, flags_of(rule.access, words));
        let (what, word, given) = match rule.by {
            FileBy::Path => (What::Path(program::with_string(original, CStr::to_owned)), 0, 0),
            // SAFETY: the engine passes no negative one, and duplicating one that is not open only fails.
            FileBy::Descriptor => match unsafe { BorrowedFd::borrow_raw(original as c_int) }.try_clone_to_owned() {
                Ok(copy) => {
                    let theirs = callee.add_file(name(number, 0), copy)?;
                    (What::Descriptor(rule.is_closed.then_some(original as c_int)), theirs.into(), 1)
                }
                // The library is to find that out for itself, as it would have.
                Err(error) if error.raw_os_error() == Some(EBADF) => (What::Descriptor(None), FIRST_STREAM - 1, 0),
                Err(source) => return Err(Error::System { action: "duplicate a descriptor", source }),
            },
            FileBy::Stream => {
                let theirs =
                    callee.call(callee.module().function("sfi_proxy_open_stream")?, [FIRST_STREAM + number])?;
                let theirs = Some(theirs)
                    .filter(|&it| it != 0)
                    .ok_or_else(|| Error::invalid("the library has no room for a stream"))?;
                (What::Stream { theirs, ours: original }, theirs, 0)
            }
        };
        let mut granted = locked(&self.granted);
        granted.push(Granted {
            number,
            what,
            flags,
            context: context.clone(),
            original,
            call,
            rule: Arc::new(rule.clone()),
            given,
            last_byte: 0,
        });
        Ok((number, word))
    }

    pub fn revoke(&self, callee: Option<&mut Guest>, number: u64, is_given_up: bool) -> Result<(), Error> {
        let Some(granted) = locked(&self.granted).extract_if(.., |it| it.number == number).next() else {
            return Ok(());
        };
        if let (What::Descriptor(Some(descriptor)), true) = (&granted.what, is_given_up) {
            let _cancellation = cancellation::postpone();
            // SAFETY: the program has handed it to the library, which would have closed it by now.
            drop(unsafe { OwnedFd::from_raw_fd(*descriptor) });
        }
        let Some(callee) = callee else { return Ok(()) };
        (0..granted.given).for_each(|index| _ = callee.remove_file(name(number, index)));
        match granted.what {
            What::Stream { theirs, .. } => {
                callee.call(callee.module().function("sfi_proxy_close_stream")?, [theirs]).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Before the program can use its streams again.
    #[inline]
    pub fn settle(&self, callee: &mut Guest) -> Result<(), Error> {
        if !self.is_unsettled.load(Relaxed) {
            return Ok(());
        }
        let all = self.usable(|it| matches!(it.what, What::Stream { .. }));
        self.is_unsettled.store(false, Relaxed);
        all.iter().try_for_each(|granted| match granted.what {
            What::Stream { theirs, .. } => {
                callee.call(callee.module().function("sfi_proxy_settle")?, [theirs]).map(drop)
            }
            _ => Ok(()),
        })
    }

    /// Those that the running call may use. At any other time the program may have closed one.
    fn usable(&self, is_wanted: impl Fn(&Granted) -> bool) -> Vec<Granted> {
        let (function, context, call) = RUNNING.get();
        let is_current = |it: &Granted| it.rule.slot.is_none_or(|slot| it.context.slot(slot) == it.original);
        // A call that was left by `longjmp`, or that is on another thread, still has its grants.
        let may_use = |it: &Granted| {
            (it.rule.is_kept || it.call == call)
                && it.rule.used_by.as_ref().is_none_or(|users| users.contains(function))
        };
        locked(&self.granted)
            .iter()
            .filter(|it| identity(&it.context) == context && is_wanted(it) && may_use(it) && is_current(it))
            .cloned()
            .collect()
    }

    fn change(&self, number: u64, change: impl FnOnce(&mut Granted)) {
        locked(&self.granted).iter_mut().find(|it| it.number == number).map(change);
    }

    fn serve_stream(&self, guest: &mut Guest, Syscall { number: call, arguments }: Syscall) -> u64 {
        let [descriptor, first, second, ..] = arguments;
        let number = u64::from(descriptor as u32) - FIRST_STREAM;
        let found = self.usable(|it| it.number == number).pop();
        let (ours, last_byte, flags) = match (call as c_long, found) {
            (SYS_fcntl, _) if first as c_int == F_GETFL => return O_RDWR as u64,
            (SYS_close, _) => return 0,
            (_, Some(Granted { what: What::Stream { ours, .. }, last_byte, flags, .. })) => {
                (file(ours), last_byte, flags)
            }
            _ => return -EBADF as u64,
        };
        match call as c_long {
            SYS_read if allows(flags, O_RDONLY) => {
                let mut bytes = vec![0; (second as usize).min(LARGEST_PIECE)];
                // SAFETY: the program has the stream open during this function, and the bytes are ours.
                let (count, has_failed) =
                    unsafe { (fread(bytes.as_mut_ptr().cast(), 1, bytes.len(), ours), ferror(ours) != 0) };
                if count <= 1 {
                    self.is_unsettled.store(true, Relaxed);
                    self.change(number, |it| it.last_byte = bytes.first().copied().unwrap_or(0));
                }
                match guest.memory_mut().write(first, &bytes[..count]) {
                    Ok(()) if count == 0 && has_failed => negative_errno(),
                    Ok(()) => count as u64,
                    Err(_) => -EFAULT as u64,
                }
            }
            SYS_write if allows(flags, O_WRONLY) => {
                let outcome = write_to(ours, guest, arguments, true);
                self.is_unsettled.fetch_or((outcome as i64) < 0, Relaxed);
                outcome
            }
            // This is how the library's side gives back the byte of an `ungetc`, which must work on a pipe too.
            SYS_lseek if (first as i64, second as c_int) == (-1, SEEK_CUR) && allows(flags, O_RDONLY) => {
                // SAFETY: the program has the stream open during this function.
                unsafe { (ungetc(last_byte.into(), ours), ftello(ours).max(0) as u64).1 }
            }
            // SAFETY: the program has the stream open during this function.
            SYS_lseek => {
                match unsafe { if fseeko(ours, first as i64, second as c_int) == 0 { ftello(ours) } else { -1 } } {
                    -1 => negative_errno(),
                    position => position as u64,
                }
            }
            _ => -EBADF as u64,
        }
    }

    /// None if the path has not been granted.
    fn serve_path(&self, guest: &mut Guest, Syscall { number: call, arguments }: Syscall) -> Option<u64> {
        let is_relative = matches!(call as c_long, SYS_openat | SYS_newfstatat);
        let [path, first, second, ..] = arguments[usize::from(is_relative)..] else { return None };
        let path = guest.memory().read_string(path, PATH_MAX as usize).ok()?;
        let granted = self.usable(|it| matches!(&it.what, What::Path(own) if *own == path)).pop();
        let granted = granted.filter(|_| !is_relative || arguments[0] as c_int == AT_FDCWD)?;
        Some(match call as c_long {
            SYS_open | SYS_openat => self.open(guest, &granted, &path, first as c_int, second as mode_t),
            // SAFETY: the path is a string.
            SYS_access => {
                if unsafe { access(path.as_ptr(), first as c_int) } == 0 {
                    0
                } else {
                    negative_errno()
                }
            }
            _ => {
                let mut status = [0u64; size_of::<stat>() / 8];
                // SAFETY: the path is a string, and `status` is as large and as aligned as a `stat`.
                if unsafe { stat(path.as_ptr(), status.as_mut_ptr().cast()) } != 0 {
                    return Some(negative_errno());
                }
                let bytes = status.map(u64::to_le_bytes);
                guest.memory_mut().write(first, bytes.as_flattened()).map_or(-EFAULT as u64, |()| 0)
            }
        })
    }

    fn open(&self, guest: &mut Guest, granted: &Granted, path: &CStr, asked: c_int, mode: mode_t) -> u64 {
        const MOST_OPENS: usize = 16;
        let is_too_much = asked & (O_CREAT | O_TRUNC) & !granted.flags != 0;
        if !allows(granted.flags, asked & O_ACCMODE) || is_too_much || granted.given == MOST_OPENS {
            return -EACCES as u64;
        }
        let known = O_ACCMODE | O_CREAT | O_TRUNC | O_EXCL | O_APPEND | O_NONBLOCK | O_NOFOLLOW | O_SYNC;
        let flags = asked & known | granted.flags & (O_APPEND | O_EXCL) | O_CLOEXEC | O_NOCTTY;
        // SAFETY: the path is a string.
        let descriptor = unsafe { open(path.as_ptr(), flags, mode & 0o666) };
        if descriptor < 0 {
            return negative_errno();
        }
        self.change(granted.number, |it| it.given += 1);
        // SAFETY: it has just been opened.
        let given = guest.add_file(name(granted.number, granted.given), unsafe { OwnedFd::from_raw_fd(descriptor) });
        given.map_or_else(|error| -if let Error::Invalid(_) = error { EISDIR } else { EMFILE } as u64, u64::from)
    }

    fn serve(&self, settings: &Settings, crossing: &mut Crossing) -> Option<u64> {
        let syscall = crossing.syscall()?;
        let (call, descriptor) = (syscall.number as c_long, syscall.arguments[0] as c_int);
        let _cancellation = cancellation::postpone();
        match call {
            // SAFETY: the C library sets these before any of the program runs.
            SYS_write if descriptor == STDERR_FILENO => {
                Some(write_to(unsafe { stderr }, crossing.guest(), syscall.arguments, false))
            }
            SYS_write if descriptor == STDOUT_FILENO && settings.has_stdout => {
                // SAFETY: the C library sets these before any of the program runs.
                Some(write_to(unsafe { stdout }, crossing.guest(), syscall.arguments, false))
            }
            SYS_open | SYS_openat | SYS_stat | SYS_newfstatat | SYS_access => {
                self.serve_path(crossing.guest(), syscall)
            }
            _ if descriptor >= FIRST_STREAM as c_int => Some(self.serve_stream(crossing.guest(), syscall)),
            _ => None,
        }
    }

    /// Has a domain's system calls come here first.
    pub fn attach(
        self: &Arc<Self>,
        settings: &'static Settings,
        has_reported: &'static AtomicBool,
        config: &mut Config,
    ) {
        let files = self.clone();
        let wrapper = Wrapper::new(move |crossing| {
            if let Some(answer) = files.serve(settings, crossing) {
                crossing.answer(answer);
                return Ok(());
            }
            crossing.proceed()?;
            // A library may do without a file and say nothing, so that its answers differ.
            if let Some(trace) = crossing.trace().filter(is_worth_saying)
                && !has_reported.swap(true, Relaxed)
            {
                report::say(format_args!(
                    "{}: the library was refused {trace}; later refusals are not shown",
                    settings.name
                ));
            }
            Ok(())
        });
        let for_files = [SYS_read, SYS_lseek, SYS_close, SYS_fcntl, SYS_stat, SYS_newfstatat, SYS_access];
        for call in
            [SYS_write, SYS_open, SYS_openat].into_iter().chain(for_files.into_iter().filter(|_| settings.takes_files))
        {
            config.wrap(Entries::Syscall(call as u64), wrapper.clone());
        }
    }
}

/// The C library looks in `/proc` and `/sys` only to tune itself.
fn is_worth_saying(Trace { syscall, reason, memory, .. }: &Trace) -> bool {
    let is_tuning = |path| memory.read(path).is_ok_and(|start: [u8; 5]| [b"/proc", b"/sys/"].contains(&&start));
    reason.is_some()
        && match syscall.number as c_long {
            SYS_open => !is_tuning(syscall.arguments[0]),
            SYS_openat => !is_tuning(syscall.arguments[1]),
            number => number == SYS_write,
        }
}
