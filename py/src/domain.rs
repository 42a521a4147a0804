//! The base class of `sfi.Domain`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::{Arguments, Canceller, Error, Guest, SharedDomain};

use crate::buffer::{Mapped, Source, read, string};
use crate::errors::raise;
use crate::host::{Described, Held};
use crate::module::Module;
use crate::options::{Options, duplicate};
use crate::pool::{Lease, Pool, Tenant};
use crate::region::{Region, grant};
use crate::values::{Word, integers, vector_bytes, vectors};
use crate::wrapper::Chosen;
use crate::{function, gil, greenlet, twins};

/// Runs a program module to its end, and returns its exit status.
#[pyfunction]
pub fn run(py: Python, module: &Module, options: Options) -> PyResult<u8> {
    let config = options.into_config(py, &Held::default())?;
    greenlet::identify();
    gil::without(py, || sfi_loader::Domain::run(&module.0, &config)).map_err(raise)
}

/// An export's name, or a function pointer.
#[derive(FromPyObject)]
pub enum Target {
    Name(String),
    Pointer(Word),
}

#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Domain {
    pub shared: Arc<SharedDomain>,
    /// None only if another lease's call was in the domain when this was made.
    canceller: Option<Canceller>,
    pub held: Arc<Held>,
    /// Whether another domain has been given a link to it.
    pub is_callee: Arc<AtomicBool>,
    /// If the domain is a pool's, it outlives this object.
    pool: Option<(Py<Pool>, Py<Tenant>)>,
    /// The domain's first address.
    #[pyo3(get)]
    pub base: u64,
    /// It is dropped after `shared`.
    _last: LastReference,
}

/// One of a domain's own threads cannot close it, so there it is the last reference that waits for the others. They may
/// need the interpreter first.
struct LastReference(Option<Arc<SharedDomain>>);

impl Drop for LastReference {
    fn drop(&mut self) {
        let has_own_threads = |shared: &Arc<SharedDomain>| shared.module().image().has_threads() && !shared.is_closed();
        if let Some(shared) = self.0.take().filter(has_own_threads).filter(|_| !gil::is_ending()) {
            Python::attach(|py| gil::without(py, || drop(shared)));
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.__clear__();
    }
}

impl Domain {
    fn with<T>(&self, body: impl FnOnce(&mut Guest) -> Result<T, Error>) -> PyResult<T> {
        let mut guest = greenlet::enter(&self.shared)?;
        let outcome = body(&mut guest);
        drop(guest);
        outcome.map_err(raise)
    }

    /// For a `body` that uses memory. If that is a twin's, it must be in step with its object before and after.
    fn at<T>(&self, py: Python, address: Word, body: impl FnOnce(&mut Guest) -> Result<T, Error>) -> PyResult<T> {
        match self.with(|guest| Ok(guest.memory().is_in_arena(address.0)))? {
            true => twins::around_call(py, &self.shared, body),
            false => self.with(body),
        }
    }

    /// For a `body` that runs the domain, though probably not for long.
    pub fn run<T>(&self, py: Python, body: impl FnOnce(&mut Guest) -> Result<T, Error>) -> PyResult<T> {
        twins::around_call(py, &self.shared, |guest| gil::hold(py, || body(guest)).0)
    }

    /// For a new link. From now on no twin stays open after a call.
    pub fn as_callee(&self, py: Python) -> PyResult<&Arc<SharedDomain>> {
        self.is_callee.store(true, Relaxed);
        greenlet::identify();
        // If a call is in progress, its end sees to them.
        if self.shared.enter().is_ok_and(|guest| guest.memory().has_open_pages()) {
            self.run(py, |_| Ok(()))?;
        }
        Ok(&self.shared)
    }

    /// For what waits until the domain's own threads have ended, which may need the interpreter first.
    fn joining(&self, py: Python, body: fn(&SharedDomain) -> Result<(), Error>) -> PyResult<()> {
        let (shared, has_threads) = (&*self.shared, self.shared.module().image().has_threads());
        greenlet::identify();
        greenlet::abandon_dead(shared);
        let outcome = if has_threads { gil::without(py, || body(shared)) } else { gil::hold(py, || body(shared)).0 };
        outcome.map_err(raise)
    }

    fn end(&self, py: Python, how: fn(&SharedDomain) -> Result<(), Error>) -> PyResult<()> {
        let outcome = self.joining(py, how);
        if self.shared.is_closed() {
            self.held.forget_wrappers();
        }
        outcome
    }

