//! One call: its arguments go in, it runs, and its result comes back.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use sfi_loader::marshal::description::{Check, Count, Number as Integer, Operand};
use sfi_loader::marshal::{self, Frame, Place};
use sfi_loader::twins::Misuse;
use sfi_loader::{Error, Function, Guest, Results};
use smallvec::SmallVec;

use super::ctype::{CType, Kind};
use super::memory::Memory;
use super::place::{self, Location, Reference, copy_of};
use super::plan::{Parameter, Plan};
use super::store::{Backing, Pointer, Wanted, text_of};
use crate::domain::Domain;
use crate::errors;
use crate::gil::{self, Pace};
use crate::twins::{self, Access};

/// A buffer that a rule says is output.
struct Output<'a, 'py> {
    parameter: &'a Parameter,
    address: u64,
    size: usize,
    /// What it held, if the call says how much it has filled.
    earlier: Option<Bound<'py, PyBytes>>,
}

pub struct Call<'a, 'py> {
    plan: &'a Plan,
    memory: &'a Bound<'py, Memory>,
    frame: Frame,
    pointers: SmallVec<[(&'a Parameter, Pointer<'py>); 3]>,
    outputs: Vec<Output<'a, 'py>>,
    /// Each buffer of which it is only checked how much is filled, with its capacity.
    checked: Vec<(&'a Parameter, usize)>,
    /// Callbacks that end with the call.
    brief: Vec<Bound<'py, PyAny>>,
}

#[cold]
fn no_length() -> PyErr {
    let text = "its length is negative or too large, and such lengths do not fit a domain";
    errors::new("BadRange", format!("{text}; if it is a sentinel, take `length` out of the marshalling file"))
}

#[cold]
fn bad_range(error: Error) -> PyErr {
    errors::new("BadRange", error.to_string())
}

impl<'a, 'py> Call<'a, 'py> {
    #[inline]
    pub fn new(plan: &'a Plan, memory: &'a Bound<'py, Memory>) -> Self {
        Self {
            plan,
            memory,
            frame: Frame::default(),
            pointers: SmallVec::new(),
            outputs: Vec::new(),
            checked: Vec::new(),
            brief: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn run(
        &mut self,
        (domain, function, pace): (&Domain, Function, &Pace),
        given: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.memory.py();
        for parameter in &self.plan.parameters {
            let value = parameter.given.and_then(|index| given.get(index)).unwrap_or(parameter.fixed.bind(py));
            self.put(parameter, value).map_err(|error| errors::named(py, &parameter.label, error))?;
        }
        if self.pointers.len() > 1 {
            self.check_aliases()?;
        }
        let before = if self.plan.remembered.is_empty() { Vec::new() } else { self.remember()? };
        let mut in_memory = Vec::new();
        let results = twins::around_call(py, &domain.shared, |guest| {
            pace.run(py, || self.cross(guest, function, &mut in_memory))
        })?;
        for (parameter, pointer) in self.pointers.iter().filter(|(parameter, _)| !parameter.is_input) {
            self.check_unwritten(parameter, pointer)?;
        }
        let word = self.plan.returned.slots.first().map_or(0, |slot| slot.of_results(&results));
        for output in &self.outputs {
            self.restore_unfilled(output, word).map_err(|error| errors::named(py, &output.parameter.label, error))?;
        }
        if !self.checked.is_empty() || !self.plan.checks.is_empty() {
            self.check(&before, word)?;
        }
        match &self.plan.returned.ctype.get().kind {
            Kind::Void => Ok(py.None().into_bound(py)),
            Kind::Number(number) => Ok(number.to_python(py, word)),
            Kind::Pointer(target, _) => self.pointer_result(domain, target, word),
            _ => self.result_by_value(&results, in_memory),
        }
        .map_err(|error| errors::named(py, &self.plan.returned.label, error))
    }

    /// Ends what lasts only for the call, whatever its outcome.
    #[inline(always)]
    pub fn end(&self) -> PyResult<()> {
        let py = self.memory.py();
        for (_, pointer) in &self.pointers {
            if let Backing::Gathered(handle, _) = &pointer.backing {
                let fate = "ended with its call";
                let twins = self.memory.get().twins(py)?;
                twins.get().step(py, &mut Access::ByEntering, |table, memory| table.bury(memory, handle, fate))?;
            }
        }
        self.brief.iter().try_for_each(|callback| gil::call_method(callback, "close", ()).map(drop))
    }

    #[inline(always)]
    fn put(&mut self, parameter: &'a Parameter, value: &Bound<'py, PyAny>) -> PyResult<()> {
        let (py, ctype) = (value.py(), parameter.ctype.bind(value.py()));
        let word = match &ctype.get().kind {
            Kind::Number(number) => number.word(ctype, value)?,
            Kind::Pointer(..) if value.is_none() => 0,
            Kind::Pointer(target, _) => {
                let pointer = self.pointer(parameter, target.bind(py), value)?;
                let address = pointer.address;
                self.pointers.push((parameter, pointer));
                address
            }
            _ => {
                let owner = copy_of(py, &vec![0; ctype.get().size as usize])?;
                let location = Location { memory: self.memory, owner: Some(&owner), address: 0 };
                location.store(&mut Access::ByEntering, &parameter.ctype, value, &parameter.label)?;
                self.frame.put_bytes(&parameter.slots, location.read(ctype.get().size as usize)?.as_bytes());
                // It keeps alive what its pointers lead to.
                self.pointers.push((parameter, Pointer { address: 0, backing: Backing::Owner(owner) }));
                return Ok(());
            }
        };
        parameter.slots.first().inspect(|&&slot| self.frame.put(slot, word));
        Ok(())
    }

    #[inline(always)]
    fn pointer(
        &mut self,
        parameter: &'a Parameter,
        target: &Bound<'py, CType>,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Pointer<'py>> {
        let Parameter { label, is_input, is_string, .. } = parameter;
        let (is_input, is_string) = (*is_input, *is_string);
        let wanted = Wanted {
            memory: self.memory,
            target,
            label,
            is_input,
            is_string,
            is_argument: true,
            size: None,
            passes_all: false,
        };
        match parameter {
            Parameter { length: None, kept: None, must_be_writable: false, .. } => {
                wanted.pointer(&mut Access::ByEntering, value)
            }
            _ => self.pointer_with_rules(parameter, wanted, value),
        }
    }

    fn pointer_with_rules(
        &mut self,
        parameter: &'a Parameter,
        wanted: Wanted<'_, 'py>,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Pointer<'py>> {
        let step = wanted.target.get().step();
        let size = match &parameter.length {
            // One that has no value may be a sentinel, which is the library's to judge.
            Some(length) if parameter.only_checks => self.size(length, step, 0)?,
            Some(length) => Some(self.size(length, step, 0)?.ok_or_else(no_length)?),
            None => None,
        };
        if parameter.only_checks {
            self.checked.extend(size.filter(|_| parameter.filled.is_some()).map(|size| (parameter, size)));
            // A pointer into the domain goes as it would with no rule, so a wild one is still the library's fault.
            let size = size.filter(|_| !value.is_instance_of::<Reference>());
            return Wanted { size, passes_all: true, ..wanted }.pointer(&mut Access::ByEntering, value);
        }
        let mut value = value.clone();
        if parameter.kept == Some(false) && value.is_callable() && !value.is_instance_of::<Reference>() {
            value = gil::call_method(self.memory, "brief_callback", (value,))?;
            self.brief.push(value.clone());
        }
        let items = value.cast::<PyList>().ok().filter(|_| parameter.starts_as_zeros && parameter.filled.is_none());
        if let Some(items) = items {
            for index in 0..size.map_or(usize::MAX, |size| size / step.max(1) as usize).min(items.len()) {
                let zeros = copy_of(items.py(), &vec![0; step as usize])?;
                let location = Location { memory: self.memory, owner: Some(&zeros), address: 0 };
                items.set_item(index, location.load(wanted.target.as_unbound(), Some(1))?)?;
            }
        }
        let pointer = Wanted { size, ..wanted }.pointer(&mut Access::ByEntering, &value)?;
        let writable_size = match &pointer.backing {
            Backing::Twin(.., Some(source)) => source.is_writable().then(|| source.size()),
            Backing::Twin(_, items, None) => items.cast::<PyList>().ok().map(|items| items.len() * step as usize),
            _ => None,
        };
        if parameter.must_be_writable
            && writable_size.is_none()
            && matches!(pointer.backing, Backing::Twin(..) | Backing::Constant(..) | Backing::Gathered(..))
        {
            return Err(PyTypeError::new_err("it is output, so it needs a writable buffer or a list"));
        }
        if let Some(whole) = writable_size.filter(|_| parameter.starts_as_zeros) {
            let (address, size) = (pointer.address, size.unwrap_or(whole));
            let earlier =
                parameter.filled.as_ref().map(|_| self.at(address, |location| location.read(size))).transpose()?;
            self.outputs.push(Output { parameter, address, size, earlier });
        }
        if parameter.kept == Some(true) {
            gil::call_method(self.memory, "hold", (pointer.owner(self.memory)?,))?;
        }
        Ok(pointer)
    }

    fn at<T>(&self, address: u64, body: impl FnOnce(Location<'_, 'py>) -> PyResult<T>) -> PyResult<T> {
        let owner = self.memory.get().owner_at(self.memory.py(), address)?;
        body(Location { memory: self.memory, owner: owner.as_ref(), address })
    }

    /// In bytes. None if it has no value that fits a domain. `result` is the call's, if it has returned.
    fn size(&self, count: &Count, step: u64, result: u64) -> PyResult<Option<usize>> {
        let count = count.evaluate(&mut |operand| self.operand(operand, &[], result))?;
        Ok(marshal::size_of(count, step as usize).filter(|&size| u32::try_from(size).is_ok()))
    }

    /// None if the pointer is null.
    fn behind(&self, number: Integer) -> PyResult<Option<i128>> {
        let address = Some(self.frame.get(Place::Word(number.at))).filter(|&address| address != 0);
        let read = |location: Location| location.plus(number.offset as u64).read_word(number.size.min(8) as u64);
        address.map(|address| self.at(address, read).map(|word| number.of_word(word))).transpose()
    }

    /// The numbers that checks compare with what they were before the call, each with its word.
    fn remember(&self) -> PyResult<Vec<(usize, i128)>> {
        self.plan.remembered.iter().map(|&number| Ok((number.at, self.behind(number)?.unwrap_or(0)))).collect()
    }

    fn operand(&self, operand: &Operand, before: &[(usize, i128)], result: u64) -> PyResult<i128> {
        let found = match operand {
            Operand::Behind(number) => Some(self.behind(*number)?.unwrap_or(0)),
            Operand::Old(old) => match **old {
                Operand::Behind(number) => before.iter().find(|each| each.0 == number.at).map(|each| each.1),
                _ => return self.operand(old, before, result),
            },
            _ => operand.in_frame(|at| Some(self.frame.get(Place::Word(at))), result),
        };
        found.ok_or_else(|| PyTypeError::new_err("its rule names something that stubs do not have"))
    }

    /// In bytes. None if it has no value, or is behind a null pointer.
    fn filled_size(&self, parameter: &Parameter, result: u64) -> PyResult<Option<usize>> {
        let (Some(filled), Kind::Pointer(target, _)) = (&parameter.filled, &parameter.ctype.get().kind) else {
            return Ok(None);
        };
        let count = filled.filled(result, &mut |operand| match operand {
            Operand::Behind(number) => self.behind(*number).map(|found| found.unwrap_or(-1)),
            _ => self.operand(operand, &[], result),
        })?;
        Ok(marshal::size_of(count, target.get().step() as usize))
    }

    /// That the library has kept to its description.
    fn check(&self, before: &[(usize, i128)], result: u64) -> PyResult<()> {
        let py = self.memory.py();
        for &(parameter, capacity) in &self.checked {
            let filled = self.filled_size(parameter, result)?.unwrap_or(0);
            marshal::require_within(filled, capacity)
                .map_err(|error| errors::prefixed(py, &parameter.label, bad_range(error)))?;
        }
        self.plan.checks.iter().try_for_each(|check| {
            let value = check.0.value(&mut |operand| self.operand(operand, before, result))?;
            check.require(value, Check::BROKEN).map_err(|error| errors::prefixed(py, &self.plan.name, bad_range(error)))
        })
    }

    /// Two twins of the same bytes would not see each other's writes during the call. One twin that is both input and
    /// output is worked on in place, so it must not start as zeros.
    fn check_aliases(&mut self) -> PyResult<()> {
        let buffers = || {
            self.pointers.iter().filter_map(|(parameter, pointer)| match &pointer.backing {
                Backing::Twin(handle, _, Some(source)) => Some((*parameter, handle, source.addresses())),
                _ => None,
            })
        };
        for (index, (parameter, handle, bytes)) in buffers().enumerate() {
            for (other, other_handle, others) in buffers().take(index) {
                if bytes.end <= others.start || others.end <= bytes.start {
                    continue;
                }
                if handle != other_handle && !(parameter.is_input && other.is_input) {
                    return Err(PyTypeError::new_err(format!(
                        "{}: it shares memory with {}, and neither is a view of the other; pass slices of one object",
                        parameter.label, other.label
                    )));
                }
                self.outputs
                    .retain(|output| ![parameter.position, other.position].contains(&output.parameter.position));
            }
        }
        Ok(())
    }

    /// No Python code may run here.
    #[inline(always)]
    fn cross(&mut self, guest: &mut Guest, function: Function, in_memory: &mut Vec<u8>) -> Result<Results, Error> {
        self.outputs.iter().try_for_each(|output| guest.memory_mut().fill(output.address, output.size, 0))?;
        let returned = &self.plan.returned;
        if returned.is_in_memory {
            let layout = (returned.ctype.get().size as usize, returned.ctype.get().align);
            *in_memory = self.frame.call_with_hidden_pointer(guest, function, layout)?;
            return Ok(Results::default());
        }
        if self.plan.is_in_integer_registers {
            let integer = [guest.call(function, self.frame.registers.integer)?, 0];
            return Ok(Results { integer, ..Results::default() });
        }
        self.frame.call(guest, function, returned.x87_count)
    }

    /// For `bytes` that were passed where the library may write.
    #[inline]
    fn check_unwritten(&self, parameter: &Parameter, pointer: &Pointer) -> PyResult<()> {
        let Backing::Constant(handle, object, size) = &pointer.backing else { return Ok(()) };
        let (py, text) = (object.py(), &text_of(object).unwrap_or(Ok(&[]))?[..*size]);
        let misuse = self.memory.get().enter(py, |guest| {
            Ok(match guest.memory().view(pointer.address, size + 1)?.split_at(*size) {
                (now, _) if now != text => Some(Misuse::WroteToInput),
                (_, end) => (end != [0]).then_some(Misuse::WroteOutside),
            })
        })?;
        let Some(misuse) = misuse else { return Ok(()) };
        self.memory.get().twins(py)?.get().table.get_mut(py).forget_constants(handle);
        Err(twins::misused(misuse, &parameter.label))
    }

    fn restore_unfilled(&self, output: &Output, result: u64) -> PyResult<()> {
        let Some(earlier) = &output.earlier else { return Ok(()) };
        let filled = self.filled_size(output.parameter, result).and_then(|size| {
            let size = size.ok_or_else(no_length)?;
            marshal::require_within(size, output.size).map(|()| size).map_err(bad_range)
        });
        let kept = filled.as_ref().copied().unwrap_or(0);
        self.at(output.address, |location| location.plus(kept as u64).write(&earlier.as_bytes()[kept..]))?;
        filled.map(drop)
    }

    #[inline]
    fn pointer_result(&self, domain: &Domain, target: &Py<CType>, address: u64) -> PyResult<Bound<'py, PyAny>> {
        let (py, returned) = (self.memory.py(), &self.plan.returned);
        if address == 0 || !returned.is_string && returned.length.is_none() {
            return place::pointer(self.memory, target, address, self.owner_among_arguments(address)?);
        }
        let size = |length| self.size(length, target.get().step(), address)?.ok_or_else(no_length);
        let size = returned.length.as_ref().map(size).transpose()?;
        let copy = self.at(address, |location| match (size, &returned.free) {
            (Some(size), _) => location.read(size).map(Bound::into_any),
            (None, Some(_)) => location.read_string(usize::MAX).map(Bound::into_any),
            (None, None) => location.read_text(),
        })?;
        if let Some(free) = &returned.free {
            domain.run(py, |guest| marshal::free_with(guest, free, address))?;
        }
        Ok(copy)
    }

    /// Twins and constants are found by their addresses. Allocations are known only to the pointers that have them.
    #[inline]
    fn owner_among_arguments(&self, address: u64) -> PyResult<Option<Py<super::owner::Owner>>> {
        for (_, pointer) in &self.pointers {
            if let Backing::Owner(_) | Backing::View(_) = pointer.backing
                && let Some(owner) = pointer.owner(self.memory)?.filter(|owner| owner.get().holds(address))
            {
                return Ok(Some(owner));
            }
        }
        Ok(None)
    }

    fn result_by_value(&self, results: &Results, mut bytes: Vec<u8>) -> PyResult<Bound<'py, PyAny>> {
        let returned = &self.plan.returned;
        let x87 = results.x87[..returned.x87_count].as_flattened().iter().copied();
        bytes.extend(returned.slots.iter().map(|slot| slot.of_results(results)).chain(x87).flat_map(u64::to_le_bytes));
        bytes.resize(returned.ctype.get().size as usize, 0);
        let owner = copy_of(self.memory.py(), &bytes)?;
        // Its pointers may lead to temporary arguments, which would otherwise die before they are read.
        for (offset, word) in (0..).step_by(8).zip(bytes.as_chunks().0) {
            let address = u64::from_le_bytes(*word);
            let found = self.owner_among_arguments(address)?;
            let found = if found.is_some() { found } else { self.memory.get().owner_at(self.memory.py(), address)? };
            owner.get().keep(self.memory.py(), offset, found);
        }
        Location { memory: self.memory, owner: Some(&owner), address: 0 }.load(&returned.ctype, Some(1))
    }
}
