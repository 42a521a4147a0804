//! Opening a twin's pages when they are touched.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use sfi_loader::twins::Found;
use sfi_loader::{Memory, Pager};

use super::{ALL, Access, IS_ANY_TOUCHED, TOUCHED, Twins};
use crate::errors::{self, raise};
use crate::gil;
use crate::kept::Kept;

/// The pager, which has a [`Twins`].
pub struct Paging(pub Arc<Kept>);

impl Paging {
    fn serve(&self, mut access: Access, bytes: Range<u32>) -> bool {
        let serve = |py: Python| {
            let twins = self.0.bind(py).cast::<Twins>().ok().filter(|twins| twins.get().table.is_free(py))?;
            let was_paging = std::mem::replace(&mut twins.get().table.get_mut(py).is_paging, true);
            let outcome = twins.get().page_in(py, &mut access, bytes);
            twins.get().table.get_mut(py).is_paging = was_paging;
            if twins.get().is_callee.load(Relaxed) && !TOUCHED.get(py).iter().any(|known| known.is(twins)) {
                TOUCHED.get_mut(py).push(twins.clone().unbind());
                IS_ANY_TOUCHED.store(true, Relaxed);
            }
            Some(outcome.unwrap_or_else(|error| {
                twins.get().refusal.replace(py, Some(error));
                false
            }))
        };
        !gil::is_ending() && gil::with_interpreter(serve).unwrap_or(false)
    }
}

impl Pager for Paging {
    fn on_fault(&self, memory: &mut Memory, offset: u32) -> bool {
        self.serve(Access::Exclusive(memory), offset..offset + 1)
    }

    fn on_access(&self, memory: &Memory, bytes: Range<u32>) -> bool {
        self.serve(Access::Shared(memory), bytes)
    }
}

impl Twins {
    pub fn of<'py>(py: Python<'py>, memory: &Memory) -> Option<Bound<'py, Self>> {
        let pager: Arc<dyn Any + Send + Sync> = memory.pager()?;
        pager.downcast_ref::<Paging>()?.0.bind(py).cast().ok().cloned()
    }

    fn page_in(&self, py: Python, access: &mut Access, bytes: Range<u32>) -> PyResult<bool> {
        match access {
            Access::Exclusive(memory) => memory.set_has_open_pages(true),
            Access::Shared(memory) => memory.set_has_open_pages(true),
            Access::ByEntering => {}
        }
        let handle = match self.table.get(py).at(bytes.start) {
            Some(Found::Twin(_, handle)) => Some(handle),
            Some(Found::Constant(_)) => return Ok(false),
            None => None,
        };
        let refusal = |text: Option<String>| text.map_or(Ok(false), |text| Err(errors::new("BadRange", text)));
        let explanation = || self.table.get(py).explain(bytes.start);
        let Some((handle, original)) = handle.and_then(|it| Some((it.clone(), self.original(py, &it)?))) else {
            return refusal(explanation());
        };
        if let Access::Exclusive(_) = access {
            let surplus = self.table.get(py).surplus();
            for handle in &surplus {
                self.step_with_bytes(py, access, handle, |table, memory, bytes| {
                    table.close(memory, handle, Some(bytes))
                })?;
            }
        }
        let lent = match original.bytes(py) {
            Ok(lent) => lent,
            Err(fate) => {
                let text = self.table.get_mut(py).twin(&handle).map(|twin| twin.describe_late_use(fate));
                return refusal(text);
            }
        };
        let offers = self.table.get(py).offers;
        original.encode(py, access, ALL)?;
        // A list's new items may be parts of twins that are open already.
        if self.table.get(py).offers != offers {
            self.for_each_open(py, |handle| {
                self.step_with_bytes(py, access, handle, |table, memory, bytes| {
                    table.twin(handle).map_or(Ok(()), |twin| twin.catch_up(memory, bytes))
                })
            })?;
        }
        let memory = match access {
            Access::Exclusive(memory) => &**memory,
            Access::Shared(memory) => memory,
            Access::ByEntering => return Ok(false),
        };
        let outcome = self.table.get_mut(py).cover(memory, &handle, lent.bytes(), bytes.clone());
        memory.set_has_open_pages(true);
        if outcome.map_err(raise)? { Ok(true) } else { refusal(explanation()) }
    }
}
