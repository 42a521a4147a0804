//! A library's memory, calls and callbacks.

use std::marker::PhantomData;
use std::sync::Arc;

use sfi_loader::sync::locked;
use sfi_loader::{Arguments, Guest, HostFunction, Results};

use crate::count::checked;
use crate::frame::{Cursor, Outgoing, get_result, set_result, widen, x87_count};
use crate::library::{Bin, Claim, Garbage, Shared};
use crate::machine::Machine;
use crate::value::{decode_all, encode_all};
use crate::{
    Bits, Callback, Give, HostError, Incoming, Interface, Owned, Passed, Ptr, Result, Tainted, Value, invalid,
};

const MALLOC_ALIGNMENT: usize = 16;

/// An entry of the jump table, or a function pointer from the domain.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Target {
    Export(usize),
    Pointer(Ptr<()>),
}

/// A library, as its owner and its callbacks see it. Each accessor copies, and checks its range.
pub struct Sandbox<'a, I> {
    pub(crate) machine: Machine<'a>,
    pub(crate) shared: &'a Arc<Shared>,
    interface: PhantomData<fn() -> I>,
}

/// The return stub of a call from a domain.
pub(crate) fn serve<I: Interface, R: Value>(
    mut sandbox: Sandbox<I>,
    function: &impl Fn(&mut Sandbox<I>, &mut Incoming) -> Result<Tainted<R>, HostError>,
    registers: &Arguments,
    stack: u64,
    results: &mut Results,
) -> Result<(), HostError> {
    let mut incoming = Incoming { at: Cursor::returning::<R>(), registers: *registers, stack };
    let result = function(&mut sandbox, &mut incoming)?.0;
    if R::CLASSES == b"M" {
        results.integer[0] = registers.integer[0];
        sandbox.machine.write(registers.integer[0], R::SIZE, |bytes| result.encode(bytes))?;
    } else {
        set_result(results, &result);
    }
    Ok(())
}

impl<'a, I: Interface> Sandbox<'a, I> {
    pub(crate) fn new(machine: Machine<'a>, shared: &'a Arc<Shared>) -> Self {
        Self { machine, shared, interface: PhantomData }
    }

    /// Gives back what dropped handles held, and makes a claim on nothing yet.
    fn collect(&mut self) -> Result<Claim> {
        let native_bin = |_: &_| Ok(locked(&self.shared.native_bin).clone());
        let bin = self.machine.look(|guest| Ok(guest.attachment::<Bin>()), native_bin)?;
        let next = || locked(&bin).pop();
        while let Some(each) = next() {
            let outcome = match each {
                Garbage::Block(block) => self.machine.act(|guest| guest.free(block), |it| it.free(block)),
                Garbage::Gate(pointer) => {
                    self.machine.act(|guest| guest.remove_callback(pointer), |it| it.remove_callback(pointer))
                }
            };
            if matches!(outcome, Err(crate::Error::Busy)) {
                locked(&bin).push(each);
            }
            outcome?;
        }
        Ok(Claim(Arc::downgrade(&bin), None))
    }

    /// For a domain that goes on without this library.
    pub(crate) fn tidy(&mut self) {
        let _ = self.collect();
    }

    pub fn allocate<T: Value>(&mut self, count: impl Give<u64>) -> Result<Owned<T>> {
        let size = count.give().0.saturating_mul(T::SIZE as u64);
        let Ok(size) = u32::try_from(size).map(|size| size as usize) else {
            return invalid("a length does not fit a domain");
        };
        let (mut claim, slack) = (self.collect()?, if T::ALIGN > MALLOC_ALIGNMENT { T::ALIGN - 1 } else { 0 });
        let room = (size + slack).max(1);
        let block = self.machine.act(|guest| guest.allocate(room), |native| native.allocate(room))?;
        claim.1 = Some(Garbage::Block(block));
        let address = block.next_multiple_of(slack as u64 + 1);
        self.machine.act(
            |guest| guest.memory_mut().fill(address, size, 0),
            |it| it.view_mut(address, size).map(|it| it.fill(0)),
        )?;
        Ok(Owned { ptr: Ptr::from_address(address), claim })
    }

    /// A zero element follows the copy, so that it can be a string.
    pub fn copy_in<T: Value>(&mut self, values: &[T]) -> Result<Owned<T>> {
        let copy = self.allocate(values.len() as u64 + 1)?;
        self.write_slice(&copy, values)?;
        Ok(copy)
    }

    pub fn read<T: Value>(&self, from: impl Give<Ptr<T>>) -> Result<T::Out> {
        let from = from.give().0;
        Ok(self.machine.read(from.0, T::SIZE, T::decode).map_err(from.about())?.out())
    }

    pub fn write<T: Value>(&mut self, to: impl Give<Ptr<T>>, value: impl Give<T>) -> Result<()> {
        self.write_slice(to, &[value.give().0])
    }

    pub fn read_slice<T: Value>(&self, from: impl Give<Ptr<T>>, count: impl Give<u64>) -> Result<Tainted<Vec<T>>> {
        let size = (count.give().0 as usize).saturating_mul(T::SIZE);
        let from = from.give().0;
        self.machine.read(from.0, size, |bytes| Tainted(decode_all(bytes).collect())).map_err(from.about())
    }

    pub fn write_slice<T: Value>(&mut self, to: impl Give<Ptr<T>>, values: &[T]) -> Result<()> {
        let to = to.give().0;
        self.machine.write(to.0, values.len() * T::SIZE, |bytes| encode_all(values, bytes)).map_err(to.about())
    }

