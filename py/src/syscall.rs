//! `sfi.Syscall`: what a hook is shown.

use std::ptr::NonNull;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{Error, Memory, Verdict};

use crate::buffer::{Source, read, string};
use crate::errors::raise;
use crate::gil;
use crate::host::Callable;
use crate::values::Word;

struct Lent(NonNull<Memory>);

// SAFETY: it stands for a `&mut Memory`, which may be sent.
unsafe impl Send for Lent {}

/// A system call that a domain is making. Its memory can be reached until the hook returns.
#[pyclass(frozen, module = "sfi")]
pub struct Syscall {
    call: sfi_loader::Syscall,
    memory: Mutex<Option<Lent>>,
}

pub fn ask(hook: &Callable, call: sfi_loader::Syscall, memory: &mut Memory) -> Verdict {
    let verdict = hook.run(|hook| {
        let memory = Mutex::new(Some(Lent(memory.into())));
        let shown = Bound::new(hook.py(), Syscall { call, memory })?;
        let answer = gil::call(hook, (&shown,));
        *locked(&shown.get().memory) = None;
        Ok(match answer?.extract::<Option<Word>>()? {
            None => Verdict::Pass,
            Some(Word(value)) => match value as i64 {
                errno @ -4095..0 => Verdict::Refuse(-errno as i32),
                _ => Verdict::Answer(value),
            },
        })
    });
    verdict.unwrap_or_else(Verdict::Stop)
}

impl Syscall {
    fn with_memory<T>(&self, body: impl FnOnce(&mut Memory) -> Result<T, Error>) -> PyResult<T> {
        // SAFETY: `ask` takes the pointer back, under the same lock, before its borrow ends.
        let outcome = locked(&self.memory).as_mut().map(|memory| body(unsafe { memory.0.as_mut() }));
        outcome.ok_or_else(|| PyValueError::new_err("the system call is over"))?.map_err(raise)
    }
}

#[pymethods]
impl Syscall {
    #[getter]
    fn number(&self) -> u64 {
        self.call.number
    }

    #[getter]
    fn name(&self) -> Option<&'static str> {
        self.call.name()
    }

    #[getter]
    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.call.arguments.map(|value| value as i64))
    }

    fn read<'py>(&self, py: Python<'py>, address: Word, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.with_memory(|memory| read(py, memory, address.0, size))
    }

    #[pyo3(signature = (address, limit = usize::MAX))]
    fn read_string<'py>(&self, py: Python<'py>, address: Word, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.with_memory(|memory| string(py, memory, address.0, limit))
    }

    fn write(&self, address: Word, data: Source) -> PyResult<()> {
        self.with_memory(|memory| memory.write(address.0, data.bytes()))
    }
}
