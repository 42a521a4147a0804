//! One call: its arguments go there, it runs, and its output and result come back.

use std::sync::Arc;

use sfi_core::arch::registers::{Arguments, Results};
use sfi_guest::{Guest, SharedDomain};
use sfi_module::{Error, Function};
use sfi_os::sync::{Mutex, locked};
use sfi_verifier::escape;

use crate::connection::Connection;
use crate::description::{
    Buffer, Count, Described, Direction, Passes, Pointer, REGISTER_WORDS, Tables, mask_vectors, mask_words,
};
use crate::scratch::Scratch;
use crate::structs::Passed;

/// What a table entry needs, to make its calls.
pub struct Plan {
    pub(crate) tables: Arc<Tables>,
    pub(crate) name: String,
    described: Described,
    callee: Arc<SharedDomain>,
    function: Function,
    /// The first arguments, which the host chose for the callee.
    constants: Vec<u64>,
}

/// Bytes of the caller's that have a counterpart in the callee.
#[derive(Clone, Copy)]
pub struct Copied {
    pub original: u64,
    pub copy: u64,
    pub size: usize,
}

impl Copied {
    /// How far into the copy `pointer` is. It may be at the end.
    pub fn distance(&self, pointer: u64) -> Option<usize> {
        Some(pointer.wrapping_sub(self.copy) as usize).filter(|&distance| distance <= self.size)
    }
}

pub struct Call<'a> {
    pub plan: &'a Plan,
    pub caller: &'a mut Guest,
    pub callee: &'a mut Guest,
    connection: Option<Arc<Mutex<Connection>>>,
    pub scratch: Scratch,
    pub copies: Vec<Copied>,
    pub structs: Vec<Passed<'a>>,
    /// Buffers that go back whole.
    outputs: Vec<Copied>,
}

pub fn size_of_array(count: u64, step: usize) -> usize {
    (count as usize).saturating_mul(step)
}

/// Says which function, argument or field a failure is about. A domain's own fault stays as it is.
pub fn about(error: Error, name: &str) -> Error {
    match error {
        Error::BadRange { .. } | Error::Invalid(_) if !name.is_empty() => {
            Error::Invalid(format!("{}: {error}", escape(name)))
        }
        other => other,
    }
}

impl Plan {
    pub fn new(
        tables: Arc<Tables>,
        name: &str,
        callee: Arc<SharedDomain>,
        function: Function,
        constants: &[u64],
    ) -> Self {
        Self {
            described: tables.functions[name].clone(),
            tables,
            name: name.into(),
            callee,
            function,
            constants: constants.into(),
        }
    }

    pub fn serve(&self, caller: &mut Guest, given: &Arguments, stack: u64, results: &mut Results) -> Result<(), Error> {
        let outcome = caller.visit(&self.callee).and_then(|mut callee| {
            let mut call = Call {
                plan: self,
                caller,
                callee: &mut callee,
                connection: None,
                scratch: Scratch::default(),
                copies: Vec::new(),
                structs: Vec::new(),
                outputs: Vec::new(),
            };
            let outcome = call.run(given, stack).map_err(|error| about(error, &self.name));
            let released = call.scratch.release(call.callee);
            outcome.and_then(|results| released.map(|()| results))
        });
        *results = outcome.map_err(|error| caller.link_error(self.callee.name(), error))?;
        Ok(())
    }
}

