//! What a call needs to know of its function. `sfi.stubs.runtime.calls` makes these, and says what each field means.
//!
//! Lengths and checks are in the JSON of the loader's descriptions, which links and proxies use too.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_loader::marshal::description::{Check, Count, Number};
use sfi_loader::marshal::{Place, REGISTER_WORDS, from_json};
use sfi_loader::twins::Label;

use super::ctype::CType;
use crate::errors::raise;

pub fn places(slots: &Bound<PyAny>) -> PyResult<Vec<Place>> {
    let place = |slot| match slot {
        ('I', number @ 0..REGISTER_WORDS) => Ok(Place::Word(number)),
        ('S' | 'U', half @ 0..16) => Ok(Place::Vector(half)),
        ('M', offset @ 0..0x1000_0000) => Ok(Place::Word(REGISTER_WORDS + offset / 8)),
        ('N', _) => Ok(Place::Nowhere),
        _ => Err(PyValueError::new_err("there is no such place for an argument")),
    };
    slots.extract::<Vec<(char, usize)>>()?.into_iter().map(place).collect()
}

fn count(json: &Bound<PyAny>) -> PyResult<Option<Count>> {
    from_json(json.extract()?).map_err(raise)
}

fn checks(json: &Bound<PyAny>) -> PyResult<Vec<Check>> {
    from_json(json.extract()?).map_err(raise)
}

fn numbers(json: &Bound<PyAny>) -> PyResult<Vec<Number>> {
    from_json(json.extract()?).map_err(raise)
}

fn label(text: &Bound<PyAny>) -> PyResult<Label> {
    Ok(text.extract::<&str>()?.into())
}

#[derive(FromPyObject)]
pub struct Parameter {
    pub position: usize,
    #[pyo3(from_py_with = label)]
    pub label: Label,
    pub ctype: Py<CType>,
    #[pyo3(from_py_with = places)]
    pub slots: Vec<Place>,
    pub given: Option<usize>,
    pub fixed: Py<PyAny>,
    pub is_input: bool,
    pub is_string: bool,
    pub must_be_writable: bool,
    pub starts_as_zeros: bool,
    pub kept: Option<bool>,
    #[pyo3(from_py_with = count)]
    pub length: Option<Count>,
    #[pyo3(from_py_with = count)]
    pub filled: Option<Count>,
    pub only_checks: bool,
}

#[derive(FromPyObject)]
pub struct Returned {
    #[pyo3(from_py_with = label)]
    pub label: Label,
    pub ctype: Py<CType>,
    #[pyo3(from_py_with = places)]
    pub slots: Vec<Place>,
    pub x87_count: usize,
    pub is_in_memory: bool,
    pub is_string: bool,
    #[pyo3(from_py_with = count)]
    pub length: Option<Count>,
    pub free: Option<String>,
}

#[derive(FromPyObject)]
pub struct Plan {
    pub name: String,
    pub help: String,
    pub count: usize,
    pub parameters: Vec<Parameter>,
    pub returned: Returned,
    #[pyo3(from_py_with = checks)]
    pub checks: Vec<Check>,
    #[pyo3(from_py_with = numbers)]
    pub remembered: Vec<Number>,
    pub is_in_integer_registers: bool,
    pub forward: Option<Py<PyAny>>,
}
