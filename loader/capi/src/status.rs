//! Errors as statuses, and each thread's last one as text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use sfi_loader::{Error, FaultKind};

use crate::Out;

/// `sfi_status`. A host function may return any number, so this is no `enum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it returned status {0}")]
#[repr(transparent)]
pub struct Status(c_int);

impl Status {
    pub const OK: Self = Self(0);

    fn of(error: &Error) -> Self {
        Self(match error.root() {
            Error::Fault(fault) => match fault.kind() {
                FaultKind::Timeout => 2,
                FaultKind::Cancelled => 3,
                _ => 1,
            },
            Error::Host(_) => 4,
            Error::NeedsReset => 5,
            Error::Busy => 6,
            Error::Rejected { .. } => 7,
            Error::NoSuchExport { .. } | Error::NoSuchImport { .. } | Error::MissingImport { .. } => 8,
            Error::BadRange { .. } => 9,
            Error::OutOfMemory(_) => 10,
            Error::TooDeep => 11,
            Error::File { .. } | Error::System { .. } => 12,
            Error::PoolFull(_) => 14,
            Error::TooManyThreads(_) => 15,
            _ => 13,
        })
    }
}

#[repr(C)]
pub struct Frame {
    address: u64,
    function: *const c_char,
    offset: u64,
    file: *const c_char,
    line: u64,
}

#[repr(C)]
pub struct Fault {
    kind: *const c_char,
    access: *const c_char,
    has_address: bool,
    address: u64,
    signal: c_int,
    exit_status: c_int,
    frames: *const Frame,
    frame_count: usize,
    report: *const c_char,
    domain: *const c_char,
}

/// Owns the strings that C has been shown.
#[derive(Default)]
struct Strings(Vec<CString>);

impl Strings {
    fn keep(&mut self, text: Option<impl Into<Vec<u8>>>) -> *const c_char {
        let Some(text) = text else { return ptr::null() };
        self.0.push(CString::new(text).unwrap_or_default());
        self.0[self.0.len() - 1].as_ptr()
    }
}

/// Text is made only when it is asked for, as a backtrace means reading the module's DWARF.
struct Last {
    error: Error,
    strings: Strings,
    message: Option<*const c_char>,
    frames: Vec<Frame>,
    fault: Option<Fault>,
}

thread_local! {
    static LAST: RefCell<Option<Last>> = const { RefCell::new(None) };
}

#[cold]
#[inline(never)]
pub fn fail(error: Error) -> Status {
    let status = Status::of(&error);
    let last = Last { error, strings: Strings::default(), message: None, frames: Vec::new(), fault: None };
    // In a thread's last destructors, the status has to do.
    let _ = LAST.try_with(|slot| slot.replace(Some(last)));
    status
}

#[inline(always)]
pub fn attempt(body: impl FnOnce() -> Result<(), Error>) -> Status {
    body().map_or_else(fail, |()| Status::OK)
}

#[inline(always)]
pub fn produce<T>(out: Out<T>, body: impl FnOnce() -> Result<T, Error>) -> Status {
    attempt(|| body().map(|value| _ = out.write(value)))
}

fn with_last<T>(body: impl FnOnce(&mut Last) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| body(last.borrow_mut().as_mut()?)).ok()?
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_status_name(status: Status) -> *const c_char {
    const NAMES: [&CStr; 16] = [
        c"SFI_OK",
        c"SFI_FAULT",
        c"SFI_TIMEOUT",
        c"SFI_CANCELLED",
        c"SFI_HOST_ERROR",
        c"SFI_NEEDS_RESET",
        c"SFI_BUSY",
        c"SFI_REJECTED",
        c"SFI_NOT_FOUND",
        c"SFI_BAD_RANGE",
        c"SFI_OUT_OF_MEMORY",
        c"SFI_TOO_DEEP",
        c"SFI_SYSTEM_ERROR",
        c"SFI_INVALID",
        c"SFI_POOL_FULL",
        c"SFI_TOO_MANY_THREADS",
    ];
    NAMES.get(status.0 as usize).unwrap_or(&c"an unknown status").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_last_error() -> *const c_char {
    let message =
        with_last(|last| Some(*last.message.get_or_insert_with(|| last.strings.keep(Some(last.error.to_string())))));
    message.unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_last_fault() -> *const Fault {
    let fault = with_last(|last| {
        let (fault, strings) = (last.error.fault()?, &mut last.strings);
        Some(ptr::from_ref(last.fault.get_or_insert_with(|| {
            last.frames.extend(fault.backtrace().iter().map(|frame| {
                let (function, offset) = frame.function.clone().unzip();
                let (file, line) = frame.source.clone().unzip();
                Frame {
                    address: frame.address,
                    function: strings.keep(function),
                    offset: offset.unwrap_or(0),
                    file: strings.keep(file),
                    line: line.unwrap_or(0),
                }
            }));
            Fault {
                kind: strings.keep(Some(fault.kind().name())),
                access: strings.keep(fault.access().map(|access| access.name())),
                has_address: fault.address().is_some(),
                address: fault.address().unwrap_or(0),
                signal: fault.signal().unwrap_or(0),
                exit_status: fault.exit_status().map_or(-1, c_int::from),
                frames: last.frames.as_ptr(),
                frame_count: last.frames.len(),
                report: strings.keep(Some(format!("{fault:#}"))),
                domain: strings.keep(Some(fault.domain())),
            }
        })))
    });
    fault.unwrap_or(ptr::null())
}
