//! A call the other way round. The callee chooses which callback to make, when, and with what, so all of that is checked.

use sfi_core::arch::registers::{Arguments, Results};
use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;
use sfi_verifier::escape;
use smallvec::SmallVec;

use super::back::{block_with_room, flat_size, receive_flat};
use super::image::{Image, Shape, read_callee};
use super::{Call, Holder, Sides, about};
use crate::caller::Caller;
use crate::context::Copied;
use crate::description::{Buffer, Described, Direction, Extent, Passes, Pointer};
use crate::tables::damaged;
use crate::words::Words;

/// It must be [answered](Call::answer), or else [released](Self::release).
pub struct Callback<'a> {
    /// The caller's own pointer.
    pub function: u64,
    call: Box<Call<'a>>,
    /// The arguments' copies in the caller's memory.
    blocks: SmallVec<[(&'a Pointer, Copied); 3]>,
}

impl Callback<'_> {
    /// Gives the caller's registers, and all its words.
    pub fn arguments(&self, given: &Arguments) -> (Arguments, &[u64]) {
        (self.call.described.registers(&self.call.passed, given), &self.call.passed)
    }

    pub fn release(&mut self, caller: &mut dyn Caller, callee: Option<&mut Guest>) -> Result<(), Error> {
        let freed = std::mem::take(&mut self.blocks).iter().try_for_each(|(_, block)| caller.free(block.original));
        freed.and(self.call.release(caller, callee))
    }
}

fn direction_of(passes: &Passes) -> Direction {
    match *passes {
        Passes::Buffer(ref buffer) => buffer.direction,
        Passes::Struct { direction, .. } => direction,
        _ => Direction::In,
    }
}

