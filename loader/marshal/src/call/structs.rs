//! Taking structs to the callee, with the pointers in them.

use sfi_module::Error;
use sfi_os::sync::locked;

use super::{Call, Field, Holder, Record, Sides, Spare, about, checked_size};
use crate::connection::require_room;
use crate::context::Copied;
use crate::description::{Buffer, Count, Direction, Extent, Passes, Pointer, Struct};
use crate::scratch::aligned;
use crate::tables::damaged;
use crate::words::{set_word, word_at};

/// Of an array that ends with a terminator.
pub const MOST_ELEMENTS: usize = 1 << 22;

/// A field that the callee only uses for its own ends, as it does that field's length.
pub fn is_ignored(passes: &Passes) -> bool {
    matches!(passes, Passes::Buffer(Buffer { direction: Direction::None, advances: true, .. }))
}

fn is_inert(passes: &Passes, original: u64) -> bool {
    matches!(passes, Passes::Callback(..) | Passes::Data(_) | Passes::Handle { .. })
        || original == 0 && matches!(passes, Passes::Returned(_))
}

fn unkept(passes: &Passes) -> &Passes {
    if let Passes::Kept(kept) = passes { &kept.of } else { passes }
}

impl Record<'_> {
    /// Of its elements. `step_by` would divide.
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> + use<> {
        let (size, step) = (self.old.len(), self.layout.size);
        std::iter::successors(Some(0), move |start| Some(start + step)).take_while(move |&start| start < size)
    }

    /// Leaves padding and private fields as they are.
    fn overlay(&self, from: &[u8], to: &mut [u8]) {
        for first in self.starts() {
            for &(start, end) in &self.layout.data {
                to[first + start..first + end].copy_from_slice(&from[first + start..first + end]);
            }
        }
    }
}

impl<'a> Call<'a> {
    /// Reads an argument that is a struct before any pointer goes there, as a length may be in it.
    pub(super) fn read_ahead(&mut self, sides: &mut Sides, rules: &'a [Pointer]) -> Result<(), Error> {
        let word = rules[0].at;
        let is_given = self.words[word] != 0;
        let may_hold_length = |passes: &Passes| match passes {
            // Numbers have this form only when they are summed.
            Passes::Array { name, .. } => {
                is_given && name.starts_with('#') && self.tables.layout(name).is_ok_and(|it| it.pointers.is_empty())
            }
            _ => matches!(*unkept(passes), Passes::Struct { is_needed, .. } if is_given || is_needed),
        };
        if !rules.iter().any(|rule| may_hold_length(rule.passes.bare())) {
            return Ok(());
        }
        let passes = self.choose(sides, rules, Holder::None)?.ok_or_else(damaged)?.0.passes.bare();
        if may_hold_length(passes) {
            self.subject = &rules[0].name;
            let record = self.read_record(sides, unkept(passes), self.words[word], Holder::None)?;
            self.records[record].word = Some(word);
        }
        Ok(())
    }

    /// Without `read`, its bytes are still to come.
    pub(super) fn add_record(
        &mut self,
        passes: &'a Passes,
        original: u64,
        read: Option<Vec<u8>>,
    ) -> Result<usize, Error> {
        let (kind, direction, ends, begins) = match *passes {
            Passes::Struct { ref name, direction, ends, begins, .. } => (name, direction, ends, begins),
            Passes::Array { ref name, direction, .. } => (name, direction, false, false),
            _ => return Err(damaged()),
        };
        let Spare { old, now, fields } = self.spares.pop().unwrap_or_default();
        let old = read.unwrap_or(old);
        self.records.push(Record {
            name: self.subject,
            word: None,
            kind,
            layout: self.tables.layout(kind)?,
            direction,
            ends,
            begins,
            extent: if let Passes::Array { extent, .. } = passes { Some(extent) } else { None },
            is_kept: self.lasting.is_some(),
            place: Copied { original, copy: 0, size: old.len() },
            old,
            now,
            fields,
            twin: None,
        });
        Ok(self.records.len() - 1)
    }

