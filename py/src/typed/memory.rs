//! A domain from one reset to the next, as Python's pointers see it.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::twins::Found;
use sfi_loader::{Error, Guest};

use super::owner::{Content, Owner};
use crate::cell::GilCell;
use crate::domain::Domain;
use crate::errors::{self, raise};
use crate::twins::{Access, Paging, Table, Twins};
use crate::{gil, greenlet};

#[pyclass(frozen, subclass, weakref, module = "sfi._native")]
pub struct Memory {
    /// None once it has ended.
    domain: GilCell<Option<Py<Domain>>>,
    /// Made when the first object is passed.
    twins: GilCell<Option<Py<Twins>>>,
    /// The same for all that stand for one domain between the same two resets.
    #[pyo3(get)]
    pub tenant: u64,
    #[pyo3(get)]
    pub base: u64,
    /// Stands for all that no other owner has.
    pub library: Py<Owner>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(py: Python, domain: Bound<Domain>) -> PyResult<Self> {
        let guest = greenlet::enter(&domain.get().shared)?;
        let (tenant, twins) = (guest.tenant(), Twins::of(py, guest.memory()));
        drop(guest);
        Ok(Self {
            tenant,
            base: domain.get().base,
            twins: GilCell::new(twins.map(Bound::unbind)),
            domain: GilCell::new(Some(domain.unbind())),
            library: Py::new(py, Owner::of(Content::Allocation, 0, 0))?,
        })
    }

    /// It fails after a reset.
    #[getter]
    fn domain<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Domain>> {
        self.enter(py, |_| Ok(()))?;
        self.domain.bound(py).ok_or_else(errors::stale)
    }

    /// Lets go of the objects that were passed and have died.
    fn sweep(&self, py: Python) -> PyResult<()> {
        // The collector runs on any thread, and entering a domain with threads would make that one of them.
        let twins = self.any_twins(py).filter(|twins| twins.get().is_private() && twins.get().table.is_free(py));
        let sweep = |table: &mut Table, memory: &mut sfi_loader::Memory| {
            table.sweep(memory);
            Ok(())
        };
        twins.map_or(Ok(()), |twins| twins.get().step(py, &mut Access::ByEntering, sweep))
    }

    fn end(&self, py: Python) {
        let _dropped_together = (self.domain.replace(py, None), self.twins.replace(py, None));
        self.library.get().__clear__();
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.domain.visit(&visit).and_then(|()| self.twins.visit(&visit)).and_then(|()| visit.call(&self.library))
    }

    fn __clear__(&self) {
        Python::attach(|py| self.end(py));
    }
}

impl Memory {
    pub fn has_ended(&self, py: Python) -> bool {
        self.domain.get(py).is_none()
    }

    /// For a `body` that does not run the module.
    #[inline(always)]
    pub fn enter<T>(&self, py: Python, body: impl FnOnce(&mut Guest) -> Result<T, Error>) -> PyResult<T> {
        let domain = self.domain.bound(py).ok_or_else(errors::stale)?;
        let mut guest = greenlet::enter(&domain.get().shared)?;
        let outcome = (guest.tenant() == self.tenant).then(|| body(&mut guest));
        drop(guest);
        // The pager knows better than the loader why it gave no page.
        let explain =
            |error| self.any_twins(py).and_then(|it| it.get().take_refusal(py)).unwrap_or_else(|| raise(error));
        outcome.ok_or_else(errors::stale)?.map_err(explain)
    }

    /// Reading a field takes half as long this way, as no error is passed along. None leaves it to [`enter`](Self::enter).
    #[inline(always)]
    pub fn peek(&self, py: Python, address: u64, size: u64) -> Option<u64> {
        let domain = self.domain.get(py);
        let guest = domain.as_ref()?.get().shared.enter_biased()?;
        guest.memory().peek(address, size as u32).filter(|_| guest.tenant() == self.tenant)
    }