impl<'a> Call<'a> {
    /// The callee has called the thunk with this number. `stack` is the address of the arguments that are not in `given`.
    pub fn ask(
        &mut self,
        sides: &mut Sides,
        number: usize,
        given: &Arguments,
        stack: u64,
    ) -> Result<Callback<'a>, Error> {
        let outer = self.name;
        self.begin_callback(sides, number, given, stack).map_err(|error| about(error, outer))
    }

    fn begin_callback(
        &mut self,
        sides: &mut Sides,
        number: usize,
        given: &Arguments,
        stack: u64,
    ) -> Result<Callback<'a>, Error> {
        let thunk = locked(self.connection(sides)).thunks.get(number).cloned();
        let thunk = thunk.ok_or_else(|| Error::invalid("the callee called a callback that it has not been given"))?;
        let (name, described) = self.tables.callback_entry(&thunk.name)?;
        let is_allowed = described.used_by.as_ref().is_none_or(|users| self.is_among(users));
        let function = self.function_of(sides, &thunk)?.filter(|_| is_allowed);
        let function =
            function.ok_or_else(|| Error::Invalid(format!("the callee may not call {} now", escape(name))))?;
        if described.may_jump {
            self.send_whole_outputs_back(sides)?;
        }
        let words = described.words(&given.integer, &sides.callee.memory().read_vec(stack, described.stack_size())?);
        let mut callback =
            Callback { function, call: self.inner(sides, name, described, words), blocks: SmallVec::new() };
        match callback.call.arguments_back(sides, &mut callback.blocks) {
            Ok(()) => Ok(callback),
            Err(error) => {
                callback.release(sides.caller, Some(sides.callee))?;
                Err(about(error, name))
            }
        }
    }

    /// A call that shares this one's context.
    fn inner(&mut self, sides: &mut Sides, name: &'a str, described: &'a Described, words: Words) -> Box<Self> {
        let mut inner = match self.spare_call.take() {
            Some(mut spare) => {
                spare.renew(name, described, words);
                spare
            }
            None => Box::new(Call::new(self.tables, name, described, words)),
        };
        inner.context = Some(self.context_of(sides).clone());
        inner.connection.get_or_insert_with(|| self.connection(sides).clone());
        (inner.owner, inner.lent, inner.is_callback) = (self.owner, self.lent.clone(), true);
        inner
    }

    /// A program that the library jumps out of still sees what has been written so far.
    fn send_whole_outputs_back(&mut self, sides: &mut Sides) -> Result<(), Error> {
        let count = self.described.has_filled.as_ref();
        let now = count.map_or(Ok(None), |count| self.count(sides, count, Holder::None))?;
        let before = std::mem::replace(&mut self.filled, now.unwrap_or(0));
        // The element that it is busy with counts too.
        let may_have_changed = |holder| match (holder, now.and_then(|now| now.checked_sub(before))) {
            (Holder::Element(record, start), Some(since)) => {
                let (step, size) = (self.records[record].layout.size, self.records[record].place.size);
                let (index, length) = ((start / step) as u64, (size / step) as u64);
                (index + length - before % length) % length <= since
            }
            _ => true,
        };
        let whole = self.outputs.iter().filter(|it| it.buffer.filled.is_none() && it.buffer.position.is_none());
        whole
            .filter(|it| !it.buffer.is_string && may_have_changed(it.holder))
            .try_for_each(|it| sides.caller.receive(it.place, sides.callee.memory()))
    }

    fn arguments_back(
        &mut self,
        sides: &mut Sides,
        blocks: &mut SmallVec<[(&'a Pointer, Copied); 3]>,
    ) -> Result<(), Error> {
        let described = self.described;
        // Each struct is read once, so a length that is in one is the length that the caller sees.
        for rule in described.pointers.iter().filter(|rule| self.words[rule.at] != 0).collect::<SmallVec<[_; 4]>>() {
            if let passes @ Passes::Struct { name, direction, .. } = rule.passes.bare() {
                let size = self.tables.layout(name)?.size;
                let read = if direction.is_sent() {
                    sides.callee.memory().read_vec(self.words[rule.at], size)
                } else {
                    Ok(vec![0; size])
                };
                let record = self.add_record(passes, 0, Some(read.map_err(|error| about(error, &rule.name))?))?;
                self.records[record].word = Some(rule.at);
            } else if let passes @ Passes::Array { name, extent: Extent::Until(is_last), .. } = rule.passes.bare() {
                let read = self.read_until(sides, self.tables.layout(name)?, is_last, self.words[rule.at], read_callee);
                let record = self.add_record(passes, 0, Some(read.map_err(|error| about(error, &rule.name))?))?;
                self.records[record].word = Some(rule.at);
            }
        }
        self.take_notes(sides, &described.notes_before)?;
        self.require(sides, &described.checks_before, Holder::None, "the callee has broken a rule")?;
        for rules in described.pointers.chunk_by(|one, other| one.at == other.at) {
            let rule = self.choose(sides, rules, Holder::None)?.ok_or_else(damaged)?.0;
            let outcome = self.argument_back(sides, rule, blocks);
            self.passed[rule.at] = outcome.map_err(|error| about(error, &rule.name))?;
        }
        let freed = described.allocator.as_ref().and_then(|it| it.frees).filter(|&word| self.words[word] != 0);
        freed.map_or(Ok(()), |word| self.take_shadow(sides, word))
    }

    fn argument_back(
        &mut self,
        sides: &mut Sides,
        rule: &'a Pointer,
        blocks: &mut SmallVec<[(&'a Pointer, Copied); 3]>,
    ) -> Result<u64, Error> {
        let (pointer, passes) = (self.words[rule.at], rule.passes.bare());
        let is_brief = !matches!(passes, Passes::Returned(_));
        let shape = if is_brief { self.shape(sides, passes, Holder::None) } else { Ok(None) };
        let shape = match shape {
            Ok(Some(Shape::Bytes(0))) if pointer == 0 => return Ok(0),
            Ok(Some(shape)) if pointer != 0 => shape,
            Err(error) if pointer != 0 => return Err(error),
            _ => return self.back(sides, &rule.passes, pointer, Holder::None),
        };
        let Some(size) = flat_size(sides.callee, shape, pointer)? else {
            let read = self.records.iter().find(|record| record.word == Some(rule.at)).map(|record| record.old.clone());
            let image = match shape {
                Shape::Elements(_, size) if !direction_of(passes).is_sent() => Image::of_zeros(size),
                _ => self.image(sides, (shape, pointer), read, 0)?,
            };
            let block = image.place(sides.caller)?;
            blocks.push((rule, Copied { original: block, copy: pointer, size: 0 }));
            return Ok(block);
        };
        let capacity = match passes {
            Passes::Buffer(Buffer { capacity: Some(capacity), .. }) => self.size(sides, capacity, 1, Holder::None)?,
            _ => 0,
        };
        let place = Copied { original: block_with_room(sides.caller, size, capacity)?, copy: pointer, size };
        blocks.push((rule, place));
        // Output starts as the callee has it too. A new block would show the callee whatever the caller did not write over.
        receive_flat(sides, place)
    }

    /// `results` are the caller's, and become the callee's.
    pub fn answer(
        &mut self,
        sides: &mut Sides,
        mut callback: Callback<'a>,
        results: &mut Results,
    ) -> Result<(), Error> {
        let inner = &mut callback.call;
        inner.described.mask_results(results);
        inner.result = results.integer[0];
        let outcome =
            inner.answer_all(sides, &callback.blocks).map_err(|error| about(about(error, inner.name), self.name));
        let mut earlier = Ok(());
        // Even an answer with no copies ends the last, whose buffers the caller may now have freed.
        if inner.described.allocator.is_none() && !(inner.copies.is_empty() && self.answers.is_empty()) {
            let answer = (inner.described, std::mem::take(&mut inner.scratch), std::mem::take(&mut inner.copies));
            match self.answers.iter_mut().find(|other| std::ptr::eq(other.0, answer.0)) {
                Some(other) => earlier = std::mem::replace(other, answer).1.release(sides.callee),
                None => self.answers.push(answer),
            }
        }
        let released = callback.release(sides.caller, Some(sides.callee));
        callback.call.tidy();
        self.spare_call = Some(callback.call);
        results.integer[0] = outcome?;
        earlier.and(released)
    }

    fn answer_all(&mut self, sides: &mut Sides, blocks: &[(&'a Pointer, Copied)]) -> Result<u64, Error> {
        let described = self.described;
        let outputs = || blocks.iter().filter(|(rule, _)| direction_of(rule.passes.bare()).comes_back());
        for (rule, block) in outputs() {
            if let Some(record) = self.records.iter_mut().find(|record| record.word == Some(rule.at)) {
                sides.caller.read(block.original, &mut record.old)?;
            }
        }
        self.require(sides, &described.checks_after, Holder::None, "the description does not cover this answer")?;
        self.take_notes(sides, &described.notes_after)?;
        for &(rule, block) in outputs() {
            self.subject = &rule.name;
            self.output_there(sides, rule, block).map_err(|error| about(error, &rule.name))?;
        }
        match (&described.allocator, &described.result) {
            (Some(allocator), _) => self.follow_allocator(sides, allocator),
            (None, Some(passes)) => Ok(self.there(sides, passes, self.result, Holder::None)?.copy),
            (None, None) => Ok(self.result),
        }
    }

    fn output_there(&mut self, sides: &mut Sides, rule: &'a Pointer, mut block: Copied) -> Result<(), Error> {
        if let Some(record) = self.records.iter().position(|record| record.word == Some(rule.at)) {
            return self.write_record(sides, record, block.copy, true);
        }
        if let Passes::Buffer(buffer) = rule.passes.bare()
            && let Some(filled) = &buffer.filled
        {
            let size = self.filled_size(sides, filled, buffer.step, Holder::None)?;
            block.size = block.size.min(size);
        }
        sides.caller.send(block, sides.callee.memory_mut())
    }
}
