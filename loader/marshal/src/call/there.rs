//! Taking a pointer to the callee, and bringing a buffer back.

use sfi_guest::Guest;
use sfi_module::{Error, Offset};
use sfi_os::sync::locked;

use super::{Call, Holder, Output, Sides, about, checked_size};
use crate::caller::{Caller, Reading};
use crate::connection::require_room;
use crate::context::{Again, Copied, KeptCopy};
use crate::description::{Buffer, Count, Direction, FileBy, Grant, Kept, Passes, Pointer};
use crate::tables::damaged;
use crate::words::set_word;

/// Of structs that point to others.
const DEEPEST: usize = 32;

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

pub fn sharer(caller: &dyn Caller) -> Result<&Guest, Error> {
    caller.domain().ok_or_else(|| Error::invalid("only two domains can share a region"))
}

fn uncopied(original: u64, copy: u64) -> Copied {
    Copied { original, copy, size: 0 }
}

impl<'a> Call<'a> {
    /// The first of the rules for one place whose condition holds, and whether it is for this function.
    #[inline(always)]
    pub(super) fn choose(
        &self,
        sides: &mut Sides,
        rules: &'a [Pointer],
        holder: Holder,
    ) -> Result<Option<(&'a Pointer, bool)>, Error> {
        let mut unused = None;
        for rule in rules {
            if rule.when.as_ref().map_or(Ok(true), |when| self.holds(sides, when, holder))? {
                if rule.used_by.as_ref().is_none_or(|users| self.is_among(users)) {
                    return Ok(Some((rule, true)));
                }
                unused = unused.or(Some((rule, false)));
            }
        }
        Ok(unused)
    }

    pub(super) fn argument_there(&mut self, sides: &mut Sides, rules: &'a [Pointer]) -> Result<(), Error> {
        let (word, name) = (rules[0].at, &*rules[0].name);
        self.subject = name;
        let mut pass = || {
            let rule = self.choose(sides, rules, Holder::None)?.ok_or_else(damaged)?.0;
            match (rule.passes.bare(), self.records.iter().position(|record| record.word == Some(word))) {
                (Passes::Kept(kept), read_ahead) => {
                    // That has served the checks and notes, and the lasting copy now takes its place.
                    if let Some(record) = read_ahead.map(|index| &mut self.records[index]) {
                        (record.word, record.direction) = (None, Direction::In);
                    }
                    let index = self.described.pointers.iter().position(|each| std::ptr::eq(each, rule)).unwrap_or(0);
                    let again = (!kept.used_by.is_empty()).then(|| Again {
                        function: self.name.into(),
                        index,
                        words: self.words.clone(),
                    });
                    let first = self.records.len();
                    let place = self.keep(sides, kept, self.words[word], Holder::None, again)?;
                    self.records.get_mut(first).into_iter().for_each(|record| record.word = Some(word));
                    Ok(place.copy)
                }
                (_, Some(record)) => self.record_there(sides, record),
                (passes, _) => Ok(self.there(sides, passes, self.words[word], Holder::None)?.copy),
            }
        };
        self.passed[word] = pass().map_err(|error| about(error, name))?;
        Ok(())
    }

    pub(super) fn there(
        &mut self,
        sides: &mut Sides,
        passes: &'a Passes,
        original: u64,
        holder: Holder<'a>,
    ) -> Result<Copied, Error> {
        let copy = match passes {
            Passes::Required(inner) => return self.there(sides, inner, original, holder),
            Passes::Kept(kept) => return self.keep(sides, kept, original, holder, None),
            Passes::Data(lent) => self.data_there(sides, *lent, original)?,
            Passes::Callback(name, lent) => self.callback_there(sides, name, *lent, original)?,
            Passes::Grant(grant) => self.grant(sides, grant, original)?,
            _ if original == 0 => 0,
            Passes::Buffer(buffer) => return self.buffer_there(sides, buffer, original, holder),
            Passes::String => return self.string_there(sides, original),
            Passes::GivenBack => {
                sides.caller.free(original)?;
                locked(self.connection(sides)).originals.remove(&original).unwrap_or(0)
            }
            Passes::Handle { kind, ends, .. } => self.handle_there(sides, kind, *ends, original)?,
            Passes::Struct { .. } | Passes::Array { .. } if self.depth < DEEPEST => {
                let record = self.read_record(sides, passes, original, holder)?;
                self.depth += 1;
                let outcome = self.record_there(sides, record);
                self.depth -= 1;
                return outcome.map(|_| self.records[record].place);
            }
            Passes::Struct { .. } | Passes::Array { .. } => {
                return Err(Error::Invalid(format!("it leads through more than {DEEPEST} pointers")));
            }
            Passes::Shared => in_region(sharer(sides.caller)?, sides.callee, original, 1, false)?,
            Passes::SharedBuffer(buffer) => {
                let size = self.size(sides, &buffer.count, buffer.step, holder).unwrap_or(usize::MAX);
                in_region(sharer(sides.caller)?, sides.callee, original, size, buffer.direction.comes_back())?
            }
            Passes::List => self.list_of_zeros(sides.callee)?,
            Passes::Returned(_) | Passes::Argument | Passes::Within(..) => 0,
            Passes::Null => return Err(Error::invalid("it must be null")),
            Passes::Owner | Passes::Room(..) | Passes::Message | Passes::Copy { .. } => return Err(damaged()),
        };
        Ok(uncopied(original, copy))
    }

