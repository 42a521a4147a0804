//! `sfi._native`: the loader for Python. `sfi/_native.pyi` documents it.

#![deny(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
mod buffer;
#[allow(unsafe_code)]
mod builtin;
#[allow(unsafe_code)]
mod cell;
mod domain;
mod errors;
mod function;
#[allow(unsafe_code)]
mod gil;
mod greenlet;
mod hold;
mod host;
#[allow(unsafe_code)]
mod kept;
mod link;
mod module;
mod notes;
mod options;
mod pool;
mod region;
#[allow(unsafe_code)]
mod syscall;
mod twins;
mod typed;
mod values;
mod wrapper;

use pyo3::prelude::*;

/// Call this after installing a signal handler by a raw system call while domains exist.
#[pyfunction]
fn claim_signals() -> PyResult<()> {
    sfi_loader::claim_signals().map_err(errors::raise)
}

// The domain's bookkeeping counts on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffer::extent,
        claim_signals,
        domain::{Domain, run},
        function::Function,
        link::{Description, Link},
        module::Module,
        notes::{Notes, read_notes},
        pool::{Lease, Pool, Tenant},
        region::Region,
        syscall::Syscall,
        typed::{
            ctype::CType,
            incoming::{Count, Registers},
            member::Member,
            memory::{Attachment, Memory},
            owner::Owner,
            place::{Place, Reference},
            store::list::release_lists,
            stub::Stub,
        },
        wrapper::Crossing,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn prepare(module: &Bound<PyModule>) -> PyResult<()> {
        crate::typed::names::prepare(module.py());
        crate::greenlet::prepare(module.py())
    }
}
