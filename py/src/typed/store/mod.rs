//! Writing values. For a pointer, that means finding the address that stands for an object of Python's.

pub mod list;

use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};
use sfi_loader::twins::{Handle, Label};

use super::buffers::{Root, Usage};
use super::ctype::{CType, Kind, Number};
use super::memory::Memory;
use super::names::names;
use super::owner::{Content, Owner};
use super::place::{Location, Place, Reference};
use crate::buffer::Source;
use crate::hold::{Hold, identity};
use crate::twins::{Access, Table, Twins};
use crate::values::Integer;
use crate::{errors, gil};

/// Larger `bytes` get a twin, of which only the parts that are used are copied.
pub const LARGEST_CONSTANT: usize = 16 << 20;
const MALLOC_ALIGNMENT: usize = 16;

/// A pointer that is to be filled in.
#[derive(Clone, Copy)]
pub struct Wanted<'a, 'py> {
    pub memory: &'a Bound<'py, Memory>,
    pub target: &'a Bound<'py, CType>,
    pub label: &'a Label,
    /// Whether the library may only read what it points to.
    pub is_input: bool,
    pub is_string: bool,
    /// Whether it is passed to a call, and not stored.
    pub is_argument: bool,
    /// In bytes, if a rule says how much the library uses.
    pub size: Option<usize>,
    /// Whether that is only checked, so that the library gets all that there is.
    pub passes_all: bool,
}

/// What must stay alive for as long as the pointer is in use.
pub enum Backing<'py> {
    None,
    Owner(Py<Owner>),
    /// With the object, and how much of it was copied.
    Constant(Handle, Bound<'py, PyAny>, usize),
    /// With the original. A buffer that is held cannot change its size.
    Twin(Handle, Bound<'py, PyAny>, Option<Source<'py>>),
    /// With a copy of a buffer that is not contiguous. It would not stay in step, so it must end with the call.
    Gathered(Handle, Bound<'py, PyAny>),
    /// A view of the domain's own memory.
    View(Bound<'py, PyAny>),
}

pub struct Pointer<'py> {
    pub address: u64,
    pub backing: Backing<'py>,
}

impl<'py> Pointer<'py> {
    pub const NULL: Self = Self { address: 0, backing: Backing::None };

    pub fn owner(&self, memory: &Bound<'py, Memory>) -> PyResult<Option<Py<Owner>>> {
        let py = memory.py();
        let content = match &self.backing {
            Backing::None => return Ok(None),
            Backing::Owner(owner) => return Ok(Some(owner.clone_ref(py))),
            Backing::View(view) => return Ok(gil::call_method(memory, "owner_of", (view,))?.extract()?),
            Backing::Constant(handle, ..) => Content::Constant(handle.clone()),
            Backing::Twin(handle, original, _) | Backing::Gathered(handle, original) => {
                Content::Twin(handle.clone(), original.clone().unbind())
            }
        };
        Py::new(py, Owner::of(content, self.address, 0)).map(Some)
    }
}

/// The bytes of `bytes`, or of a `str` in UTF-8.
#[inline]
pub fn text_of<'a>(value: &'a Bound<PyAny>) -> Option<PyResult<&'a [u8]>> {
    match value.cast::<PyBytes>() {
        Ok(bytes) => Some(Ok(bytes.as_bytes())),
        Err(_) => value.cast::<PyString>().ok().map(|text| text.to_str().map(str::as_bytes)),
    }
}

/// The copy of `bytes` or a `str`, of which `text` is the part to copy.
#[inline(always)]
pub fn constant(
    table: &mut Table,
    domain: &mut sfi_loader::Memory,
    value: &Bound<PyAny>,
    (text, align): (&[u8], usize),
    label: &Label,
) -> Result<(u32, Handle), sfi_loader::Error> {
    let original = (identity(value), || Hold::uncounted(value));
    table.constant(domain, original, (text, align.max(MALLOC_ALIGNMENT)), label)
}