    pub(super) fn reserve(&mut self, callee: &mut Guest, size: usize, align: usize) -> Result<u64, Error> {
        match &mut self.lasting {
            Some(lasting) => lasting.reserve(callee, size, align),
            None => self.scratch.reserve(callee, size, align),
        }
    }

    fn string_there(&mut self, sides: &mut Sides, original: u64) -> Result<Copied, Error> {
        let size = sides.caller.string_length(original)?;
        let place = Copied { original, copy: self.reserve(sides.callee, size + 1, 1)?, size };
        sides.caller.send(place, sides.callee.memory_mut())?;
        sides.callee.memory_mut().write(place.copy + size as u64, &[0])?;
        self.copies.push(place);
        self.strings.push(original);
        Ok(place)
    }

    /// With a position, only what follows that is copied, and the callee's pointer lies as far before the copy.
    fn buffer_there(
        &mut self,
        sides: &mut Sides,
        buffer: &'a Buffer,
        original: u64,
        holder: Holder<'a>,
    ) -> Result<Copied, Error> {
        let count = self.count(sides, &buffer.count, holder)?;
        let position = buffer.position.as_ref().map_or(Ok(Some(0)), |it| self.count(sides, it, holder))?;
        // A position past the end is the library's to refuse.
        let (whole, before) = (checked_size(count, buffer.step)?, checked_size(position, buffer.step)?);
        let behind = self.behind(sides, buffer, holder)?;
        let start = original.wrapping_add(before as u64).wrapping_sub(behind);
        let size = whole.saturating_sub(before);
        let direction = buffer.direction;
        sides.caller.check(start, size, direction.comes_back())?;

        let says_how_much = buffer.advances || buffer.position.is_some() || buffer.filled.is_some();
        // A server may have left another client's data there, and a library that a host calls has only that host's.
        let starts_as_zeros = !says_how_much || buffer.filled.is_some() && sides.caller.domain().is_some();
        let reading = match direction {
            // A loan lasts as long as the call, which may have any number of answers.
            _ if self.lasting.is_some() || self.is_callback => None,
            Direction::In if says_how_much || buffer.is_partial => Some(Reading::Start),
            Direction::In => Some(Reading::All),
            Direction::Out if says_how_much => Some(Reading::Nothing),
            _ => None,
        };
        let lent = reading.map_or(Ok(None), |reading| sides.caller.lend(sides.callee, start, size, reading))?;
        let copy = lent.map_or_else(|| self.reserve(sides.callee, size, buffer.align), Ok)?;
        let place = Copied { original: start, copy, size };
        if direction.is_sent() && lent.is_none() {
            sides.caller.send(place, sides.callee.memory_mut())?;
        } else if direction == Direction::Out && starts_as_zeros && !self.is_repeating {
            sides.callee.memory_mut().fill(copy, size, 0)?;
        }
        self.copies.push(place);
        if buffer.position.is_some() || direction.comes_back() && !buffer.advances {
            let elements = (position.unwrap_or(0), count.unwrap_or(0));
            self.outputs.push(Output { name: self.subject, buffer, holder, place, elements });
        }
        Ok(Copied { original, copy: copy.wrapping_sub(before as u64).wrapping_add(behind), size: whole })
    }

    /// How many of a buffer's bytes lie before the pointer to it.
    #[inline]
    pub(super) fn behind(&self, sides: &mut Sides, buffer: &Buffer, holder: Holder) -> Result<u64, Error> {
        buffer.reach.as_deref().map_or(Ok(0), |(before, _)| Ok(self.size(sides, before, 1, holder)? as u64))
    }

    pub(super) fn output_back(&mut self, sides: &mut Sides, output: Output<'a>) -> Result<(), Error> {
        let Output { buffer, holder, place, elements: (start, count), .. } = output;
        let mut size = place.size;
        if let Some(position) = &buffer.position {
            let (end, count_now) = (self.count(sides, position, holder)?, self.count(sides, &buffer.count, holder)?);
            let end = end.filter(|end| (start..=count.max(start)).contains(end) && count_now == Some(count));
            let end = end.ok_or_else(|| {
                Error::invalid("the callee moved its position back or outside, or changed its length")
            })?;
            size = (end - start) as usize * buffer.step;
        } else if let Some(filled) = &buffer.filled {
            size = self.filled_size(sides, filled, buffer.step, holder)?;
            crate::counts::require_within(size, place.size)?;
        }
        if !buffer.direction.comes_back() {
            sides.caller.note_progress(size, place.size);
            return Ok(());
        }
        if buffer.is_string && size != 0 {
            let length = sides.callee.memory().string_length(place.copy, size)?;
            size = if buffer.filled.is_some() { size } else { length + 1 };
            sides.caller.receive(Copied { size, ..place }, sides.callee.memory())?;
            // Another of the callee's threads may have changed it since.
            return sides.caller.write(place.original + length as u64, &[0]);
        }
        sides.caller.receive(Copied { size, ..place }, sides.callee.memory())
    }

