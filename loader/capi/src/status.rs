//! Errors as statuses, and each thread's last one.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use sfi_loader::{Error, FaultKind};

use crate::Out;
use crate::error::{Failure, Fault, Outcome, sfi_error_fault, sfi_error_message};

/// `sfi_status`. A host function may return any number, so this is no `enum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it returned status {0}")]
#[repr(transparent)]
pub struct Status(pub c_int);

impl Status {
    pub const OK: Self = Self(0);
    pub const HOST_ERROR: Self = Self(4);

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

thread_local! {
    static LAST: RefCell<Option<Arc<Failure>>> = const { RefCell::new(None) };
}

pub fn set_last(failure: Option<Arc<Failure>>) {
    // In a thread's last destructors, the status has to do.
    let _ = LAST.try_with(|slot| slot.replace(failure));
}

fn last() -> Option<Arc<Failure>> {
    LAST.try_with(|slot| slot.borrow().clone()).ok()?
}

#[cold]
#[inline(never)]
pub fn fail(error: Error) -> Status {
    let status = Status::of(&error);
    set_last(Some(Failure::new(status, error)));
    crate::unwinding::resume();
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
    sfi_error_message(last().as_ref())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_last_fault() -> *const Fault {
    sfi_error_fault(last().as_ref())
}

/// For the status that a function has just returned on this thread.
#[inline(always)]
pub fn outcome(status: Status) -> Outcome {
    if status == Status::OK { None } else { failure_behind(status) }
}

#[cold]
#[inline(never)]
fn failure_behind(status: Status) -> Outcome {
    // A status that the host made up has no failure of its own, and must not borrow an older one.
    let unexplained = || Failure::new(status, Error::Invalid(format!("the call failed with status {}", status.0)));
    Some(Box::new(last().filter(|failure| failure.status == status).unwrap_or_else(unexplained)))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_of(status: Status) -> Outcome {
    outcome(status)
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_error_raise(error: Outcome) -> Status {
    let Some(failure) = error else { return Status::OK };
    let status = failure.status;
    set_last(Some(*failure));
    status
}
