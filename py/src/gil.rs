//! The interpreter's lock while a domain runs.
//!
//! Letting it go and taking it back costs more than a short call, so such a call keeps it. If the
//! call turns out long, the loader's poll lets it go part-way through.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pyo3::ffi::{PyEval_RestoreThread, PyEval_SaveThread, PyGILState_Check, PyObject, PyThreadState};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sfi_loader::{Error, HostError};

use crate::greenlet;
use crate::kept::{Raised, drop_deferred};

/// A call as short as this lets the next few of the same function keep the interpreter's lock.
const SHORT: Duration = Duration::from_micros(3);
const CALLS_ON_TRUST: u32 = 127;

/// Taking the lock may mean waiting for another thread, so not every poll looks for Ctrl-C.
const POLLS_BETWEEN_SIGNAL_CHECKS: u32 = 4;

thread_local! {
    /// Null while the lock is held.
    static RELEASED: Cell<*mut PyThreadState> = const { Cell::new(ptr::null_mut()) };
    static POLLS: Cell<u32> = const { Cell::new(0) };
}

fn release() {
    // A domain's own threads never had the lock.
    if RELEASED.get().is_null() && is_held() {
        // SAFETY: this is within `hold`, and this thread has the lock.
        RELEASED.set(unsafe { PyEval_SaveThread() });
    }
}

/// Says whether it had been let go.
#[inline]
fn acquire() -> bool {
    let state = RELEASED.replace(ptr::null_mut());
    if !state.is_null() {
        // SAFETY: `release` saved this state on this thread.
        unsafe { PyEval_RestoreThread(state) };
    }
    !state.is_null()
}

/// Runs a domain, and also says whether the lock was let go. `body` may reach Python only through
/// [`in_python`].
#[inline]
pub fn hold<T>(py: Python, body: impl FnOnce() -> T) -> (T, bool) {
    struct OnPanic;
    impl Drop for OnPanic {
        fn drop(&mut self) {
            acquire();
        }
    }
    let guard = OnPanic;
    let result = body();
    std::mem::forget(guard);
    let was_released = acquire();
    if was_released {
        drop_deferred(py);
    }
    (result, was_released)
}

/// Like [`hold`], but lets other threads run from the start. PyO3's own way keeps a count that greenlets would mix up.
pub fn without<T>(py: Python, body: impl FnOnce() -> T) -> T {
    let released = || {
        release();
        body()
    };
    hold(py, released).0
}

/// How many more of one function's calls may keep the lock.
#[derive(Default)]
pub struct Pace(AtomicU32);

impl Pace {
    #[inline(always)]
    pub fn run<T>(&self, py: Python, body: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let trusted_calls = self.0.load(Relaxed);
        let (result, trusted_calls) = if trusted_calls > 0 {
            let (result, was_long) = hold(py, body);
            (result, if was_long { 0 } else { trusted_calls - 1 })
        } else {
            // `faulthandler` is often enabled late. A call that is not on trust can afford to look.
            sfi_loader::keep_signals()?;
            without(py, || {
                let start = Instant::now();
                (body(), if start.elapsed() < SHORT { CALLS_ON_TRUST } else { 0 })
            })
        };
        self.0.store(trusted_calls, Relaxed);
        result
    }
}

unsafe extern "C-unwind" {
    /// PyO3 declares such functions as never unwinding, so no guard around its calls would run.
    fn PyObject_CallObject(callable: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
}

/// Calls Python code. As it shuts down, Python before 3.14 ends daemon threads by unwinding them,
/// which would abort the process at the first Rust frame. This parks such a thread, as later versions do.
pub fn call<'py, A>(callable: &Bound<'py, PyAny>, arguments: A) -> PyResult<Bound<'py, PyAny>>
where
    A: IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>>,
{
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let arguments = arguments.into_pyobject(callable.py()).map_err(Into::into)?;
    let guard = Park;
    // SAFETY: the lock is held, and the result is a new reference or an error.
    unsafe {
        let result = PyObject_CallObject(callable.as_ptr(), arguments.as_ptr());
        std::mem::forget(guard);
        Bound::from_owned_ptr_or_err(callable.py(), result)
    }
}

pub fn call_method<'py, T, A>(object: &Bound<'py, T>, name: &str, arguments: A) -> PyResult<Bound<'py, PyAny>>
where
    A: IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>>,
{
    call(&object.as_any().getattr(name)?, arguments)
}

/// For the loader's own use of Python's objects during a call, which switches to no other greenlet.
pub fn with_interpreter<T>(body: impl FnOnce(Python) -> T) -> T {
    let was_released = acquire();
    let result = Python::attach(body);
    if was_released {
        release();
    }
    result
}

/// Runs Python code for a domain. After an error the lock stays held, as the call is ending.
pub fn in_python<T>(body: impl FnOnce(Python) -> PyResult<T>) -> Result<T, HostError> {
    let was_released = acquire();
    let result = Python::attach(|py| {
        greenlet::claim_waiting_call(py);
        body(py).map_err(|error| Raised::new(py, error))
    })?;
    if was_released {
        release();
    }
    Ok(result)
}

pub fn is_held() -> bool {
    // SAFETY: it may be called at any time.
    unsafe { PyGILState_Check() == 1 }
}

/// Whether the interpreter has begun to shut down.
pub fn is_ending() -> bool {
    // SAFETY: it may be called at any time.
    unsafe { pyo3::ffi::Py_IsInitialized() == 0 }
}

pub fn poll() -> Result<(), HostError> {
    release();
    let count = POLLS.replace(POLLS.get().wrapping_add(1));
    // Python runs signal handlers only in the main thread.
    let is_main = rustix::thread::gettid().as_raw_nonzero().get() as u32 == std::process::id();
    if is_main && count.is_multiple_of(POLLS_BETWEEN_SIGNAL_CHECKS) {
        in_python(|py| py.check_signals())?;
    }
    Ok(())
}
