//! A library's function, as Python calls it.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::Function;

use super::call::Call;
use super::memory::Attachment;
use super::plan::Plan;
use super::quick::Quick;
use crate::builtin::{self, Callable, Definition};
use crate::domain::{Domain, Target};
use crate::gil::{self, Pace};
use crate::twins;

#[pyclass(frozen, module = "sfi._native")]
pub struct Stub {
    /// What Python knows of the function.
    #[pyo3(get)]
    described: Py<PyAny>,
    attachment: Py<Attachment>,
    domain: Py<Domain>,
    function: Function,
    plan: Plan,
    quick: Option<Quick>,
    pace: Pace,
    definition: Definition,
}

#[pymethods]
impl Stub {
    #[staticmethod]
    fn bind<'py>(
        described: Py<PyAny>,
        attachment: Bound<'py, Attachment>,
        target: Target,
        plan: Plan,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, domain) = (attachment.py(), attachment.get().domain(attachment.py())?);
        let stub = Self {
            described,
            attachment: attachment.unbind(),
            function: domain.get().find(target)?,
            domain: domain.unbind(),
            quick: Quick::of(&plan),
            definition: Definition::new::<Self>(&plan.name, &plan.help),
            plan,
            pace: Pace::default(),
        };
        builtin::new(py, stub)
    }

    #[getter]
    fn attachment(&self) -> &Py<Attachment> {
        &self.attachment
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.described)?;
        visit.call(&self.attachment)?;
        visit.call(&self.plan.forward)?;
        visit.call(&self.domain)
    }
}

impl Callable for Stub {
    fn definition(&self) -> &Definition {
        &self.definition
    }

    #[inline(always)]
    fn call<'py>(&self, py: Python<'py>, given: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
        let words = &mut [0; 6];
        match &self.quick {
            Some(quick) if quick.integers(given, words).is_some() => match quick.has_pointers {
                false => self.call_with_words(py, quick, words),
                true => self.call_with_bytes(py, quick, given, words),
            },
            _ => self.call_with_any(py, given),
        }
    }
}

impl Stub {
    #[inline(always)]
    fn call_with_words<'py>(&self, py: Python<'py>, quick: &Quick, words: &[u64; 6]) -> PyResult<Bound<'py, PyAny>> {
        let shared = &self.domain.get().shared;
        let word = twins::around_call(
            py,
            shared,
            #[inline(always)]
            |guest| {
                self.pace.run(
                    py,
                    #[inline(always)]
                    || guest.call(self.function, *words),
                )
            },
        )?;
        Ok(quick.returns.map_or_else(|| py.None().into_bound(py), |integer| integer.to_python(py, word)))
    }

    #[inline(never)]
    fn call_with_bytes<'py>(
        &self,
        py: Python<'py>,
        quick: &Quick,
        given: &[Bound<'py, PyAny>],
        words: &mut [u64; 6],
    ) -> PyResult<Bound<'py, PyAny>> {
        let (context, mut handles) = ((self.attachment.bind(py), &*self.domain.get().shared), Default::default());
        match quick.pointers(context, given, words, &mut handles) {
            Some(()) => self.call_with_words(py, quick, words),
            None => self.call_with_any(py, given),
        }
    }

    #[inline(never)]
    fn call_with_any<'py>(&self, py: Python<'py>, given: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
        // Otherwise PyO3 would put off dropping each `Py`, and so hide that an object has died.
        Python::attach(|_| self.call_attached(py, given))
    }

    fn call_attached<'py>(&self, py: Python<'py>, given: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
        let Plan { name, count, forward, .. } = &self.plan;
        if given.len() != *count {
            return match forward.as_ref().filter(|_| given.len() > *count) {
                Some(forward) => gil::call(forward.bind(py), PyTuple::new(py, given)?),
                None => Err(PyTypeError::new_err(format!("{name} takes {count} arguments, not {}", given.len()))),
            };
        }
        let memory = Attachment::memory(self.attachment.bind(py))?;
        let mut call = Call::new(&self.plan, &memory);
        let outcome = call.run((self.domain.get(), self.function, &self.pace), given);
        let ended = call.end();
        outcome.and_then(|result| ended.map(|()| result))
    }
}