    pub fn find(&self, target: Target) -> PyResult<sfi_loader::Function> {
        let module = self.shared.module();
        let found = match target {
            Target::Name(name) => module.function(&name),
            Target::Pointer(pointer) => module.function_at(pointer.0),
        };
        found.map_err(raise)
    }
}

#[pymethods]
impl Domain {
    /// It is not started until the first `reset`.
    #[new]
    fn new(py: Python, origin: &Bound<PyAny>) -> PyResult<Self> {
        let (shared, held, pool) = match origin.cast::<Lease>() {
            Ok(lease) => {
                let Lease { pool, tenant, .. } = lease.get();
                (lease.get().domain()?, tenant.get().0.clone(), Some((pool.clone_ref(py), tenant.clone_ref(py))))
            }
            Err(_) => {
                let ((module, options), held) = (origin.extract::<(Bound<Module>, Options)>()?, Arc::default());
                let domain = sfi_loader::Domain::unstarted(&module.get().0, &options.into_config(py, &held)?);
                (Arc::new(SharedDomain::new(domain.map_err(raise)?)), held, None)
            }
        };
        let canceller = shared.enter().map(|mut guest| guest.canceller()).ok();
        let _last = LastReference(pool.is_none().then(|| shared.clone()));
        Ok(Self { canceller, base: shared.base(), shared, held, is_callee: Arc::default(), pool, _last })
    }

    /// What errors call the domain.
    #[getter]
    fn name(&self) -> &str {
        self.shared.name()
    }

    #[getter]
    fn module(&self) -> Module {
        Module(self.shared.module().clone())
    }

    /// The last few system calls that it was refused, oldest first, each with the reason.
    #[getter]
    fn refusals(&self) -> PyResult<Vec<String>> {
        self.with(|guest| Ok(guest.refusals()))
    }

    fn _set_deadline(&self, seconds: f64) -> PyResult<()> {
        self.with(|guest| sfi_loader::deadline_after(seconds).map(|deadline| guest.set_deadline(deadline)))
    }

    /// How many threads it has, the host's included.
    #[getter]
    fn thread_count(&self) -> PyResult<usize> {
        self.with(|guest| Ok(guest.thread_count()))
    }

    /// Returns a callable for an export's name, or for a function pointer from the domain.
    #[pyo3(signature = (target, *, returns = "i64", takes = None))]
    fn function<'py>(
        this: Bound<'py, Self>,
        target: Target,
        returns: &str,
        takes: Option<Vec<String>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let found = this.get().find(target)?;
        function::new(this, found, returns, takes)
    }

    fn _call_with(
        &self,
        py: Python,
        target: Target,
        integer: Vec<Word>,
        sse: &[u8],
        stack: &[u8],
        x87_count: usize,
    ) -> PyResult<([u64; 2], Vec<u8>, Vec<u8>)> {
        let (function, integer, (sse, sse_count)) = (self.find(target)?, integers(&integer)?, vectors(sse)?);
        let arguments = Arguments { integer, sse, sse_count };
        let results = twins::around_call(py, &self.shared, |guest| {
            gil::without(py, || guest.call_with(function, &arguments, stack, x87_count))
        })?;
        Ok((results.integer, vector_bytes(&results.sse), vector_bytes(&results.x87[..x87_count])))
    }

    fn _add_callback(&self, callable: Described) -> PyResult<u64> {
        self.with(|guest| guest.add_callback(self.held.bind(callable)))
    }

    /// Takes back a pointer from `add_callback`. Calling it is then a fault.
    fn remove_callback(&self, pointer: Word) -> PyResult<()> {
        self.with(|guest| guest.remove_callback(pointer.0))
    }

    fn _rebind(&self, import: &str, to: Described) -> PyResult<()> {
        self.with(|guest| guest.rebind(import, self.held.bind(to)))
    }

    fn _wrap(&self, wrapper: &Bound<PyAny>, chosen: Chosen) -> PyResult<()> {
        let all = chosen.entries(self.shared.module()).map_err(raise)?;
        let mut guest = greenlet::enter(&self.shared)?;
        let wrapper = self.held.wrapper(wrapper)?;
        all.into_iter().try_for_each(|entries| guest.wrap(entries, wrapper.clone())).map_err(raise)
    }

    /// Takes a wrapper off every entry, and says whether it was on any.
    fn unwrap(&self, wrapper: &Bound<PyAny>) -> PyResult<bool> {
        let Some(wrapper) = self.held.find_wrapper(wrapper)? else { return Ok(false) };
        self.with(|guest| Ok(guest.unwrap(&wrapper))).inspect(|_| self.held.forget_wrapper(&wrapper))
    }

    fn _share(&self, region: &Region, writable: bool) -> PyResult<u64> {
        self.with(|guest| guest.share(&region.0, grant(writable)))
    }