    fn keep(
        &mut self,
        sides: &mut Sides,
        kept: &'a Kept,
        original: u64,
        holder: Holder<'a>,
        again: Option<Again>,
    ) -> Result<Copied, Error> {
        if original == 0 {
            return kept.slot.map_or(Ok(()), |slot| self.context_of(sides).clear(slot)).map(|()| Copied::default());
        }
        let context = self.context_of(sides).clone();
        let is_earlier = |other: &KeptCopy| kept.slot.is_some() && other.slot == kept.slot;
        let earlier = context.held().kept.iter().find(|it| is_earlier(it)).map(|it| it.room.rewound());
        require_room(context.held().kept.len())?;

        let (first_copy, first_record) = (self.copies.len(), self.records.len());
        let outer = self.lasting.replace(earlier.unwrap_or_default());
        let outcome = self.there(sides, &kept.of, original, holder);
        let room = std::mem::replace(&mut self.lasting, outer).unwrap_or_default();

        if let Some((slot, until)) = kept.slot.zip(kept.until.as_ref()) {
            let holder = if first_record < self.records.len() { Holder::Element(first_record, 0) } else { holder };
            self.untils.push((slot, until, holder));
        }
        let copies = self.copies[first_copy..].to_vec();
        let mut held = context.held();
        held.kept.retain(|other| !is_earlier(other));
        held.kept.push(KeptCopy { slot: kept.slot, room, copies, again: again.filter(|_| outcome.is_ok()) });
        outcome
    }

    /// Copies again what earlier calls gave the callee to keep, if this one uses it.
    pub(super) fn repeat_kept(&mut self, sides: &mut Sides) -> Result<(), Error> {
        let context = self.context_of(sides).clone();
        let all: Vec<_> = context.held().kept.iter().filter_map(|kept| kept.again.clone()).collect();
        for again in all {
            let rule = self.tables.function(&again.function)?.pointers.get(again.index).ok_or_else(damaged)?;
            let Passes::Kept(kept) = rule.passes.bare() else { return Err(damaged()) };
            if !self.is_among(&kept.used_by) || *again.function == *self.name {
                continue;
            }
            let own_words = std::mem::replace(&mut self.words, again.words.clone());
            (self.subject, self.is_repeating) = (&rule.name, true);
            let outcome = self.keep(sides, kept, self.words[rule.at], Holder::None, Some(again));
            (self.words, self.is_repeating) = (own_words, false);
            outcome.map_err(|error| about(error, &rule.name))?;
        }
        Ok(())
    }

    /// Sends the start of a result that the caller has filled.
    pub(super) fn send_room(&mut self, sides: &mut Sides, slot: usize, size: &Count) -> Result<(), Error> {
        let context = self.context_of(sides).clone();
        let room =
            context.held().rooms.iter().find(|room| room.slot == slot).map(|room| room.place).unwrap_or_default();
        let size = self.count(sides, size, Holder::None)?.unwrap_or(0) as usize;
        sides.caller.send(Copied { size: size.min(room.size), ..room }, sides.callee.memory_mut())
    }

    fn grant(&mut self, sides: &mut Sides, grant: &Grant, original: u64) -> Result<u64, Error> {
        if let Some(slot) = grant.slot {
            self.set_slot(sides, slot, original)?;
        }
        match grant.by {
            FileBy::Descriptor if (original as i32) < 0 => return Ok(original),
            FileBy::Path | FileBy::Stream if original == 0 => return Ok(0),
            _ => {}
        }
        let context = self.context_of(sides).clone();
        require_room(context.held().grants.len())?;
        let (number, word) = sides.caller.grant(sides.callee, grant, (original, &self.words), &context)?;
        match grant.is_kept {
            true => context.held().grants.push(number),
            false => self.grants.push(number),
        }
        if grant.by == FileBy::Path { Ok(self.string_there(sides, original)?.copy) } else { Ok(word) }
    }

    /// A `va_list` whose registers are used up, and whose stack has zeros.
    fn list_of_zeros(&mut self, callee: &mut Guest) -> Result<u64, Error> {
        const OFFSETS_OF_NO_REGISTERS: u64 = 176 << 32 | 48;
        let mut bytes = [0; 48];
        let list = self.reserve(callee, bytes.len(), 16)?;
        for (at, word) in [(0, OFFSETS_OF_NO_REGISTERS), (8, list + 32), (16, list + 32)] {
            set_word(&mut bytes, at, word);
        }
        callee.memory_mut().write(list, &bytes).map(|()| list)
    }
}
