//! The base class of `sfi.Region`.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use sfi_loader::Grant;

use crate::buffer::{Mapped, Source};
use crate::errors::raise;
use crate::values::Word;

pub fn grant(writable: bool) -> Grant {
    if writable { Grant::Writable } else { Grant::ReadOnly }
}

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Region(pub sfi_loader::Region);

#[pymethods]
impl Region {
    #[new]
    #[pyo3(signature = (size, *, offset = None))]
    fn new(size: usize, offset: Option<u32>) -> PyResult<Self> {
        let made = offset.map_or_else(|| sfi_loader::Region::new(size), |offset| sfi_loader::Region::at(offset, size));
        made.map(Self).map_err(raise)
    }

    /// From the base of each domain that has the region.
    #[getter]
    fn offset(&self) -> u32 {
        self.0.offset()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// Returns the index of the byte that any sharer's pointer names, or None if it is outside.
    fn locate(&self, pointer: Word) -> Option<usize> {
        self.0.locate(pointer.0)
    }

    /// Copies bytes out. A domain on another thread may be half-way through changing them.
    fn read<'py>(&self, py: Python<'py>, index: usize, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        // One byte too many is enough to be refused.
        PyBytes::new_with(py, size.min(self.0.size() + 1), |bytes| self.0.read(index, bytes).map_err(raise))
    }

    /// Copies a contiguous buffer in. A domain on another thread may see half of the change.
    fn write(&self, index: usize, data: Source) -> PyResult<()> {
        self.0.write(index, data.bytes()).map_err(raise)
    }

    /// Returns the bytes themselves, which any thread may read and write at any time.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        Mapped::Region(self.0.clone()).into_view(py)
    }
}
