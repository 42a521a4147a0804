//! A struct's field, as an attribute of its class.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use sfi_loader::twins::Label;

use super::ctype::{CType, Kind, Number, fitting};
use super::place::{Location, Reference};
use crate::errors;
use crate::twins::Access;
use crate::values::Integer;

#[pyclass(frozen, generic, module = "sfi._native")]
pub struct Member {
    label: Label,
    ctype: Py<CType>,
    offset: u64,
    /// For a bit-field, its first bit in the byte at that offset, and the type of its own width.
    bits: Option<(u32, Integer)>,
}

impl Member {
    #[inline(always)]
    fn location<'a, 'py>(&self, holder: &'a Bound<'py, Reference>) -> PyResult<Location<'a, 'py>> {
        Ok(holder.get().place()?.element(holder.py(), 0)?.0.plus(self.offset))
    }

    /// The bytes that a bit-field has some of, and how many those are.
    fn unit(location: Location, shift: u32, integer: Integer) -> PyResult<(u128, usize)> {
        let (mut bytes, size) = ([0; 16], (shift + integer.bits()).div_ceil(8) as usize);
        location.read_into(&mut bytes[..size]).map(|()| (u128::from_le_bytes(bytes), size))
    }

    fn load_bits<'py>(location: Location<'_, 'py>, shift: u32, integer: Integer) -> PyResult<Bound<'py, PyAny>> {
        let (py, unused) = (location.py(), 128 - integer.bits());
        let at_top = Self::unit(location, shift, integer)?.0 >> shift << unused;
        match integer {
            Integer::Bool => (at_top != 0).into_bound_py_any(py),
            Integer::Signed(..=64) => ((at_top as i128 >> unused) as i64).into_bound_py_any(py),
            Integer::Unsigned(..=64) => ((at_top >> unused) as u64).into_bound_py_any(py),
            Integer::Signed(_) => (at_top as i128 >> unused).into_bound_py_any(py),
            Integer::Unsigned(_) => (at_top >> unused).into_bound_py_any(py),
        }
    }

    fn store(&self, location: Location, value: &Bound<PyAny>) -> PyResult<()> {
        let Some((shift, integer)) = self.bits else {
            return location.store(&mut Access::ByEntering, &self.ctype, value, &self.label);
        };
        let number = fitting(self.ctype.bind(value.py()), value, integer)?;
        let ((unit, size), mask) = (Self::unit(location, shift, integer)?, ((1 << integer.bits()) - 1) << shift);
        location.write(&(unit & !mask | (number as u128) << shift & mask).to_le_bytes()[..size])
    }
}

#[pymethods]
impl Member {
    #[new]
    fn new(label: &str, ctype: Py<CType>, bit: u64, width: Option<(u32, bool)>) -> PyResult<Self> {
        let narrowed = |(width, is_signed)| match (&ctype.get().kind, width) {
            (_, 0 | 121..) => Err(PyValueError::new_err("a bit-field has from 1 to 120 bits")),
            (Kind::Number(Number::Integer(Integer::Bool)), _) => Ok(Integer::Bool),
            _ => Ok(if is_signed { Integer::Signed(width) } else { Integer::Unsigned(width) }),
        };
        let bits = width.map(narrowed).transpose()?.map(|integer| (bit as u32 % 8, integer));
        Ok(Self { label: label.into(), ctype, offset: bit / 8, bits })
    }

    fn __get__<'py>(
        this: &Bound<'py, Self>,
        holder: &Bound<'py, PyAny>,
        _class: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (member, py) = (this.get(), this.py());
        if holder.is_none() {
            return Ok(this.clone().into_any());
        }
        let location = member.location(holder.cast()?)?;
        let loaded = match member.bits {
            None => location.load(&member.ctype, Some(1)),
            Some((shift, integer)) => Self::load_bits(location, shift, integer),
        };
        loaded.map_err(|error| errors::named(py, &member.label, error))
    }

    fn __set__(&self, holder: &Bound<Reference>, value: &Bound<PyAny>) -> PyResult<()> {
        self.store(self.location(holder)?, value).map_err(|error| errors::named(value.py(), &self.label, error))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.ctype)
    }
}