    pub(super) fn read_record(
        &mut self,
        sides: &mut Sides,
        passes: &'a Passes,
        original: u64,
        holder: Holder,
    ) -> Result<usize, Error> {
        let index = self.add_record(passes, original, None)?;
        let Record { layout, direction, .. } = self.records[index];
        let mut bytes = std::mem::take(&mut self.records[index].old);
        if let Passes::Array { extent: Extent::Until(is_last), .. } = passes {
            bytes =
                self.read_until(sides, layout, is_last, original, |sides, at, bytes| sides.caller.read(at, bytes))?;
        } else {
            let size = match passes {
                Passes::Array { extent: Extent::Count(count), .. } => self.size(sides, count, layout.size, holder)?,
                Passes::Array { extent: Extent::Room(room), .. } => {
                    self.size(sides, &room.capacity, layout.size, holder)?
                }
                _ => layout.size,
            };
            if original != 0 {
                sides.caller.check(original, size, direction.comes_back())?;
            }
            bytes.resize(u32::try_from(size).map_err(|_| Error::OutOfMemory(size))? as usize, 0);
            if direction.is_sent() && original != 0 {
                sides.caller.read(original, &mut bytes)?;
            }
        }
        (self.records[index].place.size, self.records[index].old) = (bytes.len(), bytes);
        Ok(index)
    }

