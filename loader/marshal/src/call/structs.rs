//! Structs that are passed by pointer, and the pointers in them.

use sfi_module::Error;
use sfi_os::sync::locked;

use super::{Call, Field, Holder, Record, Sides, about, checked_size};
use crate::connection::require_room;
use crate::context::Copied;
use crate::description::{Buffer, Count, Direction, Extent, Number, Operand, Passes, Pointer, Struct};
use crate::length::Length;
use crate::tables::damaged;
use crate::words::{set_word, word_at};

/// Of an array that ends with a terminator.
pub const MOST_ELEMENTS: usize = 1 << 22;

/// A field that the callee only uses for its own ends, as it does that field's length.
fn is_ignored(passes: &Passes) -> bool {
    matches!(passes, Passes::Buffer(Buffer { direction: Direction::None, advances: true, .. }))
}

fn unkept(passes: &Passes) -> &Passes {
    if let Passes::Kept(kept) = passes { &kept.of } else { passes }
}

fn reads_struct(count: &Count) -> bool {
    count.any(&|each| matches!(each, Operand::Field(_) | Operand::Behind(_)))
}

/// The length of an array or a kept buffer, if the callee can change it.
fn changeable_count(passes: &Passes) -> Option<&Count> {
    match passes.bare() {
        Passes::Kept(kept) if let Passes::Buffer(buffer) = kept.of.bare() => Some(&buffer.count),
        Passes::Kept(kept) => changeable_count(&kept.of),
        Passes::Array { extent: Extent::Count(count), .. } => Some(count),
        _ => None,
    }
    .filter(|count| reads_struct(count))
}

