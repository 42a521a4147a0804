//! Telling whether an object has died, where it can have no weak reference.

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use sfi_loader::twins::Mortal;

use crate::cell::GilCell;

/// How many of each object's references are holds. Otherwise two domains would keep it alive for each other.
static COUNTS: GilCell<FxHashMap<usize, isize>> = GilCell::new(FxHashMap::with_hasher(FxBuildHasher));

/// A reference that does not count as keeping its object alive.
pub struct Hold {
    pub object: Py<PyAny>,
    is_counted: bool,
}

pub fn identity<T>(object: &Bound<T>) -> usize {
    object.as_ptr().addr()
}

impl Hold {
    pub fn new(object: &Bound<PyAny>) -> Self {
        let mut hold = Self::uncounted(object);
        hold.count(object.py());
        hold
    }

    /// It is counted only if it is found alive, which most temporaries never are.
    #[inline]
    pub fn uncounted(object: &Bound<PyAny>) -> Self {
        Self { object: object.clone().unbind(), is_counted: false }
    }

    fn count(&mut self, py: Python) {
        *COUNTS.get_mut(py).entry(identity(self.object.bind(py))).or_default() += 1;
        self.is_counted = true;
    }

    #[allow(unsafe_code)]
    fn references(&self, _: Python) -> isize {
        // SAFETY: the object is alive, and the interpreter's lock is held.
        unsafe { pyo3::ffi::Py_REFCNT(self.object.as_ptr()) }
    }

    /// None if only holds are left.
    pub fn get<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let holds = COUNTS.get(py).get(&identity(self.object.bind(py))).copied().unwrap_or(1);
        (self.references(py) > holds).then(|| self.object.bind(py).clone())
    }
}

impl Mortal for Hold {
    fn is_alive(&mut self) -> bool {
        Python::attach(|py| {
            if self.references(py) == 1 {
                return false;
            }
            if !self.is_counted {
                self.count(py);
            }
            self.get(py).is_some()
        })
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted {
            Python::attach(|py| {
                let (mut counts, key) = (COUNTS.get_mut(py), identity(self.object.bind(py)));
                match counts.get_mut(&key) {
                    Some(count @ 2..) => *count -= 1,
                    _ => _ = counts.remove(&key),
                }
            });
        }
    }
}