impl<'a> Call<'a> {
    fn run(&mut self, given: &Arguments, stack: u64) -> Result<Results, Error> {
        let (plan, described) = (self.plan, &self.plan.described);
        if self.callee.needs_reset() {
            return Err(Error::NeedsReset);
        }
        let mut theirs = [&plan.constants, &given.integer[..REGISTER_WORDS - plan.constants.len()]].concat();
        let on_stack = self.caller.memory().read_vec(stack, described.arguments.stack.len() * 8)?;
        theirs.extend(on_stack.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        mask_words(&mut theirs[..REGISTER_WORDS], &described.arguments.integers);
        mask_words(&mut theirs[REGISTER_WORDS..], &described.arguments.stack);

        let mut words = theirs.clone();
        for pointer in described.pointers.iter().filter(|pointer| pointer.at >= plan.constants.len()) {
            words[pointer.at] = self.argument(pointer, &theirs).map_err(|error| about(error, &pointer.name))?;
        }
        let mut arguments = Arguments { sse_count: described.arguments.vectors.len() as u64, ..*given };
        arguments.integer.copy_from_slice(&words[..REGISTER_WORDS]);
        mask_vectors(&mut arguments.sse, &described.arguments.vectors);
        let stack: Vec<_> = words[REGISTER_WORDS..].iter().flat_map(|word| word.to_le_bytes()).collect();

        let cross = || self.callee.call_with(plan.function, &arguments, &stack, described.x87_results);
        let mut results = SharedDomain::lend(self.caller, cross)?;
        mask_words(&mut results.integer, &described.results.integers);
        mask_vectors(&mut results.sse, &described.results.vectors);

        for output in &self.outputs {
            self.caller.memory_mut().copy_from(output.original, self.callee.memory(), output.copy, output.size)?;
        }
        self.structs_back()?;
        if let Some(passes) = &described.result {
            let result = self.result(passes, results.integer[0], &theirs);
            results.integer[0] = result.map_err(|error| about(error, "its result"))?;
        }
        self.end_twins()?;
        Ok(results)
    }

    pub fn connection(&mut self) -> &Mutex<Connection> {
        self.connection.get_or_insert_with(|| Connection::between(self.caller, self.callee))
    }

    /// `holder` is the struct that the pointer is in, if any.
    pub fn count(&self, count: Count, words: &[u64], holder: &[u8]) -> u64 {
        match count {
            Count::Fixed(count) => count,
            Count::Word(number) => number.read(&words[number.at].to_le_bytes()),
            Count::Field(number) => number.read(&holder[number.at..]),
            Count::Behind(number) => {
                let holder = self.structs.iter().find(|each| each.argument.at == number.at);
                holder.map_or(0, |holder| number.read(&holder.bytes))
            }
        }
    }

    fn argument(&mut self, pointer: &'a Pointer, words: &[u64]) -> Result<u64, Error> {
        let original = words[pointer.at];
        match &pointer.passes {
            _ if original == 0 => Ok(0),
            Passes::Struct { name, direction, ends } => self.struct_there(pointer, name, *direction, *ends, original),
            Passes::Buffer(buffer) => {
                Ok(self.buffer_there(buffer, original, self.count(buffer.count, words, &[]))?.copy)
            }
            Passes::SharedBuffer(buffer) => {
                let size = size_of_array(self.count(buffer.count, words, &[]), buffer.step);
                in_region(self.caller, self.callee, original, size, buffer.direction != Direction::In)
            }
            passes => self.there(passes, original),
        }
    }

    /// What the callee gets for a pointer that is not null, and needs no count.
    pub fn there(&mut self, passes: &Passes, original: u64) -> Result<u64, Error> {
        match passes {
            Passes::Shared => in_region(self.caller, self.callee, original, 1, false),
            Passes::Handle { kind, ends } => {
                let mut connection = locked(self.connection());
                let address = connection.handle(kind, original)?;
                if *ends {
                    // Now, so that no other thread of the caller's can end it a second time.
                    connection.end_handle(original);
                }
                Ok(address)
            }
            Passes::String => {
                let size = self.caller.memory().string_length(original, usize::MAX)?;
                let copy = self.scratch.reserve(self.callee, size + 1, 1)?;
                self.callee.memory_mut().copy_from(copy, self.caller.memory(), original, size)?;
                self.callee.memory_mut().write(copy + size as u64, &[0])?;
                self.copies.push(Copied { original, copy, size });
                Ok(copy)
            }
            _ => Err(Error::invalid("it must be null")),
        }
    }

    pub fn buffer_there(&mut self, buffer: &Buffer, original: u64, count: u64) -> Result<Copied, Error> {
        let size = size_of_array(count, buffer.step);
        self.caller.memory().check_range(original, size, buffer.direction != Direction::In)?;
        let copied = Copied { original, copy: self.scratch.reserve(self.callee, size, buffer.align)?, size };
        match buffer.direction {
            // Only what the callee says that it wrote goes back.
            Direction::Out if buffer.advances => {}
            Direction::Out => self.callee.memory_mut().fill(copied.copy, size, 0)?,
            _ => self.callee.memory_mut().copy_from(copied.copy, self.caller.memory(), original, size)?,
        }
        self.copies.push(copied);
        if buffer.direction != Direction::In && !buffer.advances {
            self.outputs.push(copied);
        }
        Ok(copied)
    }

    fn result(&mut self, passes: &Passes, pointer: u64, words: &[u64]) -> Result<u64, Error> {
        match *passes {
            Passes::Copy { count, step, is_owned } if pointer != 0 => {
                let size = count.map(|count| size_of_array(self.count(count, words, &[]), step));
                self.copy_back(pointer, size, is_owned)
            }
            _ => self.back(passes, pointer),
        }
    }

    /// What the caller gets for a pointer that needs no count.
    pub fn back(&mut self, passes: &Passes, pointer: u64) -> Result<u64, Error> {
        match passes {
            _ if pointer == 0 => Ok(0),
            Passes::Shared => in_region(self.callee, self.caller, pointer, 1, false),
            Passes::Handle { kind, .. } => locked(self.connection()).token(kind, pointer),
            Passes::Message => self.copy_back(pointer, None, false),
            _ => self.original_of(pointer, 0).ok_or_else(|| Error::invalid("the callee pointed it at no argument")),
        }
    }

    fn original_of(&self, pointer: u64, size: usize) -> Option<u64> {
        self.copies.iter().find_map(|each| {
            let distance = each.distance(pointer).filter(|distance| size <= each.size - distance)?;
            Some(each.original.wrapping_add(distance as u64))
        })
    }

    /// A copy in the caller's heap, with a zero after it. Unless it is the caller's to free, it
    /// lasts as the original does: until the callee gives something else at the same address.
    fn copy_back(&mut self, pointer: u64, size: Option<usize>, is_owned: bool) -> Result<u64, Error> {
        let size = size.map_or_else(|| self.callee.memory().string_length(pointer, usize::MAX), Ok)?;
        self.callee.memory().check_range(pointer, size, false)?;
        let copy = match self.original_of(pointer, size) {
            _ if is_owned => self.caller.allocate(size + 1)?,
            Some(original) => return Ok(original),
            None => self.lasting_room(pointer, size + 1)?,
        };
        self.caller.memory_mut().copy_from(copy, self.callee.memory(), pointer, size)?;
        self.caller.memory_mut().write(copy + size as u64, &[0])?;
        if is_owned {
            self.callee.free(pointer)?;
        }
        Ok(copy)
    }

    fn lasting_room(&mut self, pointer: u64, size: usize) -> Result<u64, Error> {
        let known = locked(self.connection()).results.get(&pointer).copied();
        match known {
            Some((block, room)) if size <= room => return Ok(block),
            Some(_) => {}
            None => locked(self.connection()).require_room()?,
        }
        let block = self.caller.allocate(size)?;
        let replaced = locked(self.connection()).results.insert(pointer, (block, size));
        // A block that another thread has only just made is in use.
        if let Some((outgrown, _)) = replaced.filter(|_| replaced == known) {
            self.caller.free(outgrown)?;
        }
        Ok(block)
    }
}

/// A region has the same offset in every domain, and the sender's base stays hidden. The sender must have
/// those bytes too, or it could make the receiver use what that shares with someone else.
fn in_region(sender: &Guest, receiver: &Guest, pointer: u64, size: usize, writable: bool) -> Result<u64, Error> {
    let [theirs, ours] = [sender, receiver].map(|side| side.memory().region_over(pointer as u32, size, writable));
    if theirs.is_none() || theirs != ours {
        let verb = if writable { "can write" } else { "have" };
        return Err(Error::Invalid(format!("it is not within a shared region that both sides {verb}")));
    }
    Ok(receiver.memory().address(pointer as u32))
}
