//! The attributes that calls use. PyO3's `intern!` takes a lock at first, which the child of a fork could find held.

use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::cell::GilOnce;

pub struct Names {
    pub base: Py<PyString>,
    pub obj: Py<PyString>,
    pub origin: Py<PyString>,
    pub text: Py<PyString>,
}

static NAMES: GilOnce<Names> = GilOnce::new();

pub fn prepare(py: Python) {
    let [base, obj, origin, text] = ["base", "obj", "_sfi_origin", "Text"].map(|it| PyString::intern(py, it).unbind());
    NAMES.set(py, Names { base, obj, origin, text });
}

pub fn names(py: Python) -> &'static Names {
    NAMES.get(py).expect("the import of this module has made them")
}
