//! Python objects that the loader owns, and may drop at any time and on any thread.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pyo3::prelude::*;
use sfi_loader::sync::{Mutex, locked};

/// If it is dropped without the interpreter's lock, its object waits for [`drop_deferred`].
#[derive(Debug)]
pub struct Kept(Option<Py<PyAny>>);

static DEFERRED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());
/// So that a call with nothing to drop takes no lock.
static HAS_DEFERRED: AtomicBool = AtomicBool::new(false);

impl Kept {
    pub fn new(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }

    /// Leaves the object for [`drop_deferred`].
    pub fn defer(&mut self) {
        locked(&DEFERRED).extend(self.0.take());
        HAS_DEFERRED.store(true, Release);
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: it may be called at any time.
        if unsafe { pyo3::ffi::PyGILState_Check() } == 0 {
            self.defer();
        }
    }
}

impl Deref for Kept {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        self.0.as_ref().expect("it is not used once deferred")
    }
}

#[inline]
pub fn drop_deferred(py: Python) {
    if HAS_DEFERRED.load(Relaxed) && HAS_DEFERRED.swap(false, Acquire) {
        let deferred = std::mem::take(&mut *locked(&DEFERRED));
        deferred.into_iter().for_each(|object| object.drop_ref(py));
    }
}

/// An exception on its way through the loader.
#[derive(Debug)]
pub struct Raised(pub Arc<Kept>);

impl Raised {
    pub fn new(py: Python, error: PyErr) -> Self {
        Self(Arc::new(Kept::new(error.into_value(py).into_any())))
    }

    pub fn to_error(&self, py: Python) -> PyErr {
        PyErr::from_value(self.0.bind(py).clone())
    }
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it raised an exception")
    }
}

impl std::error::Error for Raised {}
