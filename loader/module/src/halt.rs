//! Why a call ends early, and why a system call fails.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rustix::io::Errno;

use crate::error::{Error, HostError};
use crate::fault::Cause;

/// A reason to end the calls in progress.
pub enum Halt {
    Fault(Cause),
    Host(HostError),
    /// It ends only one of a domain's threads.
    ThreadExit,
    Panic(Box<dyn Any + Send>),
}

impl From<Cause> for Halt {
    fn from(cause: Cause) -> Self {
        Self::Fault(cause)
    }
}

/// What unwinds a lender that cannot have its instance back.
pub struct StillBorrowed;

pub fn overtaken() -> Error {
    let message =
        "another coroutine's call of the domain got in this one's way; give each coroutine a domain of its own";
    Error::invalid(message)
}

/// Gives an error in place of a [`StillBorrowed`].
pub fn catch_still_borrowed<T>(body: impl FnOnce() -> T) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(body))
        .map_err(|payload| if payload.is::<StillBorrowed>() { overtaken() } else { resume_unwind(payload) })
}

pub enum Failure {
    /// With the reason, if the refusal is the arbiter's and not the kernel's.
    Errno(Errno, Option<&'static str>),
    Halt(Halt),
}

pub type Outcome<T = u64> = Result<T, Failure>;

pub fn refusal(errno: Errno, reason: &'static str) -> Failure {
    Failure::Errno(errno, Some(reason))
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno, None)
    }
}

impl From<Halt> for Failure {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        refusal(Errno::FAULT, "an argument is not in the domain's memory")
    }
}

pub fn negated(errno: Errno) -> u64 {
    -i64::from(errno.raw_os_error()) as u64
}

pub fn returned(outcome: Outcome) -> Result<u64, Halt> {
    match outcome {
        Ok(result) => Ok(result),
        Err(Failure::Errno(errno, _)) => Ok(negated(errno)),
        Err(Failure::Halt(halt)) => Err(halt),
    }
}
