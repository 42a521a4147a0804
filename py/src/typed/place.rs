//! Where a value is, and reading it. Every access is checked.

use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};
use sfi_loader::Volatile;

use super::ctype::{CType, Kind};
use super::memory::Memory;
use super::names::names;
use super::owner::{Content, Owner};
use super::recycling::{self, Recycled, Spares};
use crate::buffer::{self, Source};
use crate::{errors, gil};

/// An address, with what is needed to use it.
#[derive(Clone, Copy)]
pub struct Location<'a, 'py> {
    pub memory: &'a Bound<'py, Memory>,
    pub owner: Option<&'a Py<Owner>>,
    pub address: u64,
}

/// What a pointer points to.
#[pyclass(frozen, module = "sfi._native")]
pub struct Place {
    #[pyo3(get)]
    pub memory: Py<Memory>,
    #[pyo3(get)]
    pub address: u64,
    #[pyo3(get)]
    pub ctype: Py<CType>,
    /// How many elements are there, if the host knows.
    #[pyo3(get)]
    pub length: Option<u64>,
    #[pyo3(get)]
    pub owner: Option<Py<Owner>>,
}

/// The base of Python's pointers and structs. It has no attribute that a C field is likely to want.
#[pyclass(frozen, subclass, module = "sfi._native")]
pub struct Reference(pub recycling::Content<Place>);

impl Recycled for Reference {
    type Value = Place;

    #[inline(always)]
    fn content(&self) -> &recycling::Content<Place> {
        &self.0
    }

    #[inline(always)]
    fn spares() -> &'static Spares {
        static SPARES: Spares = Spares::new();
        &SPARES
    }

    #[inline(always)]
    fn release(place: Place, py: Python) {
        place.owner.into_iter().for_each(|owner| owner.drop_ref(py));
        place.ctype.drop_ref(py);
        place.memory.drop_ref(py);
    }
}

impl Reference {
    #[inline(always)]
    pub fn place(&self) -> PyResult<&Place> {
        self.0
            .get()
            .ok_or_else(|| PyTypeError::new_err("pointers and structs come from a library, not from their class"))
    }
}

/// The first `size` bytes.
fn first(bytes: Volatile, size: usize) -> Option<Volatile> {
    (size <= bytes.size()).then(|| bytes.slice(0..size))
}

fn copied(bytes: Volatile) -> Vec<u8> {
    let mut copy = Vec::new();
    bytes.append_to(&mut copy);
    copy
}

