//! What the caller gets for a pointer of the callee's.

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;

use super::image::{Image, Shape};
use super::there::{in_region, sharer};
use super::{Call, Holder, Sides};
use crate::caller::Caller;
use crate::connection::require_room;
use crate::context::{Copied, KeptCopy, ResultCopies, Room, SharedContext};
use crate::description::{Direction, Passes, Returned};
use crate::tables::damaged;

pub fn free_with(callee: &mut Guest, function: &str, address: u64) -> Result<(), Error> {
    callee.call(callee.module().function(function)?, [address]).map(drop)
}

fn count_in(copies: &mut ResultCopies, size: usize, limit: usize) -> Result<(), Error> {
    require_room(copies.count())?;
    copies.total_size = copies.total_size.saturating_add(size);
    (copies.total_size <= limit).then_some(()).ok_or_else(|| Error::invalid("the callee's results take too much room"))
}

/// Copies bytes that hold no pointers, and puts a zero after them.
pub fn receive_flat(sides: &mut Sides, place: Copied) -> Result<u64, Error> {
    sides.caller.receive(place, sides.callee.memory())?;
    sides.caller.write(place.original + place.size as u64, &[0]).map(|()| place.original)
}

/// A block of the caller's for `size` bytes and a zero. If its capacity is more, the rest is zeros.
pub fn block_with_room(caller: &mut dyn Caller, size: usize, capacity: usize) -> Result<u64, Error> {
    if capacity <= size {
        return caller.allocate(size + 1);
    }
    if capacity > caller.memory_limit() {
        return Err(Error::OutOfMemory(capacity));
    }
    let block = caller.allocate(capacity)?;
    caller.write(block + size as u64, &vec![0; capacity - size]).map(|()| block)
}

/// None if it holds pointers. Those bytes are readable.
pub fn flat_size(callee: &Guest, shape: Shape, pointer: u64) -> Result<Option<usize>, Error> {
    match shape {
        Shape::String => callee.memory().string_length(pointer, usize::MAX).map(Some),
        Shape::Bytes(size) => callee.memory().check_range(pointer, size, false).map(|()| Some(size)),
        Shape::Elements(..) | Shape::Until(..) => Ok(None),
    }
}

/// A block of the caller's for a slot, with zeros at first. An earlier one serves if it is large enough.
pub fn room(caller: &mut dyn Caller, context: &SharedContext, slot: usize, mut room: Copied) -> Result<u64, Error> {
    let earlier = context.held().rooms.extract_if(.., |other| other.slot == slot).next();
    let capacity;
    (room.original, capacity) = match earlier {
        Some(earlier) if room.size <= earlier.capacity => (earlier.place.original, earlier.capacity),
        _ => {
            // It is the caller that has asked for another.
            earlier.map_or(Ok(()), |earlier| caller.free(earlier.place.original))?;
            let size = u32::try_from(room.size).map_err(|_| Error::OutOfMemory(room.size))? as usize;
            let block = caller.allocate(size.max(1))?;
            caller.write(block, &vec![0; size]).map(|()| (block, size))?
        }
    };
    context.held().rooms.push(Room { slot, place: room, capacity });
    Ok(room.original)
}

impl<'a> Call<'a> {
    pub(super) fn back(
        &mut self,
        sides: &mut Sides,
        passes: &'a Passes,
        pointer: u64,
        holder: Holder,
    ) -> Result<u64, Error> {
        let stray = || Error::invalid("the callee pointed it at no argument");
        match passes {
            Passes::Required(inner) => match self.back(sides, inner, pointer, holder)? {
                0 if !self.can_be_null(sides, inner, holder) => Err(Error::invalid("the callee made it null")),
                word => Ok(word),
            },
            Passes::Data(lent) => self.data_back(sides, *lent, pointer),
            Passes::Owner => Ok(self.owner),
            _ if pointer == 0 => Ok(0),
            Passes::Handle { kind, begins, .. } => self.handle_back(sides, kind, *begins, pointer),
            Passes::Returned(returned) => {
                let behind = match &returned.of {
                    Passes::Buffer(buffer) => self.behind(sides, buffer, holder)?,
                    _ => 0,
                };
                Ok(self.copy_back(sides, returned, pointer.wrapping_sub(behind), holder)?.wrapping_add(behind))
            }
            Passes::Shared => in_region(sides.callee, sharer(sides.caller)?, pointer, 1, false),
            Passes::Callback(name, _) => self
                .callback_back(sides, name, pointer)?
                .ok_or_else(|| Error::invalid("it is not one of the caller's functions")),
            Passes::Room(slot, size) => {
                let size = self.size(sides, size, 1, holder)?;
                let context = self.context_of(sides).clone();
                let room = room(sides.caller, &context, *slot, Copied { original: 0, copy: 0, size })?;
                self.set_slot(sides, *slot, room).map(|()| room)
            }
            Passes::Within(before, after) => {
                let (before, after) = (self.size(sides, before, 1, holder)?, self.size(sides, after, 1, holder)?);
                let found = match self.handed_over.is_empty() {
                    true => self.original_of(sides, pointer, before, after),
                    false => self.handed_over.iter().find_map(|each| each.original_of(pointer, before, after)),
                };
                // With nothing to reach, it may be left over from a block that the callee has freed.
                found.or(((before, after) == (0, 0)).then_some(0)).ok_or_else(stray)
            }
            Passes::Argument => self.original_of(sides, pointer, 0, 0).ok_or_else(stray),
            _ if sides.caller.domain().is_some() => self.original_of(sides, pointer, 0, 0).ok_or_else(stray),
            _ => self.original_of_type(passes, pointer).ok_or_else(stray),
        }
    }

