//! The base class of `sfi.Pool`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::{Config, Error, SharedDomain};

use crate::errors::raise;
use crate::host::{Held, lock};
use crate::module::Module;
use crate::options::Options;

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Pool {
    /// None once it is closed.
    open: Mutex<Option<(sfi_loader::Pool, Arc<Config>)>>,
    held: Held,
    /// By a domain's base, its origin and what that has bound, which lasts from one lease to the next.
    tenants: Mutex<HashMap<u64, Tenant>>,
}

type Tenant = (Vec<u8>, Arc<Held>);

impl Pool {
    fn open(&self) -> PyResult<(sfi_loader::Pool, Arc<Config>)> {
        let open = lock(&self.open).clone();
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
    fn new(py: Python, limit: usize, options: Options) -> PyResult<Self> {
        let held = Held::default();
        let config = Arc::new(options.into_config(py, &held)?);
        Ok(Self { open: Mutex::new(Some((sfi_loader::Pool::new(limit), config))), held, tenants: Mutex::default() })
    }

    fn _get(this: Bound<Self>, module: &Module, origin: &[u8]) -> PyResult<Lease> {
        let (pool, config) = this.get().open()?;
        let lease = this.py().detach(|| pool.get(&module.0, origin, &config)).map_err(raise)?;
        let mut tenants = lock(&this.get().tenants);
        let known = tenants.get(&lease.base()).filter(|(last, _)| last == origin);
        let held = known.map(|(_, held)| held.clone()).unwrap_or_default();
        // Its destructors are Python code, so it goes after the lock.
        let _last = tenants.insert(lease.base(), (origin.into(), held.clone()));
        drop(tenants);
        Ok(Lease { lease: Mutex::new(Some(lease)), held, pool: this.unbind() })
    }

    fn _evict(&self, py: Python, module: &Module, origin: &[u8]) -> PyResult<bool> {
        let (pool, _) = self.open()?;
        Ok(py.detach(|| pool.evict(&module.0, origin)))
    }

    fn __len__(&self) -> usize {
        lock(&self.open).as_ref().map_or(0, |(pool, _)| pool.len())
    }

    /// Frees each domain, as soon as nothing refers to it.
    fn close(&self, py: Python) {
        let open = lock(&self.open).take();
        py.detach(|| drop(open));
        self.held.forget_wrappers();
        let tenants = std::mem::take(&mut *lock(&self.tenants));
        drop(tenants);
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        lock(&self.tenants).values().try_for_each(|(_, held)| held.traverse(&visit))?;
        self.held.traverse(&visit)
    }

    fn __clear__(&self) {
        if crate::gil::is_ending() {
            // Its domains' threads may be parked for good in a host function.
            return std::mem::forget(lock(&self.open).take());
        }
        Python::attach(|py| self.close(py));
    }
}

#[pyclass(frozen, module = "sfi._native")]
pub struct Lease {
    lease: Mutex<Option<sfi_loader::Lease>>,
    pub held: Arc<Held>,
    pub pool: Py<Pool>,
}

impl Lease {
    pub fn domain(&self) -> PyResult<Arc<SharedDomain>> {
        lock(&self.lease).as_deref().cloned().ok_or_else(|| raise(Error::Closed))
    }
}

#[pymethods]
impl Lease {
    fn release(&self, py: Python) {
        let lease = lock(&self.lease).take();
        py.detach(|| drop(lease));
    }
}