impl Record<'_> {
    fn starts(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.old.len()).step_by(self.layout.size)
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
        let passes = self.choose(sides.callee, rules, Holder::None)?.ok_or_else(damaged)?.0.passes.bare();
        if may_hold_length(passes) {
            self.subject = &rules[0].name;
            let record = self.read_record(sides, unkept(passes), self.words[word], Holder::None)?;
            self.records[record].word = Some(word);
        }
        Ok(())
    }

    pub(super) fn add_record(&mut self, passes: &'a Passes, original: u64, old: Vec<u8>) -> Result<usize, Error> {
        let (kind, direction, ends, begins) = match *passes {
            Passes::Struct { ref name, direction, ends, begins, .. } => (name, direction, ends, begins),
            Passes::Array { ref name, direction, .. } => (name, direction, false, false),
            _ => return Err(damaged()),
        };
        self.records.push(Record {
            name: self.subject,
            word: None,
            kind,
            layout: self.tables.layout(kind)?,
            direction,
            ends,
            begins,
            is_kept: self.lasting.is_some(),
            place: Copied { original, copy: 0, size: old.len() },
            old,
            now: Vec::new(),
            fields: Vec::new(),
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
        let index = self.add_record(passes, original, Vec::new())?;
        let Record { layout, direction, .. } = self.records[index];
        let mut bytes;
        if let Passes::Array { extent: Extent::Until(is_last), .. } = passes {
            bytes =
                self.read_until(sides, layout, is_last, original, |sides, at, bytes| sides.caller.read(at, bytes))?;
        } else {
            let size = match passes {
                Passes::Array { extent: Extent::Count(count), .. } => {
                    self.size(sides.callee, count, layout.size, holder)?
                }
                _ => layout.size,
            };
            if original != 0 {
                sides.caller.check(original, size, direction.comes_back())?;
            }
            bytes = vec![0; u32::try_from(size).map_err(|_| Error::OutOfMemory(size))? as usize];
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
            if self.holds(sides.callee, is_last, Holder::Bytes(&bytes[start..]))? {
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
        let Record { layout, begins, place, .. } = self.records[index];
        let theirs = if has_content { sides.callee.memory().read_vec(copy, place.size)? } else { vec![0; place.size] };
        let mut given = theirs.clone();
        if !begins {
            self.records[index].overlay(&self.records[index].old, &mut given);
        }
        let mut fields = Vec::with_capacity(layout.pointers.len() * (place.size / layout.size));
        for start in self.records[index].starts() {
            let holder = Holder::Element(index, start);
            for rules in layout.pointers.chunk_by(|one, other| one.at == other.at) {
                // In a union, no rule may apply. Those bytes are then not a pointer.
                let Some((rule, is_used)) = self.choose(sides.callee, rules, holder)? else { continue };
                let original = word_at(&self.records[index].old, start + rule.at);
                let mut field = Field {
                    rule,
                    start,
                    place: Copied { original, copy: 0, size: 0 },
                    is_withheld: false,
                    back: (0, 0),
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
                            && self.records[index].direction.is_sent()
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
                set_word(&mut given, start + rule.at, field.place.copy);
                fields.push(field);
            }
        }
        self.records[index].fields = fields;
        sides.callee.memory_mut().write(copy, &given)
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
            let count = self.count(sides.callee, &buffer.count, holder)?;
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
        self.context(sides.caller, sides.callee);
        let (connection, token) =
            (self.connection(sides.caller, sides.callee), word_at(&self.records[index].old, state));
        let known = locked(&connection).object(token).filter(|it| !begins && *it.kind == *kind).and_then(|it| it.block);
        let block = known.map_or_else(|| sides.callee.allocate(layout.size + layout.align), Ok)?;
        self.records[index].twin = Some((if known.is_some() { token } else { 0 }, block));
        Ok((block.next_multiple_of(layout.align as u64), known.is_some()))
    }

    /// The callee's lasting copy, which holds its values of the private fields. It starts as zeros.
    fn twin_by_address(&mut self, sides: &mut Sides, index: usize) -> Result<u64, Error> {
        let Record { layout, kind, place, .. } = self.records[index];
        let (key, align) = ((kind.to_owned(), place.original), layout.align as u64);
        let connection = self.connection(sides.caller, sides.callee);
        if let Some(block) = locked(&connection).twins.get(&key) {
            return Ok(block.next_multiple_of(align));
        }
        require_room(locked(&connection).twins.len())?;
        let block = sides.callee.allocate(layout.size + layout.align)?;
        sides.callee.memory_mut().fill(block, layout.size + layout.align, 0)?;
        let first = *locked(&connection).twins.entry(key).or_insert(block);
        if first != block {
            sides.callee.free(block)?;
        }
        Ok(first.next_multiple_of(align))
    }

    pub(super) fn read_records(&mut self, sides: &mut Sides) -> Result<(), Error> {
        let advances = |field: &Field| matches!(field.rule.passes.bare(), Passes::Buffer(buffer) if buffer.advances);
        for record in &mut self.records {
            if record.direction.comes_back() || record.twin.is_some() || record.fields.iter().any(advances) {
                let outcome = sides.callee.memory().read_vec(record.place.copy, record.place.size);
                record.now = outcome.map_err(|error| about(error, record.name))?;
            }
        }
        Ok(())
    }

    pub(super) fn record_back(&mut self, sides: &mut Sides, index: usize) -> Result<(), Error> {
        let Record { layout, direction, .. } = self.records[index];
        if self.records[index].now.is_empty() {
            return Ok(());
        }
        if direction.comes_back() {
            for start in self.records[index].starts() {
                self.require(sides, &layout.checks, Holder::Element(index, start), "the callee has broken a rule")?;
            }
            if sides.caller.domain().is_none() {
                self.choose_again(sides, index)?;
            }
        }
        // Another field may point into one that is returned.
        for is_returned in [true, false] {
            for number in 0..self.records[index].fields.len() {
                let field = self.records[index].fields[number];
                if matches!(field.rule.passes.bare(), Passes::Returned(_)) == is_returned {
                    let outcome = self.field_back(sides, index, field);
                    self.records[index].fields[number].back =
                        outcome.map_err(|error| about(error, &field.rule.name))?;
                }
            }
        }
        layout.totals.iter().try_for_each(|&(total, field)| self.check_total(&self.records[index], total, field))
    }

    /// A host reads a union by the tag that it gets back. A member that is new holds nothing of the caller's.
    fn choose_again(&mut self, sides: &mut Sides, index: usize) -> Result<(), Error> {
        let has_tag = |rules: &&[Pointer]| rules.iter().any(|rule| rule.when.as_ref().is_some_and(reads_struct));
        let layout = self.records[index].layout;
        for rules in layout.pointers.chunk_by(|one, other| one.at == other.at).filter(has_tag) {
            for start in self.records[index].starts() {
                let Some((rule, _)) = self.choose(sides.callee, rules, Holder::Element(index, start))? else {
                    continue;
                };
                let fields = &mut self.records[index].fields;
                let new = Field { rule, start, place: Copied::default(), is_withheld: true, back: (0, 0) };
                match fields.binary_search_by_key(&(start, rule.at), |it| (it.start, it.rule.at)) {
                    Ok(same) if std::ptr::eq(fields[same].rule, rule) => {}
                    Ok(other) => fields[other] = new,
                    Err(place) => fields.insert(place, new),
                }
            }
        }
        Ok(())
    }

    fn field_back(&mut self, sides: &mut Sides, index: usize, field: Field<'a>) -> Result<(u64, usize), Error> {
        let (record, Field { rule, start, place, .. }) = (&self.records[index], field);
        let (now, holder) = (word_at(&record.now, start + rule.at), Holder::Element(index, start));
        let back = match rule.passes.bare() {
            passes if is_ignored(passes) => place.original,
            Passes::Buffer(buffer) => return self.buffer_back(sides, buffer, field, now, holder),
            _ if !record.direction.comes_back() || field.is_withheld && now == place.copy && now != 0 => place.original,
            Passes::Returned(returned) if returned.freed_by.contains(self.name) => {
                sides.caller.free(place.original).map(|()| 0)?
            }
            Passes::Returned(returned) if now != 0 && returned.free.is_some() && record.is_kept => {
                self.growing_back(sides, returned, (place.original, now), holder)?
            }
            // What it points to may have changed.
            Passes::Returned(_) if now != 0 => self.back(sides, &rule.passes, now, holder)?,
            // The callee never had the caller's value.
            passes if passes.is_set_by_callee() && now == 0 && place.copy == 0 && record.direction.is_sent() => {
                // A function that is named as setting it has set it.
                if record.begins || rule.used_by.as_ref().is_some_and(|users| users.contains(self.name)) {
                    0
                } else {
                    place.original
                }
            }
            passes if passes.is_set_by_callee() => self.back(sides, &rule.passes, now, holder)?,
            _ if now == place.copy && (now != 0 || record.direction.is_sent()) => place.original,
            Passes::Callback(name, _) => self.callback_back(sides, name, now)?.unwrap_or(place.original),
            _ => self.back(sides, &rule.passes, now, holder)?,
        };
        if let Some(count) = changeable_count(&rule.passes).filter(|_| back != 0 && sides.caller.domain().is_none()) {
            let before = self.count(sides.callee, count, Holder::Bytes(&self.records[index].old[start..]))?;
            if self.count(sides.callee, count, holder)?.unwrap_or(u64::MAX) > before.unwrap_or(u64::MAX) {
                return Err(Error::invalid("the callee made its length greater than the caller's"));
            }
        }
        Ok((back, 0))
    }

    /// The caller's next call goes by the pointer and the count that it gets back, so the two must
    /// stay within what it offered.
    fn buffer_back(
        &mut self,
        sides: &mut Sides,
        buffer: &Buffer,
        field: Field,
        now: u64,
        holder: Holder,
    ) -> Result<(u64, usize), Error> {
        let wrong = || Error::invalid("the callee moved it or its length outside the caller's buffer");
        let Field { rule, place, is_withheld, .. } = field;
        let is_strict = matches!(rule.passes, Passes::Required(_));
        // A host may free it, or pass it again.
        let is_host = sides.caller.domain().is_none();
        let is_fixed = is_host && !buffer.advances;
        let can_change = reads_struct(&buffer.count);
        let count = if can_change { Some(self.count(sides.callee, &buffer.count, holder)?) } else { None };
        let left = count.map_or(place.size, |count| checked_size(count, buffer.step).unwrap_or(usize::MAX));
        let has_output = buffer.advances && buffer.direction.comes_back() && !is_withheld;

        if is_withheld {
            // It may have come from the same field of another struct, as when a stream is copied.
            let all = self.records.iter().flat_map(|each| &each.fields).filter(|other| std::ptr::eq(other.rule, rule));
            let mut places = [place].into_iter().chain(all.map(|other| other.place));
            if let Some(same) = places.find(|it| it.copy == now && left <= it.size) {
                return Ok((same.original, 0));
            }
        } else if let Some((before, after)) = buffer.reach.as_deref() {
            let (before, after) =
                (self.size(sides.callee, before, 1, holder)?, self.size(sides.callee, after, 1, holder)?);
            let mut whole = self.copies.iter().filter(|it| it.original_of(place.copy, 0, 0) == Some(place.original));
            let moved = whole.find_map(|it| it.original_of(now, before, after));
            return Ok((moved.filter(|_| left <= place.size).ok_or_else(wrong)?, 0));
        } else if let Some(used) = place.distance(now).filter(|used| left <= place.size - used) {
            // A host counts what it has been given by either the pointer or the length.
            if used != 0 && is_fixed
                || is_strict && (used != 0 && !buffer.advances || has_output && left != place.size - used)
            {
                return Err(Error::invalid("the callee moved it and its length by different amounts"));
            }
            match has_output {
                true => sides.caller.receive(Copied { size: used, ..place }, sides.callee.memory())?,
                false if buffer.advances => sides.caller.note_progress(used),
                false => {}
            }
            return Ok((place.original + used as u64, used));
        }
        match now {
            _ if is_strict || has_output => Err(wrong()),
            0 if left <= place.size => Ok((0, 0)),
            _ if is_fixed || is_host && self.records.iter().any(|it| it.place.distance(now).is_some()) => Err(wrong()),
            _ => Ok((self.original_of(sides, now, 0, left).ok_or_else(wrong)?, 0)),
        }
    }

    /// A host may take a total for the length of what it has been given.
    fn check_total(&self, record: &Record, total: Number, at: usize) -> Result<(), Error> {
        let read = |bytes: &[u8]| total.read(bytes, total.at).ok_or_else(damaged);
        let (old, now) = (if record.begins { 0 } else { read(&record.old)? }, read(&record.now)?);
        let field = record.fields.iter().find(|field| field.rule.at == at).ok_or_else(damaged)?;
        let is_output = matches!(field.rule.passes.bare(), Passes::Buffer(buffer) if buffer.direction.comes_back());
        let is_copied = || {
            let mut others =
                self.records.iter().filter(|other| !std::ptr::eq(*other, record) && other.kind == record.kind);
            others.any(|other| read(&other.old).is_ok_and(|theirs| theirs == now))
        };
        let is_right = match field.is_withheld {
            false => (old..=old + field.back.1 as i128).contains(&now),
            // Input may count even if it came as another argument, as a dictionary does.
            true => {
                let other_input = if is_output { 0 } else { self.copies.iter().map(|it| it.size as i128).sum() };
                now == 0 || (old..=old + other_input).contains(&now) || is_copied()
            }
        };
        let wrong =
            || about(Error::invalid("the callee changed its total by more than it has advanced"), &field.rule.name);
        is_right.then_some(()).ok_or_else(wrong)
    }

    /// Writes the caller's struct, and begins or ends its twin.
    pub(super) fn commit(&mut self, sides: &mut Sides, index: usize) -> Result<(), Error> {
        let mut bytes = std::mem::take(&mut self.records[index].now);
        let Record { layout, kind, direction, ends, begins, place, twin, .. } = self.records[index];
        if let Some(((mut token, block), state)) = twin.zip(layout.state) {
            let (was, lives) = (token, !ends && word_at(&bytes, state) != 0);
            match (token, lives) {
                (0, true) => token = self.add_object(sides, kind, place.copy, Some(block), false)?,
                (0, false) => self.owned.push((block, "__sfi_free")),
                (_, true) => {}
                (_, false) => self.ending.push(std::mem::take(&mut token)),
            }
            if direction.comes_back() && (token != was || begins) {
                sides.caller.write(place.original + state as u64, &token.to_le_bytes())?;
            }
        } else if ends {
            let block =
                locked(&self.connection(sides.caller, sides.callee)).twins.remove(&(kind.into(), place.original));
            self.owned.extend(block.map(|block| (block, "__sfi_free")));
        }
        if !direction.comes_back() || place.original == 0 {
            return Ok(());
        }
        let record = &self.records[index];
        for Field { rule, start, back, is_withheld, .. } in &record.fields {
            set_word(&mut bytes, start + rule.at, back.0);
            // A caller may set a buffer before the struct begins, and the callee has not seen its length.
            if let Passes::Buffer(Buffer { count: Length::Leaf(Operand::Field(count)), .. }) = rule.passes.bare()
                && (begins && *is_withheld && direction != Direction::Out || is_ignored(rule.passes.bare()))
            {
                let count = start + count.at..start + count.at + count.size;
                bytes.get_mut(count.clone()).ok_or_else(damaged)?.copy_from_slice(&record.old[count]);
            }
        }
        for first in record.starts() {
            layout.terminators.iter().for_each(|at| bytes[first + at] = 0);
            for run in layout.data.iter().map(|&(start, end)| first + start..first + end) {
                // What has not changed may be in read-only memory, or in use by another thread.
                if !direction.is_sent() || bytes[run.clone()] != record.old[run.clone()] {
                    sides.caller.write(place.original + run.start as u64, &bytes[run])?;
                }
            }
        }
        Ok(())
    }
}