    /// A host follows what it gets, so it must not take bytes that the callee has chosen for a struct or a string.
    fn original_of_type(&self, passes: &Passes, pointer: u64) -> Option<u64> {
        match passes {
            Passes::Kept(kept) => self.original_of_type(&kept.of, pointer),
            Passes::String => {
                let mut strings = self.copies.iter().filter(|it| self.strings.contains(&it.original));
                strings.find_map(|it| it.original_of(pointer, 0, 0))
            }
            Passes::Struct { name, .. } => {
                let is_it = |place: Copied| place.copy == pointer && place.size != 0;
                self.records.iter().find(|it| it.kind == &**name && is_it(it.place)).map(|it| it.place.original)
            }
            _ => None,
        }
    }

    /// Even if it is required: the caller's own pointer, or one to no bytes.
    fn can_be_null(&self, sides: &mut Sides, passes: &'a Passes, holder: Holder) -> bool {
        match passes {
            Passes::Data(_) => true,
            Passes::Within(_, after) => matches!(self.size(sides, after, 1, holder), Ok(0)),
            _ => matches!(self.shape(sides, passes, holder), Ok(Some(Shape::Bytes(0)))),
        }
    }

    /// Where the caller has what the callee points to, if this many bytes on each side of it are part of one copy.
    pub(super) fn original_of(&mut self, sides: &mut Sides, pointer: u64, before: usize, after: usize) -> Option<u64> {
        let find = |copies: &[Copied]| copies.iter().find_map(|each| each.original_of(pointer, before, after));
        find(&self.copies).or_else(|| self.answers.iter().find_map(|answer| find(&answer.2))).or_else(|| {
            // The caller may have freed one that is not copied again.
            self.context_of(sides)
                .held()
                .kept
                .iter()
                .filter(|kept| kept.again.is_some())
                .find_map(|kept| find(&kept.copies))
        })
    }

    fn copy_back(
        &mut self,
        sides: &mut Sides,
        returned: &'a Returned,
        pointer: u64,
        holder: Holder,
    ) -> Result<u64, Error> {
        let shape = self.shape(sides, &returned.of, holder)?.ok_or_else(damaged)?;
        let capacity = returned.capacity.as_ref().map_or(Ok(0), |it| self.size(sides, it, 1, holder))?;
        let Some(size) = flat_size(sides.callee, shape, pointer)? else {
            return self.linked_back(sides, returned, (shape, pointer), capacity);
        };
        let (mut place, room) = (Copied { original: 0, copy: pointer, size }, size.max(capacity).saturating_add(1));
        if let Some(slot) = returned.slot {
            let context = self.context_of(sides).clone();
            place.original = self::room(sides.caller, &context, slot, place)?;
            if matches!(&returned.of, Passes::Buffer(buffer) if buffer.direction == Direction::In) {
                sides.caller.receive(place, sides.callee.memory())?;
            }
            return Ok(place.original);
        }
        // A host may read a struct's string after it has freed the call's buffers.
        let is_message =
            matches!((shape, holder), (Shape::String, Holder::Element(..))) && sides.caller.domain().is_none();
        if let Some(free) = &returned.free {
            place.original = sides.caller.allocate(room)?;
            self.hand_over(sides, place, free)?;
            self.copies.push(place);
        } else if !is_message && let Some(original) = self.as_the_caller_has_it(sides, shape, pointer, room - 1) {
            return Ok(original);
        } else {
            place.original = self.lasting_block(sides, returned, pointer, room)?;
            if !returned.changed_by.is_empty() {
                let followed = &mut self.context_of(sides).held().followed;
                followed.retain(|(earlier, _)| earlier.copy != pointer);
                followed.push((place, returned.changed_by.clone()));
            }
        }
        if capacity > size {
            sides.caller.write(place.original + size as u64, &vec![0; room - size])?;
        }
        receive_flat(sides, place)
    }

    /// The original goes with the call, unless it is from the caller's allocator, which must see it freed.
    fn hand_over(&mut self, sides: &mut Sides, place: Copied, free: &'a str) -> Result<(), Error> {
        self.handed_over.push(place);
        let connection = self.connection(sides).clone();
        let mut connection = locked(&connection);
        if connection.shadows.contains_key(&place.copy) {
            require_room(connection.originals.len())?;
            connection.originals.insert(place.original, place.copy);
        } else {
            self.owned.push((place.copy, free));
        }
        Ok(())
    }

