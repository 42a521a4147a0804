//! What keeps the memory behind a pointer alive.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;
use sfi_loader::twins::Handle;

use crate::cell::GilCell;

pub enum Content {
    /// Memory of the domain's own.
    Allocation,
    /// A value on the host's side, where the domain cannot change it. Its addresses start at zero.
    Copy(Py<PyByteArray>),
    Constant(Handle),
    /// With its original.
    Twin(Handle, Py<PyAny>),
}

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Owner {
    #[pyo3(get)]
    pub address: u64,
    size: u64,
    pub content: Content,
    pub is_freed: AtomicBool,
    /// What the pointers in it lead to, by the address of the pointer.
    kept: GilCell<FxHashMap<u64, Py<Owner>>>,
}

impl Owner {
    pub fn of(content: Content, address: u64, size: u64) -> Self {
        Self { address, size, content, is_freed: false.into(), kept: GilCell::default() }
    }

    /// A pointer may be just past the end.
    #[inline]
    pub fn holds(&self, address: u64) -> bool {
        match &self.content {
            Content::Allocation => address.wrapping_sub(self.address) <= self.size,
            Content::Copy(_) => false,
            Content::Constant(handle) | Content::Twin(handle, _) => {
                address >> 32 == self.address >> 32 && handle.contains(address as u32)
            }
        }
    }

    #[inline(always)]
    pub fn kept_at(&self, py: Python, address: u64) -> Option<Py<Owner>> {
        self.kept.get(py).get(&address).map(|owner| owner.clone_ref(py))
    }
}

#[pymethods]
impl Owner {
    #[new]
    fn new(address: u64, size: u64) -> Self {
        Self::of(Content::Allocation, address, size)
    }

    fn mark_freed(&self) {
        self.is_freed.store(true, Relaxed);
    }

    /// The bytes of a value on the host's side.
    #[getter]
    fn data(&self) -> Option<&Py<PyByteArray>> {
        if let Content::Copy(data) = &self.content { Some(data) } else { None }
    }

    /// The object that it is a twin of.
    #[getter]
    fn original(&self) -> Option<&Py<PyAny>> {
        if let Content::Twin(_, original) = &self.content { Some(original) } else { None }
    }

    #[getter]
    fn kept(&self, py: Python) -> Vec<(u64, Py<Owner>)> {
        self.kept.get(py).iter().map(|(&address, owner)| (address, owner.clone_ref(py))).collect()
    }

    pub fn keep(&self, py: Python, address: u64, owner: Option<Py<Owner>>) {
        let mut kept = self.kept.get_mut(py);
        let _dropped_after_the_borrow = match owner {
            Some(owner) => kept.insert(address, owner),
            None => kept.remove(&address),
        };
        drop(kept);
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        if let Content::Twin(_, original) = &self.content {
            visit.call(original)?;
        }
        self.kept.traverse(&visit, |kept| kept.values().try_for_each(|owner| visit.call(owner)))
    }

    pub fn __clear__(&self) {
        Python::attach(|py| self.kept.replace(py, FxHashMap::default()));
    }
}
