//! State that the interpreter's lock guards.
//!
//! It is quicker than a mutex, and no fork can find it locked. Python code can let that lock go, and any allocation or
//! drop of an object can run Python code, so neither may happen during a borrow.

use std::cell::{OnceCell, Ref, RefCell, RefMut};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

#[derive(Default)]
pub struct GilCell<T>(RefCell<T>);

// SAFETY: each way in needs the interpreter's lock, and this module is not built for an interpreter that has none.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    pub fn get<'a>(&'a self, _: Python<'a>) -> Ref<'a, T> {
        self.0.borrow()
    }

    #[inline]
    pub fn get_mut<'a>(&'a self, _: Python<'a>) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }

    pub fn is_free(&self, _: Python) -> bool {
        self.0.try_borrow_mut().is_ok()
    }

    /// The caller drops the old value, after the borrow.
    pub fn replace(&self, _: Python, value: T) -> T {
        self.0.replace(value)
    }

    pub fn traverse(
        &self,
        _: &PyVisit,
        body: impl FnOnce(&T) -> Result<(), PyTraverseError>,
    ) -> Result<(), PyTraverseError> {
        self.0.try_borrow().map_or(Ok(()), |value| body(&value))
    }
}

impl<T> GilCell<Option<Py<T>>> {
    #[inline]
    pub fn bound<'py>(&self, py: Python<'py>) -> Option<Bound<'py, T>> {
        self.get(py).as_ref().map(|object| object.bind(py).clone())
    }

    pub fn visit(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        self.traverse(visit, |object| visit.call(object))
    }
}

/// The same for a value that is set once.
pub struct GilOnce<T>(OnceCell<T>);

// SAFETY: each way in needs the interpreter's lock, and what it gives out can be shared.
unsafe impl<T: Send + Sync> Sync for GilOnce<T> {}

impl<T> GilOnce<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    #[inline]
    pub fn get(&self, _: Python) -> Option<&T> {
        self.0.get()
    }

    #[inline]
    pub fn set(&self, _: Python, value: T) {
        let _ = self.0.set(value);
    }
}
