//! Finding or making the twin of a buffer.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::twins::{Handle, Key, Placement};

use super::memory::Memory;
use super::names::names;
use crate::buffer::Source;
use crate::gil;
use crate::hold::{Hold, identity};
use crate::twins::{Access, Entry, FREED, Lent, Original, RESIZED, Twins};

/// An object of more than this has a twin for each stretch that is passed, as all of it might not fit a domain.
const LARGEST_WHOLE: usize = 1 << 30;
const STRETCH: usize = 128 << 20;

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
const LONGEST_CHAIN: usize = 64;

#[derive(Clone, Copy)]
pub struct Usage {
    pub align: usize,
    pub is_argument: bool,
    /// Whether the buffer is a copy of one that is not contiguous. A library that is given the original's strides
    /// reads past its end, which must fault.
    pub is_gathered: bool,
}

enum Link {
    Weak(Py<PyWeakrefReference>),
    Held(Hold),
}

struct Buffer {
    link: Link,
    size: usize,
    window: Range<usize>,
}

impl Original for Buffer {
    fn object<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        match &self.link {
            Link::Weak(reference) => reference.bind(py).upgrade(),
            Link::Held(hold) => hold.get(py),
        }
    }

    fn bytes<'py>(&self, py: Python<'py>) -> Result<Lent<'py>, &'static str> {
        let source = Source::whole(&self.object(py).ok_or(FREED)?).map_err(|_| "been closed")?;
        if source.size() == self.size { Ok(Lent(source, self.window.clone())) } else { Err(RESIZED) }
    }

    fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        match &self.link {
            Link::Weak(reference) => visit.call(reference),
            Link::Held(hold) => visit.call(&hold.object),
        }
    }
}

/// The object whose memory a buffer is a part of, such as an array for its slice.
pub struct Root<'py> {
    pub object: Bound<'py, PyAny>,
    addresses: Range<usize>,
}

fn owns_its_memory(object: &Bound<PyAny>) -> bool {
    object.is_exact_instance_of::<PyByteArray>() || object.is_exact_instance_of::<PyBytes>()
}

fn parent<'py>(memory: &Bound<'py, Memory>, object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let parent = match object {
        _ if owns_its_memory(object) => return Ok(None),
        _ if object.is_exact_instance_of::<PyMemoryView>() => object.getattr(&names(object.py()).obj)?,
        _ if crate::buffer::class_name(object) == c"numpy.ndarray" => object.getattr(&names(object.py()).base)?,
        _ => gil::call_method(memory, "parent_of", (object,))?,
    };
    Ok(Some(parent).filter(|parent| !parent.is_none()))
}

impl<'py> Root<'py> {
    pub fn of(memory: &Bound<'py, Memory>, object: &Bound<'py, PyAny>, part: &Source) -> PyResult<Self> {
        let (mut root, mut last) = (Self { object: object.clone(), addresses: part.addresses() }, object.clone());
        for _ in 0..LONGEST_CHAIN {
            let Some(next) = parent(memory, &last)? else { break };
            let holds_it = |whole: &Source| {
                let (whole_at, at) = (whole.addresses(), &root.addresses);
                whole_at.start <= at.start && at.end <= whole_at.end && (whole.is_writable() || !part.is_writable())
            };
            if let Some(whole) = Source::whole(&next).ok().filter(holds_it) {
                root = Self { object: next.clone(), addresses: whole.addresses() };
            }
            last = next;
        }
        Ok(root)
    }

    /// The twin that has these of the host's addresses, and where they are in it.
    pub fn twin(
        &self,
        twins: &Twins,
        access: &mut Access,
        part: Range<usize>,
        usage: Usage,
    ) -> PyResult<(Handle, Range<usize>)> {
        let (size, part) = (self.addresses.len(), part.start - self.addresses.start..part.end - self.addresses.start);
        let usual = match size <= LARGEST_WHOLE {
            true => 0..size,
            false => part.start / STRETCH * STRETCH..part.end.next_multiple_of(STRETCH).min(size),
        };
        let known = [&usual, &part].into_iter().find_map(|window| Some((self.find(twins, window)?, window.start)));
        let (handle, start) = match known {
            Some(known) => known,
            // If the domain has no room for the whole, it may still have some for the part.
            None => match self.add(twins, access, &usual, &part, usage) {
                Err(_) if usual != part => (self.add(twins, access, &part, &part, usage)?, part.start),
                handle => (handle?, usual.start),
            },
        };
        Ok((handle, part.start - start..part.end - start))
    }

    fn key(&self, window: &Range<usize>) -> Key {
        // All sizes of one object have the same key, so that a new twin takes the place of one that no longer fits.
        (identity(&self.object), if window.len() == self.addresses.len() { 0..0 } else { window.start + 1..window.end })
    }

    fn find(&self, twins: &Twins, window: &Range<usize>) -> Option<Handle> {
        let py = self.object.py();
        let handle = twins.table.get(py).find(&self.key(window))?;
        let original = twins.original(py, &handle)?;
        let buffer = (&*original as &dyn std::any::Any).downcast_ref::<Buffer>()?;
        // Another object may have come to have a dead one's identity.
        (buffer.size == self.addresses.len() && buffer.object(py).is_some()).then_some(handle)
    }

    /// The twin is aligned as the object is, unless that would leave the part less aligned than its type is.
    fn add(
        &self,
        twins: &Twins,
        access: &mut Access,
        window: &Range<usize>,
        part: &Range<usize>,
        Usage { align, is_argument, is_gathered }: Usage,
    ) -> PyResult<Handle> {
        let weak = (!owns_its_memory(&self.object)).then(|| PyWeakrefReference::new(&self.object).ok()).flatten();
        let link = weak.map_or_else(|| Link::Held(Hold::new(&self.object)), |reference| Link::Weak(reference.unbind()));
        let original = Entry(Arc::new(Buffer { link, size: self.addresses.len(), window: window.clone() }));
        let start = self.addresses.start + window.start;
        let kept_alignment = if start.is_multiple_of(PAGE) && window.len() >= PAGE { PAGE } else { CACHE_LINE };
        let placement = Placement {
            size: window.len(),
            modulus: if is_gathered { align } else { align.max(kept_alignment) },
            remainder: start.wrapping_sub((self.addresses.start + part.start) % align),
            end: part.end - window.start,
            has_margin: !is_gathered,
            waits_for_call: is_argument || twins.is_private(),
        };
        twins.add(self.object.py(), access, self.key(window), original, placement)
    }
}
