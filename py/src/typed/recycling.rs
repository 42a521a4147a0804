//! Making and freeing pointers quickly. Following one costs little else, and Python's own way takes three times as long.
//!
//! An object that dies gives up its content and goes on a short list. The next of any class that adds nothing to the
//! same base takes its place, as the interpreter does for its own floats and tuples.

use std::cell::UnsafeCell;
use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::types::PyType;
use pyo3::{PyClass, ffi};

use crate::cell::GilCell;

const MOST_SPARES: usize = 32;

/// What a class holds, if it has been given anything. That stays as it is until the object dies.
pub struct Content<T>(UnsafeCell<Option<T>>);

// SAFETY: it is written only while nobody else has its object.
unsafe impl<T: Send + Sync> Sync for Content<T> {}

impl<T> Content<T> {
    pub const fn empty() -> Self {
        Self(UnsafeCell::new(None))
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: it is written only while nobody else has its object.
        unsafe { &*self.0.get() }.as_ref()
    }
}

/// Dead objects of the base's layout.
pub struct Spares(GilCell<Vec<Spare>>);

struct Spare(NonNull<ffi::PyObject>);

// SAFETY: nothing else refers to it.
unsafe impl Send for Spare {}

impl Spares {
    pub const fn new() -> Self {
        Self(GilCell::new(Vec::new()))
    }
}

/// A base class with nothing to drop but its content.
pub trait Recycled: PyClass<Frozen = True> + Sync {
    type Value;

    fn content(&self) -> &Content<Self::Value>;

    fn spares() -> &'static Spares;

    /// PyO3 may not know that this thread has the lock, so this is how to drop the value at once.
    fn release(value: Self::Value, py: Python);
}

/// Has a subclass's objects recycled.
fn adopt<T: Recycled>(class: &Bound<PyType>) -> PyResult<()> {
    let (base, own) = (T::type_object_raw(class.py()), class.as_type_ptr());
    // SAFETY: both are live classes, and the lock is held. The checks leave the class's objects no state but the base's.
    unsafe {
        let adds_nothing = (*own).tp_basicsize == (*base).tp_basicsize
            && ((*own).tp_dictoffset, (*own).tp_weaklistoffset) == (0, 0)
            && (*own).tp_finalize.is_none();
        if own == base || !class.is_subclass_of::<T>()? || !adds_nothing {
            return Err(PyTypeError::new_err("it must be a subclass with empty `__slots__`"));
        }
        (*own).tp_dealloc = Some(recycle::<T>);
    }
    Ok(())
}

/// # Safety
///
/// The class must be alive.
#[inline(always)]
unsafe fn is_adopted<T: Recycled>(class: *mut ffi::PyTypeObject) -> bool {
    // SAFETY: the caller vouches for the class.
    unsafe { (*class).tp_dealloc.is_some_and(|own| own as *const () == recycle::<T> as *const ()) }
}

#[inline(always)]
pub fn make<'py, T: Recycled>(class: &Bound<'py, PyType>, value: T::Value) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the class is alive. A spare has the layout of any class that is adopted, with a `T` that is empty, and nobody
    // else has it.
    unsafe {
        let object = loop {
            match is_adopted::<T>(class.as_type_ptr()).then(|| T::spares().0.get_mut(class.py()).pop()) {
                Some(Some(Spare(object))) => break object.as_ptr(),
                _ => add_spare::<T>(class)?,
            }
        };
        let made = Bound::from_owned_ptr(class.py(), ffi::PyObject_Init(object, class.as_type_ptr()));
        made.cast_unchecked::<T>().get().content().0.get().write(Some(value));
        ffi::PyObject_GC_Track(object.cast());
        Ok(made)
    }
}

#[cold]
fn add_spare<T: Recycled>(class: &Bound<PyType>) -> PyResult<()> {
    adopt::<T>(class)?;
    class.call0().map(drop)
}

#[inline(never)]
unsafe extern "C" fn recycle<T: Recycled>(object: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the lock held, for an object of a subclass of `T` that nobody has any more.
    unsafe {
        let (py, class) = (Python::assume_attached(), ffi::Py_TYPE(object));
        // An object of a further subclass may be larger.
        if !is_adopted::<T>(class) || T::spares().0.get(py).len() >= MOST_SPARES {
            return (*T::type_object_raw(py)).tp_dealloc.map_or((), |free| free(object));
        }
        ffi::PyObject_GC_UnTrack(object.cast());
        let value = (*Borrowed::from_ptr(py, object).cast_unchecked::<T>().get().content().0.get()).take();
        T::spares().0.get_mut(py).push(Spare(NonNull::new_unchecked(object)));
        value.into_iter().for_each(|value| T::release(value, py));
        ffi::Py_DECREF(class.cast());
    }
}
