//! Python callables that a domain holds.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::{HostFunction, Results, SharedDomain, Wrapper};

use crate::gil::{self, in_python};
use crate::link::Link;
use crate::values::{Word, integers, vector_bytes, vectors};
use crate::wrapper;

/// What an entry of a table is to lead to.
#[derive(FromPyObject)]
pub enum Described {
    Native(Py<Link>),
    /// With how many integers it takes. With no count, it takes all the registers.
    Callable(Py<PyAny>, Option<usize>),
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A callable that the loader may drop in the middle of a call, without the interpreter's lock.
pub struct Kept(Option<Py<PyAny>>);

static DROPPED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

impl Drop for Kept {
    fn drop(&mut self) {
        if !gil::is_held() {
            lock(&DROPPED).extend(self.0.take());
        }
    }
}

impl Deref for Kept {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

/// Lists the callables for the garbage collector, as they often refer to their own domain.
#[derive(Default)]
pub struct Held {
    callables: Mutex<Vec<Weak<Kept>>>,
    /// By the address of the callable, which each keeps alive.
    wrappers: Mutex<Vec<(usize, Wrapper)>>,
}

impl Held {
    pub fn keep(&self, callable: Py<PyAny>) -> Arc<Kept> {
        let callable = Arc::new(Kept(Some(callable)));
        let mut held = lock(&self.callables);
        held.retain(|callable| callable.strong_count() > 0);
        held.push(Arc::downgrade(&callable));
        callable
    }

    /// Lets go of what was dropped without the lock.
    pub fn tidy(&self, _: Python) {
        let dropped = std::mem::take(&mut *lock(&DROPPED));
        drop(dropped);
    }

    pub fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        let held = lock(&self.callables);
        held.iter().filter_map(Weak::upgrade).try_for_each(|callable| visit.call(&**callable))
    }

    /// The same one for the same callable, until it is taken.
    pub fn wrapper(&self, callable: Py<PyAny>) -> Wrapper {
        let (mut wrappers, address) = (lock(&self.wrappers), callable.as_ptr().addr());
        if let Some((_, known)) = wrappers.iter().find(|(each, _)| *each == address) {
            return known.clone();
        }
        let made = wrapper::new(self.keep(callable));
        wrappers.push((address, made.clone()));
        made
    }

    pub fn take_wrapper(&self, callable: &Bound<PyAny>) -> Option<Wrapper> {
        let mut wrappers = lock(&self.wrappers);
        let index = wrappers.iter().position(|(each, _)| *each == callable.as_ptr().addr())?;
        Some(wrappers.remove(index).1)
    }

    pub fn forget_wrappers(&self) {
        let wrappers = std::mem::take(&mut *lock(&self.wrappers));
        drop(wrappers);
    }

    pub fn bind(&self, described: Described) -> HostFunction {
        match described {
            Described::Native(link) => HostFunction::clone(&link.get().0),
            Described::Callable(callable, count) => self.bind_callable(callable, count),
        }
    }

    fn bind_callable(&self, callable: Py<PyAny>, count: Option<usize>) -> HostFunction {
        let callable = self.keep(callable);
        HostFunction::general(move |guest, arguments, stack, results| {
            let Some(count) = count else {
                let sse = vector_bytes(&arguments.sse);
                let registers = (arguments.integer, sse, arguments.sse_count, stack);
                let call = |py: Python| fill(results, gil::call(callable.bind(py), registers)?);
                return SharedDomain::lend(guest, || in_python(call));
            };
            let mut values: Vec<_> = arguments.integer.iter().take(count).map(|&value| value as i64).collect();
            let on_stack = guest.memory().read_vec(stack, (count - values.len()) * 8)?;
            values.extend(on_stack.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)));
            let call = |py: Python| {
                let result = gil::call(callable.bind(py), PyTuple::new(py, values)?)?;
                results.integer[0] = result.extract::<Option<Word>>()?.map_or(0, |word| word.0);
                Ok(())
            };
            SharedDomain::lend(guest, || in_python(call))
        })
    }
}

fn fill(results: &mut Results, returned: Bound<PyAny>) -> PyResult<()> {
    let (integer, sse, x87): (Vec<Word>, PyBackedBytes, PyBackedBytes) = returned.extract()?;
    (results.x87, results.x87_count) = vectors(&x87)?;
    (results.integer, results.sse) = (integers(&integer)?, vectors(&sse)?.0);
    Ok(())
}