    /// The string must end within `limit` bytes.
    pub fn read_string(&self, from: Ptr<u8>, limit: usize) -> Result<Tainted<Vec<u8>>> {
        let domain = |guest: &Guest| Ok(guest.memory().read_string(from.0, limit)?.into_bytes());
        self.machine
            .look(domain, |native| Ok(native.string(from.0, limit)?.to_vec()))
            .map(Tainted)
            .map_err(from.about())
    }

    pub fn read_bits<S, T: Value>(&self, record: Ptr<S>, field: Bits<S, T>) -> Result<T::Out> {
        let range = field.bytes();
        let first = record.named(field.name).after::<u8>(range.start as u64);
        Ok(self.machine.read(first.0, range.len(), |bytes| field.extract(bytes)).map_err(first.about())?.out())
    }

    pub fn write_bits<S, T: Value>(&mut self, record: Ptr<S>, field: Bits<S, T>, value: impl Give<T>) -> Result<()> {
        let range = field.bytes();
        let first = record.named(field.name).after::<u8>(range.start as u64);
        let mut bytes = self.read_slice(first, range.len() as u64)?.0;
        field.insert(&mut bytes, value.give().0);
        self.write_slice(first, &bytes)
    }
}

/// For generated code.
#[doc(hidden)]
impl<I: Interface> Sandbox<'_, I> {
    pub fn word<T: Value>(value: Tainted<T>) -> u64 {
        widen(&value.0)[0]
    }

    /// The call stub for up to six integers and pointers.
    #[inline]
    pub fn call_words<R: Value, const N: usize>(&mut self, index: usize, words: [u64; N]) -> Result<R::Out> {
        let result = match &mut self.machine {
            Machine::Domain(domain) => domain.call(&self.shared.table[index], &words)?,
            Machine::Guest(guest) => guest.call(self.shared.table[index], words)?,
            Machine::Native(_) => {
                return self.call::<R>(Target::Export(index), &words.each_ref().map(|it| it as _), &[]);
            }
        };
        Ok(R::decode(&result.to_le_bytes()).out())
    }

    pub fn call<R: Value>(&mut self, target: Target, fixed: &[&dyn Passed], extra: &[&dyn Passed]) -> Result<R::Out> {
        let mut frame = Outgoing { at: Cursor::returning::<R>(), registers: Arguments::default(), stack: Vec::new() };
        let room = if R::CLASSES == b"M" { Some(self.allocate::<R>(1)?) } else { None };
        frame.registers.integer[0] = room.as_ref().map_or(0, |room| room.ptr.0);
        fixed.iter().for_each(|each| each.put(&mut frame, false));
        extra.iter().for_each(|each| each.put(&mut frame, true));
        let domain = |guest: &mut Guest| {
            let function = match target {
                Target::Export(index) => self.shared.table[index],
                Target::Pointer(pointer) => guest.module().function_at(pointer.0)?,
            };
            guest.call_with(function, &frame.registers, &frame.stack, x87_count::<R>())
        };
        let results =
            self.machine.act(domain, |it| it.call(target, &frame.registers, &frame.stack, x87_count::<R>()))?;
        room.map_or_else(|| Ok(get_result::<R>(results).out()), |room| self.read::<R>(&room))
    }

    pub fn variable<T>(&self, index: usize) -> Result<Ptr<T>> {
        let found = self.machine.look(|guest| guest.variable(I::VARIABLES[index]), |native| Ok(native.variable(index)));
        found.map(Ptr::from_address)
    }

    /// Copies out a result, a string if it has no size, and then has the library free it if it should.
    pub fn fetch(
        &mut self,
        from: Ptr<u8>,
        count: Option<Tainted<u64>>,
        step: u64,
        release: Option<usize>,
    ) -> Result<Tainted<Option<Vec<u8>>>> {
        let copy = match count {
            _ if from.0 == 0 => return Ok(Tainted(None)),
            Some(count) => self.read_slice(from, (checked(count)? as u64).saturating_mul(step))?,
            None => self.read_string(from, usize::MAX)?,
        };
        if let Some(index) = release {
            self.call_words::<(), 1>(index, [from.0])?;
        }
        Ok(Tainted(Some(copy.0)))
    }

    pub fn register<T, R: Value>(
        &mut self,
        function: impl Fn(&mut Sandbox<I>, &mut Incoming) -> Result<Tainted<R>, HostError> + Send + Sync + 'static,
    ) -> Result<Callback<T>> {
        let (mut claim, function) = (self.collect()?, Arc::new(function));
        let (weak, shared) = (Arc::downgrade(&function), self.shared.clone());
        let run = move |machine: Machine, arguments: &Arguments, stack, results: &mut Results| {
            let function = weak.upgrade().ok_or("the library used a callback that has been dropped")?;
            serve(Sandbox::new(machine, &shared), &*function, arguments, stack, results)
        };
        let run = Arc::new(run);
        let in_domain = run.clone();
        let host = HostFunction::general(move |guest, arguments, stack, results| {
            in_domain(Machine::Guest(guest), arguments, stack, results)
        });
        let pointer = self.machine.act(|guest| guest.add_callback(host), |native| native.add_callback(run))?;
        claim.1 = Some(Garbage::Gate(pointer));
        Ok(Callback { ptr: Ptr::from_address(pointer), _function: function, _claim: claim })
    }
}
