//! Errors that say what they are about.

use std::panic::Location;

use crate::{Error, Result};

pub(crate) fn invalid<T>(message: &str) -> Result<T> {
    Err(Error::Invalid(message.into()))
}

/// A tainted value does not know where it came from, so this names the line of the host's that checked it.
#[cold]
#[track_caller]
pub(crate) fn refused<T>(message: &str) -> Result<T> {
    invalid(&format!("{}: {message}", Location::caller()))
}

/// For `map_err`: names the function and parameter, or the field. A domain's own fault stays as it is.
#[doc(hidden)]
pub fn about(name: &'static str) -> impl Fn(Error) -> Error {
    move |error| match error {
        _ if name.is_empty() => error,
        Error::Invalid(reason) => Error::Invalid(format!("{name}: {reason}")),
        Error::BadRange { address, length, wanted, .. } => Error::BadRange { address, length, wanted, about: name },
        _ => error,
    }
}