    /// Reads elements from either side, up to and with the first of which `is_last` holds.
    pub(super) fn read_until(
        &self,
        sides: &mut Sides,
        layout: &Struct,
        is_last: &Count,
        address: u64,
        read: impl Fn(&Sides, u64, &mut [u8]) -> Result<(), Error>,
    ) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for start in (0..u32::MAX as usize).step_by(layout.size).take(MOST_ELEMENTS) {
            bytes.resize(start + layout.size, 0);
            read(sides, address.wrapping_add(start as u64), &mut bytes[start..])?;
            if self.holds(sides, is_last, Holder::Bytes(&bytes[start..]))? {
                return Ok(bytes);
            }
        }
        Err(Error::invalid("it has no last element"))
    }

    /// Gives the address of the callee's copy.
    pub(super) fn record_there(&mut self, sides: &mut Sides, index: usize) -> Result<u64, Error> {
        let Record { layout, place, .. } = self.records[index];
        let (copy, has_content) = match layout.state {
            Some(state) if place.size == layout.size => self.twin_by_state(sides, index, state)?,
            None if layout.has_twin && place.size == layout.size => (self.twin_by_address(sides, index)?, true),
            _ => (self.reserve(sides.callee, place.size, layout.align)?, self.is_repeating),
        };
        self.write_record(sides, index, copy, has_content)?;
        self.copies.extend((place.original != 0).then_some(self.records[index].place));
        Ok(copy)
    }

    /// With `has_content`, the callee keeps its own values of all that the caller has no say in.
    pub(super) fn write_record(
        &mut self,
        sides: &mut Sides,
        index: usize,
        copy: u64,
        has_content: bool,
    ) -> Result<(), Error> {
        self.records[index].place.copy = copy;
        let Record { layout, direction, begins, place, .. } = self.records[index];
        // The record lends its vectors, which are empty.
        let mut theirs = std::mem::take(&mut self.records[index].now);
        let mut fields = std::mem::take(&mut self.records[index].fields);
        theirs.resize(place.size, 0);
        if has_content {
            sides.callee.memory().read_into(copy, &mut theirs)?;
        }
        for start in self.records[index].starts() {
            let holder = Holder::Element(index, start);
            for rules in layout.pointers.chunk_by(|one, other| one.at == other.at) {
                // In a union, no rule may apply. Those bytes are then not a pointer.
                let Some((rule, is_used)) = self.choose(sides, rules, holder)? else { continue };
                let original = word_at(&self.records[index].old, start + rule.at);
                let mut field = Field {
                    rule,
                    start,
                    place: Copied { original, copy: 0, size: 0 },
                    is_withheld: false,
                    is_inert: direction.is_sent() && is_inert(rule.passes.bare(), original),
                    back: (original, 0),
                };
                match rule.passes.bare() {
                    // Null is an answer, so it must differ from no answer. But a callee looks at a field that it allocates.
                    Passes::Returned(returned) if returned.free.is_none() && word_at(&theirs, start + rule.at) == 0 => {
                        self.withhold(sides, &rule.passes, &mut field, holder, fields.len())?
                    }
                    passes if passes.is_set_by_callee() && rule.name.is_empty() => {
                        self.withhold(sides, passes, &mut field, holder, fields.len())?
                    }
                    passes if passes.is_set_by_callee() => field.place.copy = word_at(&theirs, start + rule.at),
                    // The caller has taken back what it gave before.
                    passes @ (Passes::Callback(_, lent) | Passes::Data(lent))
                        if original == 0
                            && is_used
                            && direction.is_sent()
                            && !self.is_callback
                            && lent.slot.is_some_and(|slot| self.slot(sides, slot) != 0) =>
                    {
                        field.place = self.there(sides, passes, 0, holder)?;
                    }
                    // The callee may have put its own default there.
                    Passes::Callback(..) | Passes::Data(_) if original == 0 && has_content => {
                        field.place.copy = word_at(&theirs, start + rule.at);
                    }
                    passes if original == 0 || !is_used || is_ignored(passes) => {
                        self.withhold(sides, passes, &mut field, holder, fields.len())?
                    }
                    passes => {
                        let outcome = self.there(sides, passes, original, holder);
                        field.place = outcome.map_err(|error| about(error, &rule.name))?;
                    }
                }
                fields.push(field);
            }
        }
        let record = &mut self.records[index];
        if !begins {
            record.overlay(&record.old, &mut theirs);
            record.starts().for_each(|start| layout.unseal(&mut theirs[start..], sides.callee.base()));
        }
        fields.iter().for_each(|field| set_word(&mut theirs, field.start + field.rule.at, field.place.copy));
        sides.callee.memory_mut().write(copy, &theirs)?;
        theirs.clear();
        (record.now, record.fields) = (theirs, fields);
        Ok(())
    }

    fn withhold(
        &self,
        sides: &mut Sides,
        passes: &Passes,
        field: &mut Field,
        holder: Holder,
        number: usize,
    ) -> Result<(), Error> {
        field.is_withheld = true;
        if let Passes::Buffer(buffer) = passes {
            let count = self.count(sides, &buffer.count, holder)?;
            field.place.size = checked_size(count, buffer.step).unwrap_or(usize::MAX);
        }
        if field.place.original != 0 {
            // Each field of a call has its own, in the guard zone at the start of the domain.
            let earlier: usize = self.records.iter().map(|each| each.fields.len()).sum();
            field.place.copy = sides.callee.base() + 16 * ((earlier + number) % (1 << 16) + 1) as u64;
        }
        Ok(())
    }

    /// The caller's struct has a token for its twin, so it may be moved. Also says whether the twin has been used before.
    fn twin_by_state(&mut self, sides: &mut Sides, index: usize, state: usize) -> Result<(u64, bool), Error> {
        let Record { layout, kind, begins, .. } = self.records[index];
        self.context_of(sides);
        let token = word_at(&self.records[index].old, state);
        let known = locked(self.connection(sides))
            .object(token)
            .filter(|it| !begins && *it.kind == *kind)
            .and_then(|it| it.block);
        let block = known.map_or_else(|| sides.callee.allocate(layout.size + layout.align), Ok)?;
        self.records[index].twin = Some((if known.is_some() { token } else { 0 }, block));
        Ok((aligned(block, layout.align), known.is_some()))
    }

    /// The callee's lasting copy, which holds its values of the private fields. It starts as zeros.
    fn twin_by_address(&mut self, sides: &mut Sides, index: usize) -> Result<u64, Error> {
        let Record { layout, kind, place, .. } = self.records[index];
        let key = (kind.to_owned(), place.original);
        let connection = self.connection(sides).clone();
        if let Some(block) = locked(&connection).twins.get(&key) {
            return Ok(aligned(*block, layout.align));
        }
        require_room(locked(&connection).twins.len())?;
        let block = sides.callee.allocate(layout.size + layout.align)?;
        sides.callee.memory_mut().fill(block, layout.size + layout.align, 0)?;
        let first = *locked(&connection).twins.entry(key).or_insert(block);
        if first != block {
            sides.callee.free(block)?;
        }
        Ok(aligned(first, layout.align))
    }
}