impl<'a, 'py> Location<'a, 'py> {
    #[inline]
    pub fn py(self) -> Python<'py> {
        self.memory.py()
    }

    #[inline]
    pub fn plus(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }

    #[inline]
    pub fn content(self) -> PyResult<&'a Content> {
        match self.owner.map(Py::get) {
            Some(owner) if owner.is_freed.load(Relaxed) => Err(errors::new("BadRange", "this memory has been freed")),
            Some(owner) => Ok(&owner.content),
            None => Ok(&Content::Allocation),
        }
    }

    /// For what is on the host's side: a copy, or a twin's original. `body` gets the bytes from here on.
    fn on_host<T>(self, (size, writes): (usize, bool), body: impl FnOnce(Volatile) -> Option<T>) -> PyResult<T> {
        let (py, memory) = (self.py(), self.memory.get());
        match self.content()? {
            Content::Twin(handle, _) if self.address >> 32 == memory.base >> 32 => {
                memory.enter(py, |_| Ok(()))?;
                memory.twins(py)?.get().through_original(py, (handle, self.address as u32), (size, writes), body)
            }
            Content::Copy(data) => {
                let source = Source::whole(data.bind(py))?;
                let (bytes, start) = (source.volatile(), self.address as usize);
                let result = (start <= bytes.size()).then(|| body(bytes.slice(start..bytes.size())));
                result
                    .flatten()
                    .ok_or_else(|| errors::new("BadRange", "this is past the end of a value that Python has"))
            }
            _ => Err(errors::new("BadRange", "this is outside the object that it once pointed into")),
        }
    }

    #[inline]
    fn is_in_domain(self) -> PyResult<bool> {
        Ok(matches!(self.content()?, Content::Allocation | Content::Constant(_)))
    }

    #[inline]
    pub fn read_into(self, bytes: &mut [u8]) -> PyResult<()> {
        match self.is_in_domain()? {
            true => self.memory.get().enter(self.py(), |guest| guest.memory().read_into(self.address, bytes)),
            false => {
                self.on_host((bytes.len(), false), |rest| first(rest, bytes.len()).map(|part| part.read_into(bytes)))
            }
        }
    }

    /// Up to eight bytes.
    #[inline(always)]
    pub fn read_word(self, size: u64) -> PyResult<u64> {
        let is_plain = |owner: &Owner| matches!(owner.content, Content::Allocation) && !owner.is_freed.load(Relaxed);
        let is_plain = self.owner.map(Py::get).is_none_or(is_plain);
        match is_plain.then(|| self.memory.get().peek(self.py(), self.address, size)) {
            Some(Some(word)) => Ok(word),
            _ => self.read_word_slowly(size),
        }
    }

    #[cold]
    fn read_word_slowly(self, size: u64) -> PyResult<u64> {
        let mut word = [0; 8];
        self.read_into(&mut word[..size as usize]).map(|()| u64::from_le_bytes(word))
    }

    pub fn read(self, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        let py = self.py();
        match self.is_in_domain()? {
            true => self.memory.get().enter(py, |guest| buffer::read(py, guest.memory(), self.address, size)),
            false => {
                self.on_host((size, false), |rest| first(rest, size).map(copied)).map(|bytes| PyBytes::new(py, &bytes))
            }
        }
    }

    /// It must end within `limit` bytes. What was passed of an object is followed by a zero.
    pub fn read_string(self, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        let py = self.py();
        if self.is_in_domain()? {
            return self.memory.get().enter(py, |guest| buffer::string(py, guest.memory(), self.address, limit));
        }
        let find = |rest: Volatile| {
            let mut text = Vec::new();
            while text.len() < rest.size() {
                let done = text.len();
                rest.slice(done..rest.size().min(2 * done + 256)).append_to(&mut text);
                if let Some(length) = text[done..].iter().position(|&byte| byte == 0) {
                    text.truncate(done + length);
                    break;
                }
            }
            Some(text).filter(|text| text.len() < limit)
        };
        self.on_host((limit, false), find).map(|text| PyBytes::new(py, &text))
    }

    /// A string that remembers where the library has it.
    pub fn read_text(self) -> PyResult<Bound<'py, PyAny>> {
        let (bytes, names) = (self.read_string(usize::MAX)?, names(self.py()));
        let text = gil::call(&self.memory.getattr(&names.text)?, (bytes,))?;
        text.setattr(&names.origin, (self.memory.get().tenant, self.address)).map(|()| text)
    }

    #[inline]
    pub fn write(self, bytes: &[u8]) -> PyResult<()> {
        self.prepare_write()?;
        match self.is_in_domain()? {
            true => self.memory.get().enter(self.py(), |guest| guest.memory_mut().write(self.address, bytes)),
            false => self.on_host((bytes.len(), true), |rest| first(rest, bytes.len()).map(|part| part.write(bytes))),
        }
    }

    /// A constant that is written to no longer stands for its object.
    #[inline]
    pub fn prepare_write(self) -> PyResult<()> {
        if let Content::Constant(handle) = self.content()? {
            self.memory.get().twins(self.py())?.get().table.get_mut(self.py()).forget_constants(handle);
        }
        Ok(())
    }

    /// The owner that keeps alive what the pointers here lead to.
    #[inline]
    pub fn keeper(self) -> &'a Py<Owner> {
        let lasting = self.owner.filter(|it| matches!(it.get().content, Content::Allocation | Content::Copy(_)));
        lasting.unwrap_or(&self.memory.get().library)
    }

    #[inline(always)]
    pub fn place(self, ctype: &Py<CType>, length: Option<u64>) -> Place {
        let py = self.py();
        let (memory, owner) = (self.memory.clone().unbind(), self.owner.map(|owner| owner.clone_ref(py)));
        Place { memory, address: self.address, ctype: ctype.clone_ref(py), length, owner }
    }

    /// `length` is how many of the type are here.
    #[inline(always)]
    pub fn load(self, ctype: &Py<CType>, length: Option<u64>) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py();
        match &ctype.get().kind {
            Kind::Void => Ok(py.None().into_bound(py)),
            Kind::Number(number) => Ok(number.to_python(py, self.read_word(ctype.get().size)?)),
            Kind::Pointer(target, _) => {
                let address = self.read_word(8)?;
                pointer(self.memory, target, address, self.keeper().get().kept_at(py, self.address))
            }
            Kind::Array(element, count) => self.place(element, *count).refer(py),
            Kind::Record => self.place(ctype, length).refer(py),
            Kind::Other => gil::call_method(ctype.bind(py), "load", (self.place(ctype, length),)),
        }
    }
}