    /// Takes a region out of the domain.
    fn unshare(&self, region: &Region) -> PyResult<()> {
        self.with(|guest| guest.unshare(&region.0))
    }

    fn _lend<'py>(
        &self,
        region: &Region,
        bytes: (usize, usize),
        writable: bool,
        body: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let call = |guest: &mut Guest, address| SharedDomain::lend(guest, || gil::call(body, (address,)));
        self.with(|guest| guest.lend(&region.0, bytes.0..bytes.1, grant(writable), call))?
    }

    fn _add_file(&self, py: Python, name: PathBuf, descriptor: i32) -> PyResult<u32> {
        let file = duplicate(py, descriptor)?;
        self.with(|guest| guest.add_file(name, file))
    }

    /// Like `add_file`, for a copy of a contiguous buffer, as a file that can only be read.
    fn add_bytes(&self, name: PathBuf, data: Source) -> PyResult<u32> {
        self.with(|guest| guest.add_bytes(name, data.bytes()))
    }

    /// Takes a given file back, with every descriptor that the module has of it, and says whether there was one.
    fn remove_file(&self, name: PathBuf) -> PyResult<bool> {
        self.with(|guest| Ok(guest.remove_file(name)))
    }

    /// Returns the address of an exported variable.
    fn variable(&self, name: &str) -> PyResult<u64> {
        self.with(|guest| guest.variable(name))
    }

    /// Calls the module's `malloc`.
    fn allocate(&self, py: Python, size: usize) -> PyResult<u64> {
        self.with(|guest| gil::hold(py, || guest.allocate(size)).0)
    }

    /// Calls the module's `free`.
    fn free(&self, py: Python, address: Word) -> PyResult<()> {
        self.with(|guest| gil::hold(py, || guest.free(address.0)).0)
    }

    /// Writes out what the module's C library has buffered.
    fn flush(&self, py: Python) -> PyResult<()> {
        self.run(py, Guest::flush)
    }

    /// Adds to a profile what an instrumented module has counted since it was last started or saved.
    fn save_profile(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.run(py, |guest| sfi_loader::save_profile(guest, path))
    }

    /// Copies bytes out of the domain.
    fn read<'py>(&self, py: Python<'py>, address: Word, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.at(py, address, |guest| read(py, guest.memory(), address.0, size))
    }

    /// Copies out a C string, which must end within `limit` bytes.
    #[pyo3(signature = (address, limit = usize::MAX))]
    fn read_string<'py>(&self, py: Python<'py>, address: Word, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.at(py, address, |guest| string(py, guest.memory(), address.0, limit))
    }

    /// Copies a contiguous buffer into the domain.
    fn write(&self, py: Python, address: Word, data: Source) -> PyResult<()> {
        self.at(py, address, |guest| guest.memory_mut().write(address.0, data.bytes()))
    }

    /// Returns writable memory of the domain with no copy. It stays mapped while the view lives.
    ///
    /// Any thread may read and write it at any time.
    fn view<'py>(&self, py: Python<'py>, address: Word, size: usize) -> PyResult<Bound<'py, PyMemoryView>> {
        let pinned = self.with(|guest| guest.memory_mut().pin(address.0, size))?;
        Mapped::Domain(pinned).into_view(py)
    }

    #[getter]
    fn needs_reset(&self) -> PyResult<bool> {
        self.with(|guest| Ok(guest.needs_reset()))
    }

    /// Returns the domain to its just-started state.
    fn reset(&self, py: Python) -> PyResult<()> {
        self.joining(py, SharedDomain::reset)
    }

    /// Ends the call in progress, from any thread, and says whether there was one.
    fn cancel(&self) -> PyResult<bool> {
        self.canceller.as_ref().map(Canceller::cancel).ok_or_else(|| raise(Error::Busy))
    }

    /// Flushes a healthy domain's streams, and frees it now. If output is lost, it raises afterwards.
    fn close(&self, py: Python) -> PyResult<()> {
        self.end(py, SharedDomain::close)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        match &self.pool {
            Some((pool, tenant)) => visit.call(pool).and_then(|()| visit.call(tenant)),
            None => self.held.traverse(&visit),
        }
    }

    fn __clear__(&self) {
        // It cannot be busy, as a call would keep it reachable.
        match self.pool {
            Some(_) => {}
            // Its threads may be parked for good in a host function, so they cannot be waited for.
            None if gil::is_ending() && self.shared.module().image().has_threads() => {
                std::mem::forget(self.shared.clone())
            }
            None => _ = Python::attach(|py| self.end(py, SharedDomain::discard)),
        }
    }
}
