//! Lists and tuples, which stand for arrays.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PySequence, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};
use sfi_loader::twins::{Label, Placement};

use super::{Backing, MALLOC_ALIGNMENT, Pointer, Wanted};
use crate::buffer::Source;
use crate::cell::GilCell;
use crate::errors;
use crate::hold::{Hold, identity};
use crate::twins::{Access, Entry, FREED, Lent, Original, RESIZED};
use crate::typed::ctype::{CType, Kind};
use crate::typed::memory::Memory;
use crate::typed::owner::{Content, Owner};
use crate::typed::place::{Location, Reference, copy_of};

impl<'py> Wanted<'_, 'py> {
    pub(super) fn sequence(self, access: &mut Access, value: &Bound<'py, PyAny>) -> PyResult<Pointer<'py>> {
        let (py, count) = (value.py(), value.len()?);
        let (twins, whole) = (self.memory.get().twins(py)?, count.saturating_mul(self.target.get().size as usize));
        let (size, key) = (self.size_within(whole)?, (identity(value), identity(self.target)..0));
        let known = twins.get().table.get(py).find(&key);
        let known = known.and_then(|handle| Some((twins.get().original(py, &handle)?, handle)));
        let is_current = |list: &List| list.items.get(py).len() == count && list.is_of(self.memory);
        let (original, handle) = match known.filter(|(original, _)| List::of(&**original).is_some_and(is_current)) {
            Some(known) => known,
            None => {
                let original: Arc<dyn Original> = Arc::new(List::new(self, value, count, whole)?);
                let placement = Placement {
                    size: whole,
                    modulus: self.target.get().align.max(MALLOC_ALIGNMENT),
                    remainder: 0,
                    end: whole,
                    has_margin: true,
                    waits_for_call: self.is_argument || twins.get().is_private(),
                };
                (original.clone(), twins.get().add(py, access, key, Entry(original), placement)?)
            }
        };
        let is_writable = value.is_instance_of::<PyList>() && !self.is_input;
        List::of(&*original).map_or(Ok(()), |list| list.store_items(py, access, 0..count, Some(is_writable)))?;
        let address = self.offer(twins.get(), access, &handle, 0..size, is_writable)?;
        Ok(Pointer { address, backing: Backing::Twin(handle, value.clone(), None) })
    }
}

/// A list or a tuple. Its twin mirrors an image of its items, as an array of one type.
struct List {
    hold: Hold,
    element: Py<CType>,
    image: Py<Owner>,
    /// What each element of the image stands for, once it has been stored.
    items: GilCell<Vec<Option<Py<PyAny>>>>,
    /// The image, as the items have it.
    shown: GilCell<Vec<u8>>,
    /// Weak, as the domain has this list.
    memory: Py<PyWeakrefReference>,
    label: Label,
}

impl List {
    fn new(wanted: Wanted, value: &Bound<PyAny>, count: usize, size: usize) -> PyResult<Self> {
        if u32::try_from(size).is_err() {
            return Err(errors::new("BadRange", format!("{size} bytes do not fit a domain")));
        }
        let shown = vec![0; size];
        Ok(Self {
            hold: Hold::new(value),
            element: wanted.target.clone().unbind(),
            image: copy_of(value.py(), &shown)?,
            items: GilCell::new(std::iter::repeat_with(|| None).take(count).collect()),
            shown: GilCell::new(shown),
            memory: PyWeakrefReference::new(wanted.memory)?.unbind(),
            label: wanted.label.clone(),
        })
    }

    fn of(original: &dyn Original) -> Option<&Self> {
        (original as &dyn Any).downcast_ref()
    }