    #[inline]
    pub fn any_twins<'py>(&self, py: Python<'py>) -> Option<Bound<'py, Twins>> {
        self.twins.bound(py)
    }

    #[inline(always)]
    pub fn twins<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Twins>> {
        self.any_twins(py).map_or_else(|| self.first_twins(py), Ok)
    }

    #[cold]
    fn first_twins<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Twins>> {
        let domain = self.domain(py)?;
        let Domain { shared, held, is_callee, .. } = domain.get();
        let made = Bound::new(py, Twins::new(shared, self.tenant, is_callee.clone()))?;
        let twins = self.enter(py, |guest| {
            Ok(Twins::of(py, guest.memory()).unwrap_or_else(|| {
                let pager = Arc::new(Paging(held.keep(made.clone().into_any().unbind()).object));
                guest.memory_mut().map_mut(|map| map.set_pager(pager));
                made.clone()
            }))
        })?;
        self.twins.replace(py, Some(twins.clone().unbind()));
        Ok(twins)
    }

    /// For a pointer from the library, if it leads to an object of Python's.
    #[inline(always)]
    pub fn owner_at(&self, py: Python, address: u64) -> PyResult<Option<Py<Owner>>> {
        let content = {
            let twins = self.twins.get(py);
            let Some(twins) = twins.as_ref().filter(|_| address >> 32 == self.base >> 32) else { return Ok(None) };
            match twins.get().table.get(py).at(address as u32) {
                Some(Found::Constant(handle)) => Some(Content::Constant(handle)),
                Some(Found::Twin(twin, handle)) => {
                    twin.original.0.object(py).map(|it| Content::Twin(handle, it.unbind()))
                }
                None => None,
            }
        };
        content.map(|content| Py::new(py, Owner::of(content, address, 0))).transpose()
    }
}

/// A library's hold on its domain, which follows resets. The subclass has `_new_memory`.
#[pyclass(frozen, subclass, weakref, module = "sfi._native")]
#[derive(Default)]
pub struct Attachment {
    domain: GilCell<Option<Py<Domain>>>,
    memory: GilCell<Option<Py<Memory>>>,
}

#[pymethods]
impl Attachment {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<PyAny>) -> Self {
        Self::default()
    }

    /// Ends the memory that it has had. With None it also lets the domain go.
    fn _attach(&self, py: Python, domain: Option<Py<Domain>>) -> PyResult<()> {
        let _old = self.domain.replace(py, domain);
        self.memory.replace(py, None).map_or(Ok(()), |memory| gil::call_method(memory.bind(py), "end", ()).map(drop))
    }

    #[getter]
    pub fn domain<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Domain>> {
        self.domain.bound(py).ok_or_else(errors::stale)
    }

    /// It may be from before a reset.
    #[getter]
    pub fn _last_memory<'py>(&self, py: Python<'py>) -> Option<Bound<'py, Memory>> {
        self.memory.bound(py)
    }

    #[getter]
    #[inline]
    pub fn memory<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, Memory>> {
        let (py, domain) = (this.py(), this.get().domain(this.py())?);
        let tenant = greenlet::enter(&domain.get().shared)?.tenant();
        let current = || this.get().memory.bound(py).filter(|memory| memory.get().tenant == tenant);
        if let Some(memory) = current() {
            return Ok(memory);
        }
        let made = gil::call_method(this, "_new_memory", ())?.cast_into::<Memory>()?;
        // Another thread may have been first.
        if let Some(memory) = current() {
            return Ok(memory);
        }
        if let Some(old) = this.get().memory.replace(py, Some(made.clone().unbind())) {
            gil::call_method(old.bind(py), "end", ())?;
        }
        Ok(made)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.domain.visit(&visit).and_then(|()| self.memory.visit(&visit))
    }

    fn __clear__(&self) {
        Python::attach(|py| (self.domain.replace(py, None), self.memory.replace(py, None)));
    }
}
