//! Plain built-in functions, because the interpreter calls those with the least ceremony.

use std::any::TypeId;
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use pyo3::exceptions::PySystemError;
use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::{PyClass, PyClassInitializer, ffi};

/// What becomes the `__self__` of a built-in function.
pub trait Callable: PyClass<Frozen = True> + Sync + Into<PyClassInitializer<Self>> {
    /// It must have been made for this type.
    fn definition(&self) -> &Definition;

    fn call<'py>(&self, py: Python<'py>, arguments: &[Bound<'py, PyAny>]) -> PyResult<Bound<'py, PyAny>>;
}

/// A built-in function's name and help.
pub struct Definition {
    method: ffi::PyMethodDef,
    kind: TypeId,
    _texts: [CString; 2],
}

// SAFETY: its pointers lead to its own texts, which nothing changes.
unsafe impl Send for Definition {}
// SAFETY: nothing changes it.
unsafe impl Sync for Definition {}

impl Definition {
    pub fn new<T: Callable>(name: &str, help: &str) -> Self {
        let texts = [name, help].map(|text| CString::new(text).unwrap_or_default());
        let method = ffi::PyMethodDef {
            ml_name: texts[0].as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunctionFast: call::<T> },
            ml_flags: ffi::METH_FASTCALL,
            ml_doc: texts[1].as_ptr(),
        };
        Self { method, kind: TypeId::of::<T>(), _texts: texts }
    }
}

pub fn new<T: Callable>(py: Python<'_>, callable: T) -> PyResult<Bound<'_, PyAny>> {
    let this = Bound::new(py, callable)?;
    let definition = this.get().definition();
    assert_eq!(definition.kind, TypeId::of::<T>());
    // SAFETY: Python only reads the definition, which lives in the object that the function keeps alive. The result is
    // a new reference or an error.
    unsafe {
        let builtin =
            ffi::PyCFunction_NewEx(ptr::from_ref(&definition.method).cast_mut(), this.as_ptr(), ptr::null_mut());
        Bound::from_owned_ptr_or_err(py, builtin)
    }
}

unsafe extern "C" fn call<T: Callable>(
    this: *mut ffi::PyObject,
    arguments: *mut *mut ffi::PyObject,
    count: ffi::Py_ssize_t,
) -> *mut ffi::PyObject {
    // SAFETY: Python holds the lock, and passes what `new` gave it and `count` borrowed objects.
    // A `Bound` is laid out as a pointer.
    let body = || unsafe {
        let py = Python::assume_attached();
        let arguments = if count == 0 { &[] } else { std::slice::from_raw_parts(arguments.cast(), count as usize) };
        Borrowed::from_ptr(py, this).cast_unchecked::<T>().get().call(py, arguments).map(Bound::into_ptr)
    };
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let outcome = outcome.unwrap_or_else(|_| Err(PySystemError::new_err("the loader panicked")));
    outcome.unwrap_or_else(|error| {
        Python::attach(|py| error.restore(py));
        ptr::null_mut()
    })
}

/// The common case, with no exception to make and discard.
#[inline(always)]
pub fn small_integer(value: &Bound<PyAny>) -> Option<i64> {
    let mut overflow = 1;
    // SAFETY: the lock is held, and an exact `int` raises nothing.
    let small = unsafe {
        match ffi::PyLong_CheckExact(value.as_ptr()) {
            0 => 0,
            _ => ffi::PyLong_AsLongAndOverflow(value.as_ptr(), &mut overflow),
        }
    };
    (overflow == 0).then_some(small)
}

#[inline(always)]
pub fn integer(value: &Bound<PyAny>) -> PyResult<i128> {
    small_integer(value).map_or_else(|| Python::attach(|_| value.extract()), |small| Ok(small.into()))
}
