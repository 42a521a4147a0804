//! What Python sees of a `Place` and a `Reference`. `sfi/_native.pyi` documents it.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice};
use pyo3::{PyTraverseError, PyVisit};

use super::ctype::{CType, Kind};
use super::memory::Memory;
use super::owner::{Content, Owner};
use super::place::{self, Place, Reference, copy_of};
use super::recycling;
use super::store::Wanted;
use crate::buffer::Source;
use crate::twins::Access;
use crate::values::Word;
use crate::{errors, gil};

#[pymethods]
impl Place {
    #[new]
    #[pyo3(signature = (memory, address, ctype, length = None, owner = None))]
    fn new(
        memory: Bound<Memory>,
        address: Word,
        ctype: Py<CType>,
        length: Option<u64>,
        owner: Option<Py<Owner>>,
    ) -> PyResult<Self> {
        let owner = if owner.is_some() { owner } else { memory.get().owner_at(memory.py(), address.0)? };
        Ok(Self { memory: memory.unbind(), address: address.0, ctype, length, owner })
    }

    #[staticmethod]
    fn copy(py: Python, memory: Py<Memory>, ctype: Py<CType>, data: Source) -> PyResult<Self> {
        let owner = Some(copy_of(py, &Vec::from(data.bytes()))?);
        Ok(Self { memory, address: 0, ctype, length: Some(1), owner })
    }

    #[staticmethod]
    fn of<'py>(
        memory: &Bound<'py, Memory>,
        target: &Bound<'py, CType>,
        value: &Bound<'py, PyAny>,
        label: &str,
    ) -> PyResult<Self> {
        let label = &label.into();
        let wanted = Wanted {
            memory,
            target,
            label,
            is_input: false,
            is_string: false,
            is_argument: false,
            size: None,
            passes_all: false,
        };
        let pointer = wanted.pointer(&mut Access::ByEntering, value)?;
        let (owner, ctype) = (pointer.owner(memory)?, target.clone().unbind());
        Ok(Self { memory: memory.clone().unbind(), address: pointer.address, ctype, length: None, owner })
    }

    /// The value that one integer register holds.
    #[staticmethod]
    fn from_word<'py>(memory: &Bound<'py, Memory>, ctype: &CType, word: u64) -> PyResult<Bound<'py, PyAny>> {
        match &ctype.kind {
            Kind::Number(number) => Ok(number.to_python(memory.py(), word)),
            Kind::Pointer(target, _) => place::pointer(memory, target, word, None),
            _ => Err(PyTypeError::new_err("it is neither a number nor a pointer")),
        }
    }

    #[staticmethod]
    fn to_word(ctype: &Bound<CType>, value: &Bound<PyAny>) -> PyResult<u64> {
        let Kind::Number(number) = ctype.get().kind else { return Err(PyTypeError::new_err("it is not a number")) };
        number.word(ctype, value)
    }

    #[pyo3(signature = (ctype, length = None))]
    fn cast(&self, py: Python, ctype: Py<CType>, length: Option<u64>) -> Self {
        self.location(py).place(&ctype, length)
    }

    fn moved(&self, py: Python, count: i64) -> PyResult<Self> {
        self.after(py, count).map(|(location, length)| location.place(&self.ctype, length))
    }

    #[pyo3(name = "element")]
    fn checked_element(&self, py: Python, index: i64) -> PyResult<Self> {
        self.element(py, index).map(|(location, length)| location.place(&self.ctype, length))
    }

    #[pyo3(name = "refer")]
    fn reference<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.location(py).place(&self.ctype, self.length).refer(py)
    }

    fn load<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.location(py).load(&self.ctype, self.length)
    }

    fn store(&self, value: &Bound<PyAny>, label: &str) -> PyResult<()> {
        self.location(value.py()).store(&mut Access::ByEntering, &self.ctype, value, &label.into())
    }

    fn read<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.location(py).read(size)
    }

    fn read_text<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.location(py).read_text()
    }

    fn write(&self, py: Python, data: Source) -> PyResult<()> {
        self.location(py).write(data.bytes())
    }

    fn prepare_view(&self, py: Python, size: usize) -> PyResult<Option<usize>> {
        let location = self.location(py);
        location.prepare_write()?;
        let Content::Twin(handle, _) = location.content()? else { return Ok(None) };
        location.plus((size as u64).saturating_sub(1)).read_word((size > 0).into())?;
        let twins = self.memory.get().twins(py)?;
        let (original, start) = {
            let mut table = twins.get().table.get_mut(py);
            table.twin(handle).map(|twin| (twin.original.0.clone(), twin.bytes().start)).unzip()
        };
        let window = original.and_then(|original| Some(original.bytes(py).ok()?.1)).zip(start);
        let (window, start) = window.ok_or_else(errors::stale)?;
        Ok(Some(window.start + (self.address as u32).wrapping_sub(start) as usize))
    }

    #[getter]
    fn keeper(&self, py: Python) -> Py<Owner> {
        self.location(py).keeper().clone_ref(py)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

impl Place {
    fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.memory).and_then(|()| visit.call(&self.ctype)).and_then(|()| visit.call(&self.owner))
    }
}

#[pymethods]
impl Reference {
    #[new]
    fn new() -> Self {
        Self(recycling::Content::empty())
    }

    #[getter]
    fn _sfi_place(&self, py: Python) -> PyResult<Place> {
        self.place().map(|place| place.location(py).place(&place.ctype, place.length))
    }

    /// Copies out a string, which must end within `limit` bytes.
    #[pyo3(signature = (limit = 1 << 32))]
    fn _sfi_read_string<'py>(&self, py: Python<'py>, limit: u64) -> PyResult<Bound<'py, PyBytes>> {
        let place = self.place()?;
        let Some(size) = place.length.map(|length| length.saturating_mul(place.ctype.get().step())) else {
            return place.location(py).read_string(limit as usize);
        };
        let bytes = place.location(py).read(size.min(limit) as usize)?;
        let length = bytes.as_bytes().iter().position(|&byte| byte == 0);
        let length = length.ok_or_else(|| errors::new("BadRange", "the string does not end within its array"))?;
        Ok(PyBytes::new(py, &bytes.as_bytes()[..length]))
    }

    fn __int__(&self) -> PyResult<u64> {
        Ok(self.place()?.address)
    }

    fn __bool__(&self) -> bool {
        true
    }

    fn __getitem__<'py>(this: &Bound<'py, Self>, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        if index.is_exact_instance_of::<PySlice>() {
            return gil::call_method(this, "_sfi_slice", (index,));
        }
        let place = this.get().place()?;
        let (location, length) = place.element(this.py(), index.extract()?)?;
        location.load(&place.ctype, length)
    }

    fn __setitem__(this: &Bound<Self>, index: &Bound<PyAny>, value: &Bound<PyAny>) -> PyResult<()> {
        if index.is_exact_instance_of::<PySlice>() {
            return gil::call_method(this, "_sfi_set_slice", (index, value)).map(drop);
        }
        let (place, index) = (this.get().place()?, index.extract()?);
        place.element(value.py(), index)?.0.store(&mut Access::ByEntering, &place.ctype, value, &"an element".into())
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.0.get().map_or(Ok(()), |place| place.traverse(&visit))
    }
}
