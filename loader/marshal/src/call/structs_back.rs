//! Checking what the callee has left in its copies of structs, and bringing that back.

use sfi_module::Error;
use sfi_os::sync::locked;
use smallvec::SmallVec;

use super::structs::is_ignored;
use super::{Call, Field, Holder, Record, Sides, about, checked_size};
use crate::context::Copied;
use crate::description::{Buffer, Count, Direction, Extent, Number, Operand, Passes, Pointer};
use crate::length::Length;
use crate::tables::damaged;
use crate::words::{set_word, word_at};

/// The length of an array or a kept buffer, if the callee can change it.
fn changeable_count(passes: &Passes) -> Option<&Count> {
    match passes.bare() {
        Passes::Kept(kept) if let Passes::Buffer(buffer) = kept.of.bare() => Some(&buffer.count),
        Passes::Kept(kept) => changeable_count(&kept.of),
        Passes::Array { extent: Extent::Count(count), .. } => Some(count),
        _ => None,
    }
    .filter(|count| count.reads_struct())
}

impl<'a> Call<'a> {
    pub(super) fn read_records(&mut self, sides: &mut Sides) -> Result<(), Error> {
        let advances = |field: &Field| matches!(field.rule.passes.bare(), Passes::Buffer(buffer) if buffer.advances);
        for record in &mut self.records {
            if record.direction.comes_back() || record.twin.is_some() || record.fields.iter().any(advances) {
                record.now.resize(record.place.size, 0);
                let outcome = sides.callee.memory().read_into(record.place.copy, &mut record.now);
                outcome.map_err(|error| about(error, record.name))?;
            }
        }
        Ok(())
    }

    pub(super) fn record_back(&mut self, sides: &mut Sides, index: usize) -> Result<(), Error> {
        let Record { layout, direction, extent, .. } = self.records[index];
        if let Some(extent) = extent.filter(|_| direction.comes_back()) {
            self.require_last_element(sides, index, extent)?;
        }
        if self.records[index].now.is_empty() {
            return Ok(());
        }
        if direction.comes_back() {
            for start in self.records[index].starts() {
                self.require(sides, &layout.checks, Holder::Element(index, start), "the callee has broken a rule")?;
                layout.seal(&mut self.records[index].now[start..], sides.callee.base())?;
            }
            if layout.has_tags && sides.caller.domain().is_none() {
                self.choose_again(sides, index)?;
            }
        }
        // Another field may point into one that is returned, so the rest wait for those.
        let mut rest = SmallVec::<[usize; 8]>::new();
        for number in 0..self.records[index].fields.len() {
            let Record { fields, now, .. } = &self.records[index];
            let Field { rule, start, place, is_inert, .. } = fields[number];
            let is_unchanged = word_at(now, start + rule.at) == place.copy;
            match rule.passes.bare() {
                // What a result points to may have changed.
                Passes::Returned(_) if !(is_inert && is_unchanged && place.copy == 0) => {
                    self.settle_field(sides, index, number)?
                }
                _ if is_inert && is_unchanged => {}
                _ => rest.push(number),
            }
        }
        rest.iter().try_for_each(|&number| self.settle_field(sides, index, number))?;
        layout.totals.iter().try_for_each(|&(total, field)| self.check_total(&self.records[index], total, field))
    }

    /// The caller will look for it, in as much of the array as goes back.
    fn require_last_element(&mut self, sides: &mut Sides, index: usize, extent: &Extent) -> Result<(), Error> {
        let (is_last, filled) = match extent {
            Extent::Count(_) => return Ok(()),
            Extent::Until(is_last) => (is_last, None),
            Extent::Room(room) => (&room.is_last, room.filled.as_ref()),
        };
        if let Some(filled) = filled {
            let size = self.size(sides, filled, self.records[index].layout.size, Holder::None)?;
            let record = &mut self.records[index];
            record.old.truncate(size);
            record.now.truncate(size);
            record.fields.retain(|field| field.start < size);
        }
        let mut has_last = self.records[index].now.is_empty();
        for start in self.records[index].starts() {
            has_last |= self.holds(sides, is_last, Holder::Element(index, start))?;
        }
        has_last.then_some(()).ok_or_else(|| Error::invalid("the callee gave it no last element"))
    }

