//! Entries of a table that the loader serves with no Python code.

use pyo3::prelude::*;
use sfi_loader::HostFunction;

use crate::domain::Domain;
use crate::errors::raise;
use crate::module::Module;
use crate::values::Word;

/// It is boxed because it needs more alignment than Python's objects have.
#[pyclass(frozen, module = "sfi._native")]
pub struct Link(pub Box<HostFunction>);

impl From<HostFunction> for Link {
    fn from(function: HostFunction) -> Self {
        Self(function.into())
    }
}

#[pymethods]
impl Link {
    #[staticmethod]
    fn constant(value: Word) -> Self {
        HostFunction::constant(value.0).into()
    }
}

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Description(sfi_loader::Description);

#[pymethods]
impl Description {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        sfi_loader::Description::parse(text).map(Self).map_err(raise)
    }

    fn _imports_of(&self, caller: &Module) -> Vec<String> {
        self.0.imports_of(&caller.0).map(String::from).collect()
    }

    fn _link(&self, py: Python, callee: &Domain, name: &str, constants: Vec<Word>) -> PyResult<Link> {
        let constants: Vec<_> = constants.iter().map(|word| word.0).collect();
        self.0.link_with(callee.as_callee(py)?, name, &constants).map(Link::from).map_err(raise)
    }
}