/// A pointer from the library, which `likely` may own. A null one is None.
#[inline(always)]
pub fn pointer<'py>(
    memory: &Bound<'py, Memory>,
    target: &Py<CType>,
    address: u64,
    likely: Option<Py<Owner>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = memory.py();
    if address == 0 {
        return Ok(py.None().into_bound(py));
    }
    let owner = match likely.filter(|owner| owner.get().holds(address)) {
        None => memory.get().owner_at(py, address)?,
        owner => owner,
    };
    Place { memory: memory.clone().unbind(), address, ctype: target.clone_ref(py), length: None, owner }.refer(py)
}

/// The owner of a value on the host's side.
pub fn copy_of(py: Python, bytes: &[u8]) -> PyResult<Py<Owner>> {
    Py::new(py, Owner::of(Content::Copy(PyByteArray::new(py, bytes).unbind()), 0, bytes.len() as u64))
}

impl Place {
    #[inline(always)]
    pub fn location<'a, 'py>(&'a self, py: Python<'py>) -> Location<'a, 'py> {
        Location { memory: self.memory.bind(py), owner: self.owner.as_ref(), address: self.address }
    }

    #[inline(always)]
    pub fn refer(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let class = self.ctype.get().class.bound(py).ok_or_else(errors::stale)?;
        recycling::make::<Reference>(&class, self)
    }

    /// Where it is after so many elements, and how many are left there.
    #[inline(always)]
    pub fn after<'a, 'py>(&'a self, py: Python<'py>, count: i64) -> PyResult<(Location<'a, 'py>, Option<u64>)> {
        let step = self.ctype.get().step();
        if step == 0 {
            return Err(PyTypeError::new_err("the size of what this points to is not known"));
        }
        let left =
            |(length, count): (u64, u64)| length.checked_sub(count).ok_or_else(|| out_of_range(count as i64, length));
        let length = self.length.zip(count.try_into().ok()).map(left).transpose()?;
        Ok((self.location(py).plus(step.wrapping_mul(count as u64)), length))
    }

    /// The same, where there must be an element.
    #[inline(always)]
    pub fn element<'a, 'py>(&'a self, py: Python<'py>, index: i64) -> PyResult<(Location<'a, 'py>, Option<u64>)> {
        match (&self.ctype.get().kind, self.length) {
            (Kind::Void, _) => Err(PyTypeError::new_err("this points to void; cast it, or use `read`")),
            (_, Some(length)) if index as u64 >= length => Err(out_of_range(index, length)),
            _ => self.after(py, index),
        }
    }
}

#[cold]
fn out_of_range(index: i64, length: u64) -> PyErr {
    PyIndexError::new_err(format!("index {index} of {length}"))
}