    /// For a result that points into an argument.
    fn as_the_caller_has_it(&mut self, sides: &mut Sides, shape: Shape, pointer: u64, size: usize) -> Option<u64> {
        let copy = *self.copies.iter().find(|each| each.original_of(pointer, 0, size).is_some())?;
        let original = copy.original_of(pointer, 0, size)?;
        if !matches!(shape, Shape::String) {
            return Some(original);
        }
        // The callee may have ended the string in its own copy alone. The byte after a buffer is not the caller's to read.
        let (end, mut last) = (original + size as u64, [1]);
        let is_readable = end < copy.original + copy.size as u64 || self.strings.contains(&copy.original);
        (is_readable && sides.caller.read(end, &mut last).is_ok() && last == [0]).then_some(original)
    }

    fn with_results<T>(
        &mut self,
        sides: &mut Sides,
        returned: &Returned,
        body: impl FnOnce(&mut ResultCopies) -> T,
    ) -> T {
        match returned.ends_with_object {
            true => body(&mut self.context_of(sides).held().results),
            false => body(&mut locked(self.connection(sides)).results),
        }
    }

    /// It lasts as the original does: until the callee gives something else at the same address.
    fn lasting_block(
        &mut self,
        sides: &mut Sides,
        returned: &Returned,
        pointer: u64,
        size: usize,
    ) -> Result<u64, Error> {
        let known = self.with_results(sides, returned, |copies| copies.flat.get(&pointer).copied());
        let size = match known {
            Some((block, room)) if size <= room => return Ok(block),
            Some((_, room)) => size.max(2 * room),
            None => size,
        };
        let limit = sides.caller.memory_limit();
        self.with_results(sides, returned, |copies| count_in(copies, size, limit))?;
        let (block, is_host) = (sides.caller.allocate(size)?, sides.caller.domain().is_none());
        let outgrown = self.with_results(sides, returned, |copies| {
            let replaced = copies.flat.insert(pointer, (block, size))?;
            // A host must not be left with a freed block. One that another thread has only just made is in use.
            if is_host || Some(replaced) != known {
                copies.outgrown.push(replaced.0);
                return None;
            }
            copies.total_size -= replaced.1;
            Some(replaced.0)
        });
        outgrown.map_or(Ok(()), |outgrown| sides.caller.free(outgrown)).map(|()| block)
    }

    fn linked_back(
        &mut self,
        sides: &mut Sides,
        returned: &'a Returned,
        (shape, pointer): (Shape<'a>, u64),
        capacity: usize,
    ) -> Result<u64, Error> {
        // Only the very array that was kept will do, or the caller would take other bytes of its own for pointers.
        if let (None, Some(slot)) = (&returned.free, returned.slot) {
            let context = self.context_of(sides).clone();
            let is_it = |kept: &&KeptCopy| kept.slot == Some(slot) && kept.again.is_some();
            if let Some(again) = context.held().kept.iter().find(is_it).and_then(|kept| kept.again.as_ref()) {
                let rule = self.tables.function(&again.function)?.pointers.get(again.index).ok_or_else(damaged)?;
                return Ok(again.words[rule.at]);
            }
        }
        let image = self.image(sides, (shape, pointer), None, capacity)?;
        if let Some(free) = &returned.free {
            let original = image.place(sides.caller)?;
            return self.hand_over(sides, Copied { original, copy: pointer, size: 0 }, free).map(|()| original);
        }
        let key = (image.bytes, image.relocations);
        if let Some(block) = self.with_results(sides, returned, |copies| copies.linked.get(&key).copied()) {
            return Ok(block);
        }
        let limit = sides.caller.memory_limit();
        self.with_results(sides, returned, |copies| count_in(copies, key.0.len(), limit))?;
        let image = Image { bytes: key.0, relocations: key.1 };
        let block = image.place(sides.caller)?;
        self.with_results(sides, returned, |copies| {
            copies.outgrown.extend(copies.linked.insert((image.bytes, image.relocations), block));
        });
        Ok(block)
    }

    /// For a result that is the caller's to free, in a struct that the callee keeps and goes on filling.
    pub(super) fn growing_back(
        &mut self,
        sides: &mut Sides,
        returned: &'a Returned,
        (held, pointer): (u64, u64),
        holder: Holder,
    ) -> Result<u64, Error> {
        let shape = self.shape(sides, &returned.of, holder)?.ok_or_else(damaged)?;
        let size = flat_size(sides.callee, shape, pointer)?.ok_or_else(damaged)?;
        let context = self.context_of(sides).clone();
        let known = context.held().growing.iter().map(|it| it.0).find(|it| (it.copy, it.size) == (pointer, size));
        // A caller that no longer holds the copy may have freed it.
        let place = match known.filter(|it| it.original == held) {
            Some(place) => place,
            None => {
                count_in(&mut context.held().results, size, sides.caller.memory_limit())?;
                let place = Copied { original: sides.caller.allocate(size + 1)?, copy: pointer, size };
                // The caller is told only of the last, so that is the only one that it may have freed.
                context.held().growing = vec![(place, returned.free.clone().unwrap_or_default())];
                place
            }
        };
        self.copies.push(place);
        self.handed_over.push(place);
        receive_flat(sides, place)
    }
}
