//! Telling the loader which greenlet is running. Greenlets share one stack by copying it, so addresses cannot show that.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};
use sfi_loader::{Entered, Error, SharedDomain, coroutine};

use crate::errors::{self, raise};

struct Lookup {
    modules: Py<PyDict>,
    module_name: Py<PyString>,
    getcurrent: Py<PyString>,
    parent: Py<PyString>,
}

/// No object has this address.
const MAIN: usize = 1;

static LOOKUP: PyOnceLock<Lookup> = PyOnceLock::new();

/// For the import of this module, so that no later call takes a lock that the child of a fork could find held.
pub fn prepare(py: Python) -> PyResult<()> {
    let [module_name, getcurrent, parent] =
        ["greenlet._greenlet", "getcurrent", "parent"].map(|name| PyString::intern(py, name).unbind());
    let modules = py.import("sys")?.getattr("modules")?.extract()?;
    let _ = LOOKUP.set(py, Lookup { modules, module_name, getcurrent, parent });
    Ok(())
}

/// None stands for a thread's main greenlet, which is all that runs until something imports the package.
fn current(py: Python) -> Option<usize> {
    let lookup = LOOKUP.get(py)?;
    let module = lookup.modules.bind(py).get_item(lookup.module_name.bind(py)).ok()??;
    // It fails only as the interpreter shuts down.
    let running = module.call_method0(lookup.getcurrent.bind(py)).ok()?;
    (!running.getattr(lookup.parent.bind(py)).ok()?.is_none()).then(|| running.as_ptr().addr())
}

/// Before the loader is used, in case another greenlet is waiting in a call. The interpreter's lock must be held.
#[inline(always)]
pub fn identify() {
    #[cold]
    fn tell_loader() {
        coroutine::set_current(Python::attach(current).unwrap_or(MAIN));
    }
    if coroutine::is_any_waiting() {
        tell_loader();
    }
}

/// Before Python code runs for a call.
pub fn claim_waiting_call(py: Python) {
    coroutine::claim_waiting_call(current(py).unwrap_or(MAIN));
}

/// Gives up the calls that greenlets were in when their thread ended. The interpreter's lock must be held.
#[allow(unsafe_code)]
pub fn abandon_dead(domain: &SharedDomain) {
    if !coroutine::is_waiting_in(domain.base()) {
        // SAFETY: this thread has no such call, and no greenlet runs or unwinds once its thread has ended.
        // If it fails, what the caller does next finds the domain busy too.
        let _ = unsafe { domain.abandon() };
    }
}

#[inline(always)]
pub fn enter(domain: &SharedDomain) -> PyResult<Entered<'_>> {
    identify();
    domain.enter().map_err(|error| refusal(domain, error))
}

#[cold]
fn refusal(domain: &SharedDomain, error: Error) -> PyErr {
    match error {
        Error::Busy if !domain.module().image().has_threads() => errors::new(
            "Busy",
            format!("{error}; give each thread a domain of its own, or link with --threads (`threads=True`)"),
        ),
        error => raise(error),
    }
}
