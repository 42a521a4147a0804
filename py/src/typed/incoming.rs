//! The loader's frames and lengths, for `sfi.stubs.runtime.callbacks`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_loader::Arguments;
use sfi_loader::marshal::{self, Frame, description};

use super::plan::places;
use crate::errors::raise;
use crate::values::{Word, integers, vector_bytes, vectors};

/// The registers that a callback was called with.
#[pyclass(frozen, module = "sfi._native")]
pub struct Registers(Frame);

#[pymethods]
impl Registers {
    #[new]
    fn new(integer: Vec<Word>, sse: &[u8]) -> PyResult<Self> {
        let (sse, sse_count) = vectors(sse)?;
        Ok(Self(Frame::new(Arguments { integer: integers(&integer)?, sse, sse_count }, &[])))
    }

    fn take(&self, slots: &Bound<PyAny>) -> PyResult<Vec<u8>> {
        Ok(places(slots)?.into_iter().flat_map(|place| self.0.get(place).to_le_bytes()).collect())
    }

    /// The two integer registers and the two vector registers that return these bytes.
    #[staticmethod]
    fn returning(slots: &Bound<PyAny>, bytes: &[u8]) -> PyResult<([u64; 2], Vec<u8>)> {
        let mut frame = Frame::default();
        frame.put_bytes(&places(slots)?, bytes);
        let Arguments { integer, sse, .. } = frame.registers;
        Ok(([integer[0], integer[1]], vector_bytes(&sse[..2])))
    }
}

/// The length of a callback's argument.
#[pyclass(frozen, module = "sfi._native")]
pub struct Count(description::Count);

#[pymethods]
impl Count {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        marshal::from_json(json).map(Self).map_err(raise)
    }

    /// None if it has no value. It may be negative.
    fn evaluate(&self, words: Vec<Word>) -> PyResult<Option<i128>> {
        self.0.value(&mut |operand| {
            let found = operand.in_frame(|at| words.get(at).map(|word| word.0), 0);
            found.ok_or_else(|| PyValueError::new_err("its length is not made of integer arguments"))
        })
    }
}