    /// A host reads a union by the tag that it gets back. A member that is new holds nothing of the caller's.
    fn choose_again(&mut self, sides: &mut Sides, index: usize) -> Result<(), Error> {
        let has_tag = |rules: &&[Pointer]| rules.iter().any(Pointer::has_tag);
        let layout = self.records[index].layout;
        for rules in layout.pointers.chunk_by(|one, other| one.at == other.at).filter(has_tag) {
            for start in self.records[index].starts() {
                let Some((rule, _)) = self.choose(sides, rules, Holder::Element(index, start))? else {
                    continue;
                };
                let fields = &self.records[index].fields;
                let new =
                    Field { rule, start, place: Copied::default(), is_withheld: true, is_inert: false, back: (0, 0) };
                match fields.binary_search_by_key(&(start, rule.at), |it| (it.start, it.rule.at)) {
                    Ok(same) if std::ptr::eq(fields[same].rule, rule) || self.frees(&fields[same].rule.passes) => {}
                    Ok(other) => self.records[index].fields[other] = new,
                    Err(place) => self.records[index].fields.insert(place, new),
                }
            }
        }
        Ok(())
    }

    fn settle_field(&mut self, sides: &mut Sides, index: usize, number: usize) -> Result<(), Error> {
        let field = self.records[index].fields[number];
        let outcome = self.field_back(sides, index, field);
        self.records[index].fields[number].back = outcome.map_err(|error| about(error, &field.rule.name))?;
        Ok(())
    }

    /// Whether this function frees the caller's copy of what a field points to.
    fn frees(&self, passes: &Passes) -> bool {
        matches!(passes.bare(), Passes::Returned(returned) if self.is_among(&returned.freed_by))
    }

    fn field_back(&mut self, sides: &mut Sides, index: usize, field: Field<'a>) -> Result<(u64, usize), Error> {
        let (record, Field { rule, start, place, .. }) = (&self.records[index], field);
        let (now, holder) = (word_at(&record.now, start + rule.at), Holder::Element(index, start));
        let back = match rule.passes.bare() {
            passes if is_ignored(passes) => place.original,
            Passes::Buffer(buffer) => return self.buffer_back(sides, buffer, field, now, holder),
            _ if !record.direction.comes_back() || field.is_withheld && now == place.copy && now != 0 => place.original,
            passes if self.frees(passes) => sides.caller.free(place.original).map(|()| 0)?,
            Passes::Returned(returned) if now != 0 && returned.free.is_some() && record.is_kept => {
                self.growing_back(sides, returned, (place.original, now), holder)?
            }
            // What it points to may have changed.
            Passes::Returned(_) if now != 0 => self.back(sides, &rule.passes, now, holder)?,
            // The callee never had the caller's value.
            passes if passes.is_set_by_callee() && now == 0 && place.copy == 0 && record.direction.is_sent() => {
                // A function that is named as setting it has set it.
                if record.begins || rule.used_by.as_ref().is_some_and(|users| self.is_among(users)) {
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
            let before = self.count(sides, count, Holder::Bytes(&self.records[index].old[start..]))?;
            if self.count(sides, count, holder)?.unwrap_or(u64::MAX) > before.unwrap_or(u64::MAX) {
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
        let can_change = buffer.count.reads_struct();
        let count = if can_change { Some(self.count(sides, &buffer.count, holder)?) } else { None };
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
            let (before, after) = (self.size(sides, before, 1, holder)?, self.size(sides, after, 1, holder)?);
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
                false if buffer.advances => sides.caller.note_progress(used, place.size),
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
        let Record { layout, kind, direction, ends, begins, place, twin, .. } = self.records[index];
        if let Some(((mut token, block), state)) = twin.zip(layout.state) {
            let (was, lives) = (token, !ends && word_at(&self.records[index].now, state) != 0);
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
            let block = locked(self.connection(sides)).twins.remove(&(kind.into(), place.original));
            self.owned.extend(block.map(|block| (block, "__sfi_free")));
        }
        if !direction.comes_back() || place.original == 0 {
            return Ok(());
        }
        let record = &mut self.records[index];
        let (starts, bytes) = (record.starts(), &mut record.now);
        for Field { rule, start, back, is_withheld, .. } in &record.fields {
            set_word(bytes, start + rule.at, back.0);
            // A caller may set a buffer before the struct begins, and the callee has not seen its length.
            if let Passes::Buffer(Buffer { count: Length::Leaf(Operand::Field(count)), .. }) = rule.passes.bare()
                && (begins && *is_withheld && direction != Direction::Out || is_ignored(rule.passes.bare()))
            {
                let count = start + count.at..start + count.at + count.size;
                bytes.get_mut(count.clone()).ok_or_else(damaged)?.copy_from_slice(&record.old[count]);
            }
        }
        for first in starts {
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