impl<'py> Wanted<'_, 'py> {
    #[inline(always)]
    pub fn pointer(self, access: &mut Access, value: &Bound<'py, PyAny>) -> PyResult<Pointer<'py>> {
        match self.usual(access, value, false)? {
            Some(pointer) => Ok(pointer),
            None => self.adapted(access, value),
        }
    }

    /// The subclass of the type words the errors, and turns what is rare into what is usual.
    #[cold]
    fn adapted(self, access: &mut Access, value: &Bound<'py, PyAny>) -> PyResult<Pointer<'py>> {
        let adapted = gil::call_method(self.target, "adapt", (self.memory, value, self.is_argument, self.is_input))?;
        if let Some(copy) = Source::typed(&adapted).filter(|_| Source::is_scattered(value)) {
            let label = &format!("{} (not contiguous, so a copy; with strides, pass its `.ctypes`)", self.label).into();
            return Wanted { label, ..self }.buffer(access, &adapted, copy, 0, true);
        }
        if adapted.is(value) && !value.is_instance_of::<PyBytes>() {
            Source::typed(value).inspect(|source| self.target.get().learn_buffer(value, source));
        }
        self.usual(access, &adapted, true)?.ok_or_else(|| PyTypeError::new_err("it cannot stand for a pointer"))
    }

    /// None for a value that must be adapted, or checked.
    #[inline(always)]
    fn usual(self, access: &mut Access, value: &Bound<'py, PyAny>, is_checked: bool) -> PyResult<Option<Pointer<'py>>> {
        let target = self.target.get();
        if value.is_none() {
            return Ok(Some(Pointer::NULL));
        }
        if let Some(text) = text_of(value).filter(|_| target.takes_text || is_checked).transpose()?
            && (text.len() <= LARGEST_CONSTANT || value.is_instance_of::<PyString>())
        {
            return self.text(access, value, text).map(Some);
        }
        if let Ok(reference) = value.cast::<Reference>() {
            return self.reference(access, reference.get().place()?).map(Some);
        }
        if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            return (target.size != 0).then(|| self.sequence(access, value)).transpose();
        }
        match Source::typed(value).filter(|source| is_checked || target.knows_buffer(value, source)) {
            Some(source) => self.buffer(access, value, source, 0, false).map(Some),
            None => Ok(None),
        }
    }

    /// How many of the bytes that there are the library gets.
    #[inline(always)]
    fn size_within(self, available: usize) -> PyResult<usize> {
        let step = self.target.get().step() as usize;
        match self.size {
            Some(size) if size <= available => Ok(if self.passes_all { available } else { size }),
            None if available == 0 || available >= step => Ok(available),
            size => {
                Err(errors::new("BadRange", format!("it needs {} bytes, and has {available}", size.unwrap_or(step))))
            }
        }
    }

    #[inline(always)]
    fn text(self, access: &mut Access, value: &Bound<'py, PyAny>, text: &[u8]) -> PyResult<Pointer<'py>> {
        let (py, memory) = (value.py(), self.memory.get());
        // A length may count the zero that follows text.
        let is_char = matches!(self.target.get().kind, Kind::Number(Number::Integer(Integer::Signed(8))));
        let counts_zero = is_char && self.size == Some(text.len() + 1);
        let size = if counts_zero { text.len() } else { self.size_within(text.len())? };
        if !value.is_exact_instance_of::<PyBytes>() {
            if value.is_instance_of::<PyString>() {
                if self.is_string && text.contains(&0) {
                    return Err(PyValueError::new_err("a C string cannot hold a zero"));
                }
            } else if let Some(own) = self.library_s_own(value, text) {
                return Ok(own);
            }
        }
        let (offset, handle) = memory.twins(py)?.get().step(py, access, |table, domain| {
            constant(table, domain, value, (&text[..size], self.target.get().align), self.label)
        })?;
        Ok(Pointer {
            address: memory.base + u64::from(offset),
            backing: Backing::Constant(handle, value.clone(), size),
        })
    }

    /// Where a string came from, if it is still there. If the library has freed or changed it, it is only `bytes` by now.
    fn library_s_own(self, value: &Bound<'py, PyAny>, text: &[u8]) -> Option<Pointer<'py>> {
        let (py, memory) = (value.py(), self.memory.get());
        let (tenant, address): (u64, u64) = value.getattr(&names(py).origin).ok()?.extract().ok()?;
        let owner = (tenant == memory.tenant).then(|| memory.owner_at(py, address))?.ok()?;
        let now = Location { memory: self.memory, owner: owner.as_ref(), address }.read_string(text.len() + 1).ok()?;
        (now.as_bytes() == text).then(|| Pointer { address, backing: owner.map_or(Backing::None, Backing::Owner) })
    }

    #[inline]
    fn reference(self, access: &mut Access, place: &Place) -> PyResult<Pointer<'py>> {
        let (py, theirs) = (self.memory.py(), place.memory.get());
        CType::check_pointer(self.target, &place.ctype)?;
        let (location, whole) =
            (place.location(py), place.length.map(|count| count.saturating_mul(place.ctype.get().step())));
        if let (Some(whole), Some(_)) = (whole, self.size) {
            self.size_within(whole as usize)?;
        }
        if let Content::Copy(data) = location.content()? {
            let data = data.bind(py).as_any();
            let size = self.size.filter(|_| !self.passes_all).or(whole.map(|whole| whole as usize));
            return Wanted { size, passes_all: false, ..self }.buffer(
                access,
                data,
                Source::whole(data)?,
                place.address as usize,
                false,
            );
        }
        if theirs.tenant != self.memory.get().tenant || theirs.has_ended(py) {
            theirs.enter(py, |_| Ok(()))?;
            return Err(PyTypeError::new_err("this points into another domain"));
        }
        if let Some(size @ 1..) = self.size {
            location.plus(size as u64 - 1).read_word(1)?;
        }
        if let Content::Twin(handle, _) = location.content()? {
            let twins = theirs.twins(py)?;
            twins.get().step(py, access, |table, _| {
                table.want(handle, place.address as u32);
                Ok(())
            })?;
        }
        let backing = place.owner.as_ref().map_or(Backing::None, |owner| Backing::Owner(owner.clone_ref(py)));
        Ok(Pointer { address: place.address, backing })
    }

    fn buffer(
        self,
        access: &mut Access,
        value: &Bound<'py, PyAny>,
        source: Source<'py>,
        skipped: usize,
        is_gathered: bool,
    ) -> PyResult<Pointer<'py>> {
        let (py, memory, align) = (value.py(), self.memory.get(), self.target.get().align);
        let start = source.addresses().start + skipped.min(source.size());
        let part = start..start + self.size_within(source.addresses().end - start)?;
        if start as u64 >> 32 == memory.base >> 32 && start != 0 {
            return Ok(Pointer { address: start as u64, backing: Backing::View(value.clone()) });
        }
        let (twins, root) = (memory.twins(py)?, Root::of(self.memory, value, &source)?);
        let usage = Usage { align, is_argument: self.is_argument, is_gathered: is_gathered && !self.is_string };
        let (handle, part) = root.twin(twins.get(), access, part, usage)?;
        let address = self.offer(twins.get(), access, &handle, part, source.is_writable())?;
        let backing = match is_gathered {
            true => Backing::Gathered(handle, root.object),
            false => Backing::Twin(handle, root.object, Some(source)),
        };
        Ok(Pointer { address, backing })
    }

    fn offer(
        self,
        twins: &Twins,
        access: &mut Access,
        handle: &Handle,
        part: Range<usize>,
        is_writable: bool,
    ) -> PyResult<u64> {
        let offset = twins.step(self.memory.py(), access, |table, _| {
            Ok(table.offer(handle, part, is_writable && !self.is_input, self.label))
        })?;
        Ok(self.memory.get().base + u64::from(offset.ok_or_else(errors::stale)?))
    }
}

impl<'py> Location<'_, 'py> {
    #[inline]
    pub fn store(
        self,
        access: &mut Access,
        ctype: &Py<CType>,
        value: &Bound<'py, PyAny>,
        label: &Label,
    ) -> PyResult<()> {
        let (py, size) = (self.py(), ctype.get().size as usize);
        match &ctype.get().kind {
            Kind::Number(number) => self.write(&number.word(ctype.bind(py), value)?.to_le_bytes()[..size]),
            Kind::Pointer(target, is_const) => {
                let (memory, target, is_input) = (self.memory, target.bind(py), *is_const);
                let wanted = Wanted {
                    memory,
                    target,
                    label,
                    is_input,
                    is_string: false,
                    is_argument: false,
                    size: None,
                    passes_all: false,
                };
                let pointer = wanted.pointer(access, value)?;
                let owner = pointer.owner(memory)?;
                self.write(&pointer.address.to_le_bytes()).map(|()| self.keeper().get().keep(py, self.address, owner))
            }
            _ => gil::call_method(ctype.bind(py), "store", (self.place(ctype, Some(1)), value, &**label)).map(drop),
        }
    }
}
