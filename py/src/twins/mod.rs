//! Keeping a domain's twins in step with Python's objects, whenever control passes between the two.
//!
//! `sfi_loader::twins` has the design, and does all that needs no Python. Getting at an object's bytes can run Python code,
//! so it is always done between that table's steps, never during one.

mod calls;
mod pager;

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

pub use calls::{around_call, around_callback};
pub use pager::Paging;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::twins::{Handle, Key, Misuse, Mortal, Placement};
use sfi_loader::{Error, Memory, SharedDomain, Volatile};
use smallvec::SmallVec;

use crate::buffer::Source;
use crate::cell::GilCell;
use crate::errors::{self, raise};
use crate::greenlet;
use crate::hold::Hold;

pub const FREED: &str = "been freed";
const ALL: Range<usize> = 0..usize::MAX;
pub const RESIZED: &str = "changed its size";

/// What a twin stands for.
pub trait Original: Any + Send + Sync {
    /// None once it has died.
    fn object<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>>;

    /// Otherwise its fate, such as [`FREED`].
    fn bytes<'py>(&self, py: Python<'py>) -> Result<Lent<'py>, &'static str>;

    /// For an object whose bytes are only an image of it: makes these again.
    fn encode(&self, _: Python, _: &mut Access, _bytes: Range<usize>) -> PyResult<()> {
        Ok(())
    }

    /// For the same, after those bytes have been written to.
    fn decode(&self, _: Python, _bytes: Range<usize>) -> PyResult<()> {
        Ok(())
    }

    fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError>;
}

/// An object's buffer, and the part of it that has the twin.
pub struct Lent<'py>(pub Source<'py>, pub Range<usize>);

impl Lent<'_> {
    fn bytes(&self) -> Volatile<'_> {
        self.0.volatile().slice(self.1.clone())
    }
}

pub struct Entry(pub Arc<dyn Original>);

impl Mortal for Entry {
    fn is_alive(&mut self) -> bool {
        Python::attach(|py| self.0.object(py).is_some())
    }
}

pub type Table = sfi_loader::twins::Twins<Entry, Hold>;

