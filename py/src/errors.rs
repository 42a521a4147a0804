//! The loader's errors as the exceptions of `sfi._errors`.

use pyo3::exceptions::{PyOSError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use sfi_loader::{Error, Fault, FaultKind};

use crate::gil;
use crate::kept::Raised;

#[cold]
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| exception(py, &error).unwrap_or_else(|failure| failure))
}

/// One of the class with this name.
#[cold]
pub fn new(class: &str, text: impl Into<String>) -> PyErr {
    let make =
        |py: Python| gil::call(&py.import("sfi._errors")?.getattr(class)?, (text.into(),)).map(PyErr::from_value);
    Python::attach(make).unwrap_or_else(|failure| failure)
}

#[cold]
pub fn stale() -> PyErr {
    new("BadRange", "this points into the domain as it was before a reset, or in a past lease")
}

/// Starts the message of an error about a value with what that value is for. Any other error stays as it is.
#[cold]
pub fn named(py: Python, label: &str, error: PyErr) -> PyErr {
    let is_about_a_value = error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyOverflowError>(py);
    if is_about_a_value && !error.value(py).to_string().starts_with(label) { prefixed(py, label, error) } else { error }
}

pub fn prefixed(py: Python, text: &str, error: PyErr) -> PyErr {
    let message = format!("{text}: {}", error.value(py));
    error.value(py).setattr("args", (message,)).err().unwrap_or(error)
}

fn exception(py: Python, error: &Error) -> PyResult<PyErr> {
    let name = match error.root() {
        Error::Host(cause) if let Some(raised) = cause.downcast_ref::<Raised>() => {
            return Ok(raised.to_error(py));
        }
        Error::File { path, source } if let Some(errno) = source.raw_os_error() => {
            let text = py.import("os")?.call_method1("strerror", (errno,))?.unbind();
            return Ok(PyOSError::new_err((errno, text, path.clone().into_os_string())));
        }
        Error::Fault(fault) => return fault_exception(py, fault),
        Error::Rejected { .. } => "Rejected",
        Error::NeedsReset => "NeedsReset",
        Error::Busy => "Busy",
        Error::TooDeep => "TooDeep",
        Error::PoolFull(_) => "PoolFull",
        Error::TooManyThreads(_) => "TooManyThreads",
        Error::NoSuchExport { .. } | Error::NoSuchImport { .. } | Error::MissingImport { .. } => "NotFound",
        Error::BadRange { .. } => "BadRange",
        Error::OutOfMemory(_) => "OutOfMemory",
        _ => "Error",
    };
    let exception = gil::call(&py.import("sfi._errors")?.getattr(name)?, (error.to_string(),))?;
    if let Error::Rejected { rejection, .. } = error {
        let violations: Vec<_> = rejection.violations().iter().map(ToString::to_string).collect();
        exception.setattr("violations", violations)?;
    }
    Ok(PyErr::from_value(exception))
}

fn fault_exception(py: Python, fault: &Fault) -> PyResult<PyErr> {
    let errors = py.import("sfi._errors")?;
    let name = match fault.kind() {
        FaultKind::Timeout => "Timeout",
        FaultKind::Cancelled => "Cancelled",
        _ => "Fault",
    };
    let frames = fault.backtrace().iter().map(|frame| {
        let (function, offset) = frame.function.clone().unzip();
        let (file, line) = frame.source.clone().unzip();
        gil::call(&errors.getattr("Frame")?, (frame.address, function, offset, file, line))
    });
    let exception = gil::call(&errors.getattr(name)?, (format!("{fault:#}"),))?;
    exception.setattr("domain", fault.domain())?;
    exception.setattr("kind", fault.kind().name())?;
    exception.setattr("access", fault.access().map(|access| access.name()))?;
    exception.setattr("address", fault.address())?;
    exception.setattr("signal", fault.signal())?;
    exception.setattr("exit_status", fault.exit_status())?;
    exception.setattr("backtrace", frames.collect::<PyResult<Vec<_>>>()?)?;
    Ok(PyErr::from_value(exception))
}
