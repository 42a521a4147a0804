//! A library's function, as Python calls it.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::Function;

use super::call::Call;
use super::ctype::{Kind, Number};
use super::memory::Attachment;
use super::plan::Plan;
use crate::builtin::{self, Callable, Definition};
use crate::domain::{Domain, Target};
use crate::gil::{self, Pace};
use crate::twins;
use crate::values::Integer;

/// For a function of up to six integers, which gives an integer or nothing.
struct OnlyIntegers {
    /// As far as an `i64` goes.
    ranges: Vec<(i64, i64)>,
    returns: Option<Integer>,
}

#[pyclass(frozen, module = "sfi._native")]
pub struct Stub {
    /// What Python knows of the function.
    #[pyo3(get)]
    described: Py<PyAny>,
    attachment: Py<Attachment>,
    domain: Py<Domain>,
    function: Function,
    plan: Plan,
    only_integers: Option<OnlyIntegers>,
    pace: Pace,
    definition: Definition,
}

impl OnlyIntegers {
    fn of(plan: &Plan) -> Option<Self> {
        let integer =
            |kind: &Kind| if let Kind::Number(Number::Integer(integer)) = kind { Some(*integer) } else { None };
        let range = |(index, parameter): (usize, &super::plan::Parameter)| {
            let (least, most) = integer(&parameter.ctype.get().kind)?.range().into_inner();
            (parameter.given == Some(index)).then(|| (least as i64, most.try_into().unwrap_or(i64::MAX)))
        };
        let result = &plan.returned.ctype.get().kind;
        let returns = if matches!(result, Kind::Void) { None } else { Some(integer(result)?) };
        let ranges = plan.parameters.iter().enumerate().map(range).collect::<Option<_>>()?;
        (plan.is_in_integer_registers && plan.forward.is_none()).then_some(Self { ranges, returns })
    }

    #[inline(always)]
    fn words(&self, given: &[Bound<PyAny>]) -> Option<[u64; 6]> {
        let mut words = [0; 6];
        for ((word, value), &(least, most)) in words.iter_mut().zip(given).zip(&self.ranges) {
            *word = builtin::small_integer(value).filter(|number| (least..=most).contains(number))? as u64;
        }
        (given.len() == self.ranges.len()).then_some(words)
    }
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
            only_integers: OnlyIntegers::of(&plan),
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
        if let Some(only) = &self.only_integers
            && let Some(words) = only.words(given)
        {
            let shared = &self.domain.get().shared;
            let word = twins::around_call(py, shared, |guest| self.pace.run(py, || guest.call(self.function, words)))?;
            return Ok(only.returns.map_or_else(|| py.None().into_bound(py), |integer| integer.to_python(py, word)));
        }
        // Otherwise PyO3 would put off dropping each `Py`, and so hide that an object has died.
        Python::attach(|_| self.call_with_any(py, given))
    }
}

impl Stub {
    #[inline(never)]
    fn call_with_any<'py>(&self, py: Python<'py>, given: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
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
        call.brief.iter().fold(outcome, |outcome, callback| {
            let closed = gil::call_method(callback, "close", ());
            outcome.and_then(|result| closed.map(|_| result))
        })
    }
}
