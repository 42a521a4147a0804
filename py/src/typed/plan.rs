//! What a call needs to know of its function. `sfi.stubs.runtime.calls` makes these, and says what each field means.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_loader::twins::Label;
use sfi_loader::{Length, Operator};

use super::ctype::CType;
use super::frame::Slot;

#[derive(Clone, Copy)]
pub enum Leaf {
    Number(u64),
    /// An integer parameter, or one that points to an integer.
    Parameter(usize),
    Result,
}

pub struct Count(pub Length<Leaf>);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    fn extract(tree: Borrowed<PyAny>) -> PyResult<Self> {
        let sign: String = tree.get_item(0)?.extract()?;
        let operand = |index| tree.get_item(index)?.extract::<Self>().map(|it| Box::new(it.0));
        Ok(Self(match &*sign {
            "number" => Length::Leaf(Leaf::Number(tree.get_item(1)?.extract()?)),
            "parameter" => Length::Leaf(Leaf::Parameter(tree.get_item(1)?.extract()?)),
            "result" => Length::Leaf(Leaf::Result),
            sign => {
                let operator =
                    Operator::parse(sign).ok_or_else(|| PyValueError::new_err("there is no such operator"))?;
                Length::Operation(operator, operand(1)?, operand(2)?)
            }
        }))
    }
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
    pub slots: Vec<Slot>,
    pub given: Option<usize>,
    pub fixed: Py<PyAny>,
    pub is_input: bool,
    pub is_string: bool,
    pub must_be_writable: bool,
    pub starts_as_zeros: bool,
    pub kept: Option<bool>,
    pub length: Option<Count>,
    pub filled: Option<Count>,
}

#[derive(FromPyObject)]
pub struct Returned {
    #[pyo3(from_py_with = label)]
    pub label: Label,
    pub ctype: Py<CType>,
    pub slots: Vec<Slot>,
    pub x87_count: usize,
    pub is_in_memory: bool,
    pub is_string: bool,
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
    pub is_in_integer_registers: bool,
    pub forward: Option<Py<PyAny>>,
}
