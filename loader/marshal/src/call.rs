//! One call's state, and taking a pointer there and back.

use std::convert::Infallible;
use std::sync::Arc;

use sfi_guest::{Guest, SharedDomain};
use sfi_module::{Error, Function, Offset};
use sfi_os::sync::{Mutex, locked};
use sfi_verifier::escape;

use crate::connection::Connection;
use crate::description::{Buffer, Count, Described, Direction, Operand, Passes, Pointer, Struct, Tables};
use crate::scratch::Scratch;

/// What a table entry needs, to make its calls.
pub struct Plan {
    pub(crate) tables: Arc<Tables>,
    pub(crate) name: String,
    pub(crate) described: Described,
    pub(crate) callee: Arc<SharedDomain>,
    pub(crate) function: Function,
    /// The first arguments, which the host chose for the callee.
    pub(crate) constants: Vec<u64>,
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

/// A struct that the callee has a copy of.
pub struct Passed<'a> {
    pub argument: &'a Pointer,
    /// As the caller gave it, and after the call as the caller gets it back.
    pub bytes: Vec<u8>,
    pub name: &'a str,
    pub layout: &'a Struct,
    pub direction: Direction,
    pub ends: bool,
    pub place: Copied,
    pub fields: Vec<Field>,
}

/// What a pointer field held on each side, before the call.
#[derive(Clone, Copy)]
pub struct Field {
    pub place: Copied,
    /// Whether the callee got an address that faults, as it has no use for what is there.
    pub is_withheld: bool,
}

pub struct Call<'a> {
    pub plan: &'a Plan,
    pub caller: &'a mut Guest,
    pub callee: &'a mut Guest,
    pub(crate) connection: Option<Arc<Mutex<Connection>>>,
    pub scratch: Scratch,
    pub copies: Vec<Copied>,
    pub structs: Vec<Passed<'a>>,
    /// Buffers that go back whole.
    pub(crate) outputs: Vec<Copied>,
    /// Arguments of which only the filled part goes back.
    pub(crate) partial_outputs: Vec<(&'a Pointer, Copied)>,
}

/// A count with no value gives a size that no domain has.
pub fn size_of_array(count: Option<u64>, step: usize) -> usize {
    count.map_or(usize::MAX, |count| (count as usize).saturating_mul(step))
}

/// For a size that is about to be used.
pub fn checked_size(count: Option<u64>, step: usize) -> Result<usize, Error> {
    match size_of_array(count, step) {
        usize::MAX => Err(Error::invalid("its length is negative, overflows, or divides by zero")),
        size => Ok(size),
    }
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
}

impl<'a> Call<'a> {
    pub fn connection(&mut self) -> &Mutex<Connection> {
        self.connection.get_or_insert_with(|| Connection::between(self.caller, self.callee))
    }

    /// `holder` is the struct that the pointer is in, if any.
    pub fn count(&self, count: &Count, words: &[u64], holder: &[u8]) -> Option<u64> {
        let value = |operand| self.operand(operand, words, holder).unwrap_or(0);
        let Ok(count) = count.evaluate(&mut |&operand| Ok::<_, Infallible>(value(operand)));
        count
    }

    /// It has no value if it is the result, or behind a null pointer.
    fn operand(&self, operand: Operand, words: &[u64], holder: &[u8]) -> Option<i128> {
        match operand {
            Operand::Fixed(count) => Some(count.into()),
            Operand::Word(number) => Some(number.read(&words[number.at].to_le_bytes())),
            Operand::Field(number) => Some(number.read(&holder[number.at..])),
            Operand::Behind(number) => {
                let holder = self.structs.iter().find(|each| each.argument.at == number.at);
                holder.map(|holder| number.read(&holder.bytes))
            }
            Operand::Result(_) => None,
        }
    }

    /// Copies back as much of an argument as the callee says that it has filled.
    pub fn filled_back(&mut self, passes: &Passes, copied: Copied, words: &[u64], result: u64) -> Result<(), Error> {
        let Passes::Buffer(Buffer { filled: Some(filled), step, .. }) = passes else { return Ok(()) };
        let result = result.to_le_bytes();
        if filled.any(&|each| matches!(each, Operand::Result(number) if number.read(&result) < 0)) {
            return Ok(());
        }
        let count = filled.evaluate(&mut |&operand| match operand {
            Operand::Result(number) => Ok(number.read(&result)),
            _ => self.operand(operand, words, &[]).ok_or_else(|| Error::invalid("its length is behind a null pointer")),
        })?;
        let (size, capacity) = (checked_size(count, *step)?, copied.size);
        if size > capacity {
            return Err(Error::Invalid(format!("the callee says that it filled {size} bytes, of {capacity}")));
        }
        self.caller.memory_mut().copy_from(copied.original, self.callee.memory(), copied.copy, size)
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

    pub fn buffer_there(&mut self, buffer: &Buffer, original: u64, count: Option<u64>) -> Result<Copied, Error> {
        let size = checked_size(count, buffer.step)?;
        self.caller.memory().check_range(original, size, buffer.direction != Direction::In)?;
        let copied = Copied { original, copy: self.scratch.reserve(self.callee, size, buffer.align)?, size };
        match buffer.direction {
            // Only what the callee says that it wrote goes back.
            Direction::Out if buffer.advances => {}
            Direction::Out => self.callee.memory_mut().fill(copied.copy, size, 0)?,
            _ => self.callee.memory_mut().copy_from(copied.copy, self.caller.memory(), original, size)?,
        }
        self.copies.push(copied);
        if buffer.direction != Direction::In && !buffer.advances && buffer.filled.is_none() {
            self.outputs.push(copied);
        }
        Ok(copied)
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

    pub fn original_of(&self, pointer: u64, size: usize) -> Option<u64> {
        self.copies.iter().find_map(|each| {
            let distance = each.distance(pointer).filter(|distance| size <= each.size - distance)?;
            Some(each.original.wrapping_add(distance as u64))
        })
    }

    /// A copy in the caller's heap, with a zero after it. Unless it is the caller's to free, it
    /// lasts as the original does: until the callee gives something else at the same address.
    pub fn copy_back(&mut self, pointer: u64, size: Option<usize>, is_owned: bool) -> Result<u64, Error> {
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

    pub fn lasting_room(&mut self, pointer: u64, size: usize) -> Result<u64, Error> {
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
pub fn in_region(sender: &Guest, receiver: &Guest, pointer: u64, size: usize, writable: bool) -> Result<u64, Error> {
    let [theirs, ours] =
        [sender, receiver].map(|side| side.memory().region_over(Offset::truncating(pointer), size, writable));
    if theirs.is_none() || theirs != ours {
        let verb = if writable { "can write" } else { "have" };
        return Err(Error::Invalid(format!("it is not within a shared region that both sides {verb}")));
    }
    Ok(receiver.memory().confine(pointer).get())
}
