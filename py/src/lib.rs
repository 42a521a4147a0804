//! `sfi._native`: the loader for Python. `sfi/_native.pyi` documents it.

#![deny(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
mod buffer;
mod domain;
mod errors;
#[allow(unsafe_code)]
mod function;
#[allow(unsafe_code)]
mod gil;
mod host;
mod module;
#[allow(unsafe_code)]
mod syscall;
mod values;

use pyo3::prelude::*;

/// Call this after installing a signal handler, or enabling `faulthandler`, while domains exist.
#[pyfunction]
fn claim_signals() -> PyResult<()> {
    sfi_loader::claim_signals().map_err(errors::raise)
}

// The domain's bookkeeping counts on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{claim_signals, domain::Domain, module::Module, syscall::Syscall};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
