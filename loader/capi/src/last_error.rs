//! Each thread's last error, and the ways to fail with one.

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::Arc;

use sfi_loader::Error;

use crate::arguments::Out;
use crate::error::{Failure, Fault, Outcome, sfi_error_fault, sfi_error_message};
use crate::status::Status;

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
