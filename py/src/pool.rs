//! The base class of `sfi.Pool`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{Config, Error, SharedDomain};

use crate::errors::raise;
use crate::host::{Callable, Held};
use crate::module::Module;
use crate::options::Options;
use crate::{gil, greenlet};

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Pool {
    /// None once it is closed.
    open: Mutex<Option<(sfi_loader::Pool, Arc<Config>)>>,
    held: Held,
}

/// Stands, for the garbage collector, for what one key has bound. The pool has it for as long as the key keeps its domain.
#[pyclass(frozen, module = "sfi._native")]
#[derive(Default)]
pub struct Tenant(pub Arc<Held>);

#[pymethods]
impl Tenant {
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.0.traverse(&visit)
    }

    fn __clear__(&self) {
        self.0.forget_wrappers();
    }
}

impl Pool {
    fn open(&self) -> PyResult<(sfi_loader::Pool, Arc<Config>)> {
        let open = locked(&self.open).clone();
        open.ok_or_else(|| raise(Error::Invalid("the pool has been closed".into())))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.__clear__();
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python, limit: usize, is_exclusive: bool, options: Options) -> PyResult<Self> {
        let held = Held::default();
        let config = Arc::new(options.into_config(py, &held)?);
        let pool = if is_exclusive { sfi_loader::Pool::exclusive(limit) } else { sfi_loader::Pool::new(limit) };
        Ok(Self { open: Mutex::new(Some((pool, config))), held })
    }

    fn _get(this: Bound<Self>, module: &Module, origin: &[u8]) -> PyResult<Lease> {
        let (pool, config) = this.get().open()?;
        greenlet::identify();
        let lease = gil::without(this.py(), || pool.get(&module.0, origin, &config)).map_err(raise)?;
        let new = Py::new(this.py(), Tenant::default())?.into_any();
        let kept: &Callable = (lease.attachment(|| Arc::new(this.get().held.keep(new))).downcast_ref())
            .expect("only this attaches anything");
        let tenant = kept.object.bind(this.py()).cast::<Tenant>()?.clone().unbind();
        Ok(Lease { lease: Mutex::new(Some(lease)), tenant, pool: this.unbind() })
    }

    fn _evict(&self, py: Python, module: &Module, origin: &[u8]) -> PyResult<bool> {
        let (pool, _) = self.open()?;
        Ok(gil::without(py, || pool.evict(&module.0, origin)))
    }

    fn __len__(&self) -> usize {
        locked(&self.open).as_ref().map_or(0, |(pool, _)| pool.len())
    }

    /// Frees each domain, as soon as nothing refers to it.
    fn close(&self, py: Python) {
        let open = locked(&self.open).take();
        gil::without(py, || drop(open));
        self.held.forget_wrappers();
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.held.traverse(&visit)
    }

    fn __clear__(&self) {
        if gil::is_ending() {
            // Its domains' threads may be parked for good in a host function.
            return std::mem::forget(locked(&self.open).take());
        }
        Python::attach(|py| self.close(py));
    }
}

#[pyclass(frozen, module = "sfi._native")]
pub struct Lease {
    lease: Mutex<Option<sfi_loader::Lease>>,
    pub tenant: Py<Tenant>,
    pub pool: Py<Pool>,
}

impl Lease {
    pub fn domain(&self) -> PyResult<Arc<SharedDomain>> {
        let domain = locked(&self.lease).as_deref().cloned();
        domain.ok_or_else(|| raise(Error::Closed))
    }
}

#[pymethods]
impl Lease {
    fn release(&self, py: Python) {
        let lease = locked(&self.lease).take();
        gil::without(py, || drop(lease));
    }
}