/// How the caller can get at the domain's memory.
pub enum Access<'a> {
    ByEntering,
    Exclusive(&'a mut Memory),
    /// In the middle of a system call, or of a copy by the host.
    Shared(&'a Memory),
}

/// One domain's, from one reset to the next.
#[pyclass(frozen, module = "sfi._native")]
pub struct Twins {
    pub table: GilCell<Table>,
    domain: Weak<SharedDomain>,
    tenant: u64,
    has_threads: bool,
    /// Whether other domains call this one. Python sees no start or end of those calls, so nothing stays open for them.
    is_callee: Arc<AtomicBool>,
    /// Why the pager last refused, until someone says so.
    refusal: GilCell<Option<PyErr>>,
}

/// Those whose pages another domain's call may have opened.
static TOUCHED: GilCell<Vec<Py<Twins>>> = GilCell::new(Vec::new());
static IS_ANY_TOUCHED: AtomicBool = AtomicBool::new(false);

impl Twins {
    pub fn new(domain: &Arc<SharedDomain>, tenant: u64, is_callee: Arc<AtomicBool>) -> Self {
        Self {
            table: GilCell::default(),
            domain: Arc::downgrade(domain),
            tenant,
            has_threads: domain.module().image().has_threads(),
            is_callee,
            refusal: GilCell::default(),
        }
    }

    /// One step of the table's, with the domain's memory.
    #[inline]
    pub fn step<T>(
        &self,
        py: Python,
        access: &mut Access,
        body: impl FnOnce(&mut Table, &mut Memory) -> Result<T, Error>,
    ) -> PyResult<T> {
        let run = |memory: &mut Memory| {
            let mut table = self.table.get_mut(py);
            let outcome = body(&mut table, memory);
            memory.set_has_open_pages(table.has_open() || self.refusal.get(py).is_some());
            outcome
        };
        match access {
            Access::Exclusive(memory) => run(memory).map_err(raise),
            Access::Shared(_) => Err(raise(Error::Busy)),
            Access::ByEntering => {
                let outcome = self.enter(run);
                self.drop_released(py);
                outcome?.map_err(raise)
            }
        }
    }

    fn enter<T>(&self, body: impl FnOnce(&mut Memory) -> T) -> PyResult<T> {
        let domain = self.domain.upgrade().ok_or_else(|| raise(Error::Closed))?;
        let mut guest = greenlet::enter(&domain)?;
        let result = (guest.tenant() == self.tenant).then(|| body(guest.memory_mut()));
        drop(guest);
        result.ok_or_else(errors::stale)
    }

    /// Only from outside the domain, as an object's finalizer may call the library.
    #[inline]
    pub fn drop_released(&self, py: Python) {
        let released = self.table.get_mut(py).take_released();
        if let Some(released) = released {
            Python::attach(|_| drop(released));
        }
    }

    /// Buries any twin that had this key.
    pub fn add(
        &self,
        py: Python,
        access: &mut Access,
        key: Key,
        original: Entry,
        placement: Placement,
    ) -> PyResult<Handle> {
        self.step(py, access, |table, memory| {
            if let Some(old) = table.find(&key) {
                let is_alive = table.twin(&old).is_some_and(|twin| twin.original.is_alive());
                table.bury(memory, &old, if is_alive { RESIZED } else { FREED })?;
            }
            table.add(memory, key, original, placement)
        })
    }

    /// Whether the library runs only when Python calls it.
    pub fn is_private(&self) -> bool {
        !self.is_callee.load(Relaxed) && !self.has_threads
    }

    pub fn original(&self, py: Python, handle: &Handle) -> Option<Arc<dyn Original>> {
        self.table.get_mut(py).twin(handle).map(|twin| twin.original.0.clone())
    }

    /// Runs a step that needs the original's bytes. If those are gone, it buries the twin.
    fn step_with_bytes(
        &self,
        py: Python,
        access: &mut Access,
        handle: &Handle,
        body: impl FnOnce(&mut Table, &mut Memory, Volatile) -> Result<(), Error>,
    ) -> PyResult<()> {
        let Some(original) = self.original(py, handle) else { return Ok(()) };
        let lent = match original.bytes(py) {
            Ok(lent) => lent,
            Err(fate) => return self.step(py, access, |table, memory| table.bury(memory, handle, fate)),
        };
        let (has_changed, misuse) = self.step(py, access, |table, memory| {
            body(table, memory, lent.bytes())?;
            let Some(twin) = table.twin(handle) else { return Ok((false, None)) };
            Ok((std::mem::take(&mut twin.has_changed), twin.misuse.take().map(|misuse| (misuse, twin.describe()))))
        })?;
        if has_changed {
            original.decode(py, ALL)?;
        }
        misuse.map_or(Ok(()), |(misuse, labels)| Err(misused(misuse, &labels)))
    }

    /// Does `body` for each open twin, even if it fails for some, and gives the first error.
    fn for_each_open(&self, py: Python, mut body: impl FnMut(&Handle) -> PyResult<()>) -> PyResult<()> {
        let open: SmallVec<[_; 4]> = self.table.get(py).open().cloned().collect();
        let mut outcome = Ok(());
        for handle in &open {
            outcome = outcome.and(body(handle));
        }
        outcome
    }

    /// For when the library is about to run. Unless `is_clean`, it may have run since the last [`finish`](Self::finish).
    pub fn start(&self, py: Python, access: &mut Access, is_clean: bool) -> PyResult<()> {
        match is_clean {
            true => drop(self.refusal.replace(py, None)),
            false => self.finish(py, access)?,
        }
        self.table.get_mut(py).calls += 1;
        self.for_each_open(py, |handle| match self.original(py, handle) {
            // A list may hold the last reference to another twin's original, so these go first.
            Some(original) if original.object(py).is_none() => {
                self.step(py, access, |table, memory| table.bury(memory, handle, FREED))
            }
            // The host may have put it to another use by now. That is an error only if the library touches it.
            Some(original) if original.encode(py, access, ALL).is_err() => {
                self.step(py, access, |table, memory| table.close(memory, handle, None))
            }
            _ => Ok(()),
        })?;
        self.for_each_open(py, |handle| {
            self.step_with_bytes(py, access, handle, |table, memory, bytes| table.refresh(memory, handle, bytes))
        })
    }

    /// For when the library has run.
    pub fn finish(&self, py: Python, access: &mut Access) -> PyResult<()> {
        let (refusal, closes) = (self.refusal.replace(py, None), self.is_callee.load(Relaxed));
        self.for_each_open(py, |handle| {
            self.step_with_bytes(py, access, handle, |table, memory, bytes| match closes {
                true => table.close(memory, handle, Some(bytes)),
                false => table.twin(handle).map_or(Ok(()), |twin| twin.write_back(memory, bytes)),
            })
        })?;
        refusal.map_or(Ok(()), Err)
    }

    pub fn take_refusal(&self, py: Python) -> Option<PyErr> {
        self.refusal.replace(py, None)
    }

    /// For a pointer that Python has into a twin. `body` gets the original's bytes from there to the end of what was passed,
    /// of which it may use `size`.
    pub fn through_original<T>(
        &self,
        py: Python,
        (handle, offset): (&Handle, u32),
        (size, writes): (usize, bool),
        body: impl FnOnce(Volatile) -> Option<T>,
    ) -> PyResult<T> {
        let found = self.table.get_mut(py).twin(handle).map(|twin| (twin.offered_from(offset), twin.describe()));
        let ((part, labels), original) = found.zip(self.original(py, handle)).ok_or_else(|| {
            errors::new("BadRange", "this points into an object that has since been freed, or changed its size")
        })?;
        let lent = original.bytes(py).map_err(|fate| errors::new("BadRange", format!("{labels}: it has {fate}")))?;
        let used = part.as_ref().map_or(0..0, |part| part.start..part.start.saturating_add(size));
        original.encode(py, &mut Access::ByEntering, used.clone())?;
        if writes && !lent.bytes().is_writable() {
            return Err(PyTypeError::new_err(format!("{labels}: it is read-only")));
        }
        let result = part.and_then(|part| body(lent.bytes().slice(part)));
        let result = result.ok_or_else(|| errors::new("BadRange", format!("{labels}: this goes past its end")))?;
        if writes {
            original.decode(py, used)?;
        }
        Ok(result)
    }
}

pub fn misused(misuse: Misuse, labels: &str) -> PyErr {
    match misuse {
        Misuse::WroteOutside => {
            errors::new("BadRange", format!("{labels}: it is too short, and the library wrote outside it"))
        }
        Misuse::WroteToInput => PyTypeError::new_err(format!(
            "{labels}: the library wrote to it, so it needs a writable buffer, and a pointer that is not const"
        )),
    }
}

#[pymethods]
impl Twins {
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.table.traverse(&visit, |table| table.originals().try_for_each(|entry| entry.0.traverse(&visit)))
    }
}
