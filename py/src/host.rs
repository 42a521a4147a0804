//! Python callables that a domain holds.

use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::sync::{Mutex, locked};
use sfi_loader::{HostError, HostFunction, Results, SharedDomain, Wrapper};

use crate::gil::{self, in_python};
use crate::kept::{Kept, Raised};
use crate::link::Link;
use crate::values::{Word, integers, vector_bytes, vectors};
use crate::{twins, wrapper};

/// What an entry of a table is to lead to.
#[derive(FromPyObject)]
pub enum Described {
    /// With what keeps its callee alive.
    Native(Py<Link>, Py<PyAny>),
    /// With how many integers it takes. With no count, it takes all the registers.
    Callable(Py<PyAny>, Option<usize>),
}

/// Lists objects for as long as the loader keeps them.
#[derive(Default)]
struct WeakList(Mutex<Vec<Weak<Kept>>>);

impl WeakList {
    fn add(&self, object: &Arc<Kept>) {
        let mut list = locked(&self.0);
        if list.len() == list.capacity() {
            list.retain(|object| object.strong_count() > 0);
            let count = list.len();
            list.reserve(count);
        }
        list.push(Arc::downgrade(object));
    }

    fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        locked(&self.0).iter().filter_map(Weak::upgrade).try_for_each(|object| {
            let outcome = visit.call(&**object);
            // Another thread may have just let go of it, and nothing may be freed during a traversal.
            Arc::into_inner(object).iter_mut().for_each(Kept::defer);
            outcome
        })
    }
}

/// An object that the loader holds for a domain, most often to call it.
#[derive(Clone)]
pub struct Callable {
    pub object: Arc<Kept>,
    siblings: Arc<WeakList>,
}

impl Callable {
    /// Runs `body` with the callable, from within a domain's call.
    pub fn run<T>(&self, body: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T, HostError> {
        in_python(|py| body(self.object.bind(py))).inspect_err(|error| {
            // A domain with threads keeps it for the next call, and its traceback may lead back to that domain.
            error.downcast_ref().inspect(|Raised(exception)| self.siblings.add(exception));
        })
    }
}

/// Lists a domain's objects for the garbage collector, as they often refer back to it. The loader owns them, so each
/// goes with the last entry that leads to it.
#[derive(Default)]
pub struct Held {
    objects: Arc<WeakList>,
    wrappers: Mutex<Vec<(Arc<Kept>, Wrapper)>>,
}

impl Held {
    pub fn keep(&self, object: Py<PyAny>) -> Callable {
        let object = Arc::new(Kept::new(object));
        self.objects.add(&object);
        Callable { object, siblings: self.objects.clone() }
    }

    pub fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        self.objects.traverse(visit)
    }

    /// The same one for equal callables, until it is taken. Each `object.method` is a new object.
    pub fn wrapper(&self, callable: &Bound<PyAny>) -> PyResult<Wrapper> {
        if let Some(known) = self.find_wrapper(callable)? {
            return Ok(known);
        }
        let callable = self.keep(callable.clone().unbind());
        let made = wrapper::new(callable.clone());
        locked(&self.wrappers).push((callable.object, made.clone()));
        Ok(made)
    }

    pub fn find_wrapper(&self, callable: &Bound<PyAny>) -> PyResult<Option<Wrapper>> {
        let wrappers = locked(&self.wrappers).clone();
        for (known, wrapper) in wrappers {
            if callable.is(&**known) || callable.eq(&**known)? {
                return Ok(Some(wrapper));
            }
        }
        Ok(None)
    }

    pub fn forget_wrapper(&self, wrapper: &Wrapper) {
        let _dropped_after_the_lock: Vec<_> = locked(&self.wrappers).extract_if(.., |it| it.1 == *wrapper).collect();
    }

    pub fn forget_wrappers(&self) {
        let _dropped_after_the_lock = std::mem::take(&mut *locked(&self.wrappers));
    }

    pub fn bind(&self, described: Described) -> HostFunction {
        match described {
            Described::Native(link, owner) => HostFunction::clone(&link.get().0).keeping(self.keep(owner)),
            Described::Callable(callable, count) => self.bind_callable(callable, count),
        }
    }

    fn bind_callable(&self, callable: Py<PyAny>, count: Option<usize>) -> HostFunction {
        let callable = self.keep(callable);
        HostFunction::general(move |guest, arguments, stack, results| {
            let Some(count) = count else {
                let sse = vector_bytes(&arguments.sse);
                let registers = (arguments.integer, sse, arguments.sse_count, stack);
                let call = |callable: &Bound<PyAny>| fill(results, gil::call(callable, registers)?);
                return twins::around_callback(guest, |guest| SharedDomain::lend(guest, || callable.run(call)));
            };
            let mut values: Vec<_> = arguments.integer.iter().take(count).map(|&value| value as i64).collect();
            let on_stack = guest.memory().read_vec(stack, (count - values.len()) * 8)?;
            values.extend(on_stack.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)));
            let call = |callable: &Bound<PyAny>| {
                let result = gil::call(callable, PyTuple::new(callable.py(), values)?)?;
                results.integer[0] = result.extract::<Option<Word>>()?.map_or(0, |word| word.0);
                Ok(())
            };
            twins::around_callback(guest, |guest| SharedDomain::lend(guest, || callable.run(call)))
        })
    }
}

fn fill(results: &mut Results, returned: Bound<PyAny>) -> PyResult<()> {
    let (integer, sse, x87): (Vec<Word>, PyBackedBytes, PyBackedBytes) = returned.extract()?;
    (results.x87, results.x87_count) = vectors(&x87)?;
    (results.integer, results.sse) = (integers(&integer)?, vectors(&sse)?.0);
    Ok(())
}
