//! Python's buffer protocol, in both directions.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ops::Range;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use sfi_loader::{Error, Memory, Pinned, Region, Volatile};

/// What a `memoryview` of a domain or a region refers to.
pub enum Mapped {
    Domain(Pinned),
    Region(Region),
}

#[pyclass(frozen, module = "sfi")]
struct DomainBuffer(Mapped);

impl Mapped {
    pub fn into_view(self, py: Python<'_>) -> PyResult<Bound<'_, PyMemoryView>> {
        PyMemoryView::from(Bound::new(py, DomainBuffer(self))?.as_any())
    }
}

#[pymethods]
impl DomainBuffer {
    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let bytes = match &this.get().0 {
            Mapped::Domain(pinned) => pinned.as_ptr(),
            Mapped::Region(region) => region.as_ptr(),
        };
        let (length, is_read_only) = (bytes.len() as isize, 0);
        // SAFETY: the view keeps this object alive, and so the memory mapped.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes.cast(), length, is_read_only, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Copies bytes out of a domain, once.
pub fn read<'py>(py: Python<'py>, memory: &Memory, address: u64, size: usize) -> Result<Bound<'py, PyBytes>, Error> {
    memory.check_range(address, size, false)?;
    // SAFETY: the result is a new reference or an error. Nobody else has it until it is filled in.
    unsafe {
        let made = Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(std::ptr::null(), size as isize));
        let made = made.map_err(|error| Error::Host(std::sync::Arc::new(error)))?;
        memory.read_into(address, std::slice::from_raw_parts_mut(ffi::PyBytes_AsString(made.as_ptr()).cast(), size))?;
        Ok(made.cast_into_unchecked())
    }
}

pub fn string<'py>(py: Python<'py>, memory: &Memory, address: u64, limit: usize) -> Result<Bound<'py, PyBytes>, Error> {
    Ok(PyBytes::new(py, memory.read_string(address, limit)?.as_bytes()))
}

/// The host's addresses of a contiguous buffer.
#[pyfunction]
pub fn extent(object: &Bound<PyAny>) -> Option<(usize, usize)> {
    Source::whole(object).ok().map(|source| (source.addresses().start, source.addresses().end))
}

/// With its module, for a class that is written in C.
pub fn class_name<'a>(object: &'a Bound<PyAny>) -> &'a CStr {
    // SAFETY: each class has a name, and the object keeps its class alive.
    unsafe { CStr::from_ptr((*object.get_type_ptr()).tp_name) }
}

/// The bytes of any contiguous buffer, whatever the type of its elements.
pub struct Source<'py>(Box<ffi::Py_buffer>, PhantomData<Python<'py>>);

impl<'py> FromPyObject<'_, 'py> for Source<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Self::get(&object, ffi::PyBUF_SIMPLE)
    }
}

impl<'py> Source<'py> {
    fn get(object: &Bound<'py, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: it fills in `view`.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, flags) } {
            0 => Ok(Self(view, PhantomData)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// All of an object's memory, in whichever order its elements lie.
    pub fn whole(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::get(object, ffi::PyBUF_ANY_CONTIGUOUS)
    }

    /// One that knows its [`format`](Self::format).
    pub fn typed(object: &Bound<'py, PyAny>) -> Option<Self> {
        Self::is_offered_by(object).then(|| Self::get(object, ffi::PyBUF_C_CONTIGUOUS | ffi::PyBUF_FORMAT).ok())?
    }

    /// Whether it is a buffer, but not a contiguous one.
    pub fn is_scattered(object: &Bound<'py, PyAny>) -> bool {
        Self::is_offered_by(object) && Self::whole(object).is_err()
    }

    fn is_offered_by(object: &Bound<PyAny>) -> bool {
        // SAFETY: it only looks at the object's type.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    /// An element's code, as the `struct` module has it, and its size.
    pub fn format(&self) -> (&[u8], usize) {
        // SAFETY: a format is null or a string, which lasts while the buffer is held.
        let format = if self.0.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(self.0.format) } };
        (format.to_bytes(), self.0.itemsize as usize)
    }

    pub fn size(&self) -> usize {
        self.0.len as usize
    }

    pub fn addresses(&self) -> Range<usize> {
        self.0.buf.addr()..self.0.buf.addr() + self.size()
    }

    pub fn volatile(&self) -> Volatile<'_> {
        // SAFETY: the buffer is held and contiguous. A slice from `bytes` ends before anything here can write it.
        unsafe { Volatile::new(self.0.buf.cast(), self.size(), self.is_writable()) }
    }

    pub fn is_writable(&self) -> bool {
        self.0.readonly == 0
    }

    /// Use it before any Python code runs.
    pub fn bytes(&self) -> &[u8] {
        // An empty one may have no address.
        if self.0.len == 0 {
            return &[];
        }
        // SAFETY: the buffer is held and contiguous.
        unsafe { std::slice::from_raw_parts(self.0.buf.cast(), self.0.len as usize) }
    }
}

impl Drop for Source<'_> {
    fn drop(&mut self) {
        // SAFETY: the view is filled in, and the lifetime shows that the lock is held.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.0) };
    }
}