    fn memory<'py>(&self, py: Python<'py>) -> Option<Bound<'py, Memory>> {
        self.memory.bind(py).upgrade()?.cast_into::<Memory>().ok().filter(|memory| !memory.get().has_ended(py))
    }

    fn is_of(&self, memory: &Bound<Memory>) -> bool {
        self.memory(memory.py()).is_some_and(|own| own.is(memory))
    }

    fn image<'py>(&self, py: Python<'py>) -> PyResult<Source<'py>> {
        let Content::Copy(data) = &self.image.get().content else { unreachable!("`new` makes it a copy") };
        Source::whole(data.bind(py))
    }

    /// Of the elements that have any of these bytes.
    fn indices(&self, py: Python, bytes: Range<usize>) -> Range<usize> {
        let (size, count) = (self.element.get().size as usize, self.items.get(py).len());
        (bytes.start / size).min(count)..bytes.end.div_ceil(size).min(count)
    }

    fn has_aggregates(&self) -> bool {
        matches!(self.element.get().kind, Kind::Record | Kind::Array(..))
    }

    /// An item must not be a view of the image, where it would change as the list is reordered.
    fn load<'py>(&self, element: Location<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        if !self.has_aggregates() {
            return element.load(&self.element, Some(1));
        }
        let (py, size) = (element.py(), self.element.get().size);
        let copy = copy_of(py, element.read(size as usize)?.as_bytes())?;
        for offset in (0..size).step_by(8) {
            copy.get().keep(py, offset, self.image.get().kept_at(py, element.address + offset));
        }
        Location { owner: Some(&copy), address: 0, ..element }.load(&self.element, Some(1))
    }

    fn note_item(&self, index: usize, item: Bound<PyAny>, image: &Source) {
        let (py, size) = (item.py(), self.element.get().size as usize);
        let bytes = index * size..(index + 1) * size;
        image.volatile().slice(bytes.clone()).read_into(&mut self.shown.get_mut(py)[bytes]);
        let _dropped_after_the_borrow = self.items.get_mut(py)[index].replace(item.unbind());
    }

    /// Stores the items that are new. As it is passed, with whether it may be written, any but a number may have changed inside.
    fn store_items(
        &self,
        py: Python,
        access: &mut Access,
        indices: Range<usize>,
        passing: Option<bool>,
    ) -> PyResult<()> {
        let (memory, image) = (self.memory(py).ok_or_else(errors::stale)?, self.image(py)?);
        let (sequence, element) = (self.hold.object.bind(py).cast::<PySequence>()?, self.element.get());
        let stores_all = passing.is_some() && !matches!(element.kind, Kind::Number(_));
        for index in indices {
            let mut item = sequence.get_item(index)?;
            let may_have_changed = stores_all || self.has_aggregates() && is_by_value(&item);
            if !may_have_changed && self.items.get(py)[index].as_ref().is_some_and(|known| known.is(&item)) {
                continue;
            }
            let location = Location { memory: &memory, owner: Some(&self.image), address: index as u64 * element.size };
            let named = |error| errors::named(py, &format!("item {index}"), error);
            location.store(access, &self.element, &item, &self.label).map_err(named)?;
            // A struct takes the place of a dict, even if the library leaves its bytes as they are.
            if passing == Some(true) && matches!(element.kind, Kind::Record) && !item.is_instance_of::<Reference>() {
                item = self.load(location)?;
                sequence.set_item(index, &item)?;
            }
            self.note_item(index, item, &image);
        }
        Ok(())
    }
}

fn is_by_value(item: &Bound<PyAny>) -> bool {
    let owner = item.cast::<Reference>().ok().and_then(|item| item.get().place().ok()?.owner.as_ref());
    owner.is_some_and(|owner| matches!(owner.get().content, Content::Copy(_)))
}

impl Original for List {
    fn object<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.hold.get(py).filter(|_| self.memory(py).is_some())
    }

    fn bytes<'py>(&self, py: Python<'py>) -> Result<Lent<'py>, &'static str> {
        let count = self.object(py).ok_or(FREED)?.len().ok();
        let image = self.image(py).ok().filter(|image| image.size() == self.shown.get(py).len());
        let image = image.filter(|_| count == Some(self.items.get(py).len())).ok_or(RESIZED)?;
        let whole = 0..image.size();
        Ok(Lent(image, whole))
    }

    fn encode(&self, py: Python, access: &mut Access, bytes: Range<usize>) -> PyResult<()> {
        self.store_items(py, access, self.indices(py, bytes), None)
            .map_err(|error| errors::named(py, &self.label, error))
    }

    fn decode(&self, py: Python, bytes: Range<usize>) -> PyResult<()> {
        let (memory, image) = (self.memory(py).ok_or_else(errors::stale)?, self.image(py)?);
        let (mut now, size) = (Vec::new(), self.element.get().size as usize);
        let indices = self.indices(py, bytes);
        image.volatile().slice(indices.start * size..indices.end * size).append_to(&mut now);
        for (index, bytes) in indices.zip(now.chunks(size)) {
            if self.shown.get(py)[index * size..][..size] != *bytes {
                let location = Location { memory: &memory, owner: Some(&self.image), address: (index * size) as u64 };
                let item = self.load(location)?;
                self.hold.object.bind(py).set_item(index, &item)?;
                self.note_item(index, item, &image);
            }
        }
        Ok(())
    }

    fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        [&self.hold.object, self.element.as_any(), self.image.as_any()]
            .into_iter()
            .try_for_each(|it| visit.call(it))?;
        self.items.traverse(visit, |items| items.iter().try_for_each(|item| visit.call(item)))
    }
}

/// Lets go of the lists that were passed by way of this memory, as the pointers in them would keep the domain alive.
#[pyfunction]
pub fn release_lists(memory: &Bound<Memory>) -> PyResult<()> {
    let Some(twins) = memory.get().any_twins(memory.py()) else { return Ok(()) };
    let is_chosen = |entry: &mut Entry| List::of(&*entry.0).is_some_and(|list| list.is_of(memory));
    twins.get().step(memory.py(), &mut Access::ByEntering, |table, domain| {
        table.bury_all(domain, FREED, is_chosen);
        Ok(())
    })
}
