//! `domain.function(name)`.

use std::ops::RangeInclusive;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::{Arguments, Error, Guest, HostFunction, Signature};

use crate::builtin::{self, Callable, Definition};
use crate::domain::Domain;
use crate::errors::raise;
use crate::gil::Pace;
use crate::link::Link;
use crate::twins;
use crate::values::{Integer, Word};

const ANY_WORD: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;

#[pyclass(frozen, module = "sfi")]
pub struct Function {
    domain: Py<Domain>,
    function: sfi_loader::Function,
    /// None for `void`.
    returns: Option<Integer>,
    /// Each argument's range. With none, it takes any number of signed or unsigned words.
    takes: Option<Vec<RangeInclusive<i128>>>,
    pace: Pace,
    definition: Definition,
}

#[pymethods]
impl Function {
    /// For another domain's table. With no `takes`, all six integer registers pass.
    fn link(&self, py: Python, constants: Vec<Word>) -> PyResult<Link> {
        let size = |range: &RangeInclusive<i128>| if range.end() - range.start() <= u32::MAX.into() { 4 } else { 8 };
        let count = self.takes.as_ref().map_or(6, Vec::len).checked_sub(constants.len());
        let count = count.ok_or_else(|| PyTypeError::new_err("there are more constants than arguments"))?;
        let mut signature = Signature::integers(count);
        let given = self.takes.iter().flatten().skip(constants.len());
        signature.integers.iter_mut().zip(given).for_each(|(to, range)| *to = size(range));
        signature.constants = constants.iter().map(|word| word.0).enumerate().collect();
        signature.integer_results = self.returns.iter().map(|integer| integer.size() as u8).collect();
        HostFunction::link(self.domain.get().as_callee(py)?, self.function, &signature).map(Link::from).map_err(raise)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.domain)
    }
}

pub fn new<'py>(
    domain: Bound<'py, Domain>,
    function: sfi_loader::Function,
    returns: &str,
    takes: Option<Vec<String>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = domain.py();
    let returns = (returns != "void").then(|| Integer::parse(returns)).transpose()?;
    let ranges = |names: Vec<String>| names.iter().map(|name| Integer::parse(name).map(Integer::range)).collect();
    let takes = takes.map(ranges).transpose()?;
    let definition =
        Definition::new::<Function>("function", "A function in a fault domain. It takes and returns integers.");
    builtin::new(py, Function { domain: domain.unbind(), function, returns, takes, pace: Pace::default(), definition })
}

impl Callable for Function {
    fn definition(&self) -> &Definition {
        &self.definition
    }

    #[inline(always)]
    fn call<'py>(&self, py: Python<'py>, arguments: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>> {
        let rax = self.cross(py, arguments.len(), |index| builtin::integer(&arguments[index]))?;
        Ok(self.returns.map_or_else(|| py.None().into_bound(py), |integer| integer.to_python(py, rax)))
    }
}

#[cold]
fn out_of_range(index: usize, range: &RangeInclusive<i128>) -> PyErr {
    PyOverflowError::new_err(format!("argument {} must be from {} to {}", index + 1, range.start(), range.end()))
}

impl Function {
    #[inline(always)]
    fn cross(&self, py: Python, count: usize, value: impl Fn(usize) -> PyResult<i128>) -> PyResult<u64> {
        if let Some(takes) = self.takes.as_ref().filter(|takes| takes.len() != count) {
            return Err(PyTypeError::new_err(format!("the function takes {} arguments, not {count}", takes.len())));
        }
        let word = |index: usize| match (value(index)?, self.takes.as_ref().map_or(&ANY_WORD, |takes| &takes[index])) {
            (value, range) if range.contains(&value) => Ok(value as u64),
            (_, range) => Err(out_of_range(index, range)),
        };
        let mut integer = [0; 6];
        for (index, register) in integer.iter_mut().enumerate().take(count) {
            *register = word(index)?;
        }
        if count <= integer.len() {
            return self.run(py, |guest| guest.call(self.function, integer));
        }
        let mut stack = Vec::new();
        for index in integer.len()..count {
            stack.extend(word(index)?.to_le_bytes());
        }
        let arguments = Arguments { integer, ..Arguments::default() };
        self.run(py, |guest| Ok(guest.call_with(self.function, &arguments, &stack, 0)?.integer[0]))
    }

    #[inline(always)]
    fn run(&self, py: Python, body: impl FnOnce(&mut Guest) -> Result<u64, Error>) -> PyResult<u64> {
        twins::around_call(py, &self.domain.get().shared, |guest| self.pace.run(py, || body(guest)))
    }
}
