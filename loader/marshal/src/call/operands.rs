//! The numbers in lengths and conditions.

use sfi_module::Error;
use sfi_verifier::escape;

use super::{Call, Holder, Record, Sides, checked_size};
use crate::context::Context;
use crate::description::{Bytes, Check, Count, Operand};
use crate::length::Length;
use crate::tables::damaged;
use crate::words::REGISTER_WORDS;

impl Record<'_> {
    fn bytes(&self, is_old: bool) -> &[u8] {
        if is_old || self.now.is_empty() { &self.old } else { &self.now }
    }

    /// For a place for one pointer. What stands for the caller's own value is no answer.
    fn is_set(&self) -> bool {
        let now = self.now.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
        now != 0 && !self.fields.iter().any(|field| field.is_withheld && field.place.copy == now)
    }
}

impl Call<'_> {
    fn operand(
        &self,
        sides: Option<&mut Sides>,
        operand: &Operand,
        holder: Holder,
        is_old: bool,
    ) -> Result<i128, Error> {
        let found = match (operand, holder) {
            (Operand::Fixed(_) | Operand::Negative(_) | Operand::Word(_) | Operand::Result(_), _) => {
                operand.in_frame(|at| self.words.get(at).copied(), self.result)
            }
            (Operand::Behind(number), _) => match self.records.iter().find(|each| each.word == Some(number.at)) {
                Some(record) => number.read(record.bytes(is_old), number.offset),
                None => Some(0),
            },
            (Operand::Sum(number), _) => match self.records.iter().find(|each| each.word == Some(number.at)) {
                Some(record) => record.old.chunks(number.size.max(1)).map(|each| number.read(each, 0)).sum(),
                None => (self.words.get(number.at) == Some(&0)).then_some(0),
            },
            (&Operand::IsSet(word), _) => {
                Some(self.records.iter().any(|each| each.word == Some(word) && each.is_set()).into())
            }
            (Operand::Field(number), Holder::Element(record, start)) => {
                number.read(&self.records[record].bytes(is_old)[start..], number.at)
            }
            (Operand::Field(number), Holder::Bytes(bytes)) => number.read(bytes, number.at),
            (Operand::Field(_), Holder::None) => None,
            (&Operand::Note(note), _) => self.context.as_ref().and_then(|it| it.note(note)).map(i128::from),
            (&Operand::Elements(word), _) => {
                let array = self.records.iter().find(|each| each.word == Some(word));
                Some(array.map_or(0, |it| (it.old.len() / it.layout.size) as i128 - 1))
            }
            (Operand::Old(operand), _) => return self.operand(sides, operand, holder, true),
            (&Operand::Passed(word), _) => {
                (if self.is_callback { &self.words } else { &self.passed }).get(word).map(|&word| word.into())
            }
            (Operand::Query(name, arguments, result), _) => match sides {
                Some(sides) => Some(result.of_word(self.query(sides, name, arguments, holder)?)),
                None => None,
            },
            (&Operand::Characters(word), _) => match sides.zip(self.words.get(word)) {
                Some((_, 0)) => Some(0),
                Some((sides, &address)) => Some(sides.caller.string_length(address)? as i128),
                None => None,
            },
            (Operand::Bytes(bytes), _) => sides.map(|sides| self.bytes(sides, bytes)).transpose()?,
        };
        found.ok_or_else(damaged)
    }

    /// The answer is the callee's, so it is no more to be believed than any other.
    fn query(&self, sides: &mut Sides, name: &str, arguments: &[Count], holder: Holder) -> Result<u64, Error> {
        let mut words = [0; REGISTER_WORDS];
        for (word, argument) in words.iter_mut().zip(arguments) {
            let no_value = || Error::Invalid(format!("an argument of {} has no value", escape(name)));
            *word = self.value(sides, argument, holder)?.ok_or_else(no_value)? as u64;
        }
        sides.callee.call(sides.callee.module().function(name)?, words)
    }

    /// They are the caller's own, which the callee cannot have chosen.
    fn bytes(&self, sides: &mut Sides, bytes: &Bytes) -> Result<i128, Error> {
        let mut number = |count| Ok(self.size(sides, count, 1, Holder::None)? as i128);
        let (length, start) = (number(&bytes.length)?, number(&bytes.start)? - number(&bytes.skipped)?);
        let (address, mut word) = (*self.words.get(bytes.at).ok_or_else(damaged)?, [0; 8]);
        let (first, end) = (start.max(0), length.min(start + bytes.size.min(8) as i128));
        if address != 0 && first < end {
            let part = &mut word[(first - start) as usize..(end - start) as usize];
            sides.caller.read(address.wrapping_add(first as u64), part)?;
        }
        Ok(u64::from_le_bytes(word).into())
    }

    #[inline]
    fn value(&self, sides: &mut Sides, count: &Count, holder: Holder) -> Result<Option<i128>, Error> {
        match count {
            // Most are just this.
            Length::Leaf(operand) => self.operand(Some(sides), operand, holder, false).map(Some),
            _ => count.value(&mut |operand| self.operand(Some(sides), operand, holder, false)),
        }
    }

    #[inline]
    pub(super) fn count(&self, sides: &mut Sides, count: &Count, holder: Holder) -> Result<Option<u64>, Error> {
        Ok(self.value(sides, count, holder)?.and_then(|value| value.try_into().ok()))
    }

    pub(super) fn size(&self, sides: &mut Sides, count: &Count, step: usize, holder: Holder) -> Result<usize, Error> {
        checked_size(self.count(sides, count, holder)?, step)
    }

    /// In bytes.
    pub(super) fn filled_size(
        &self,
        sides: &mut Sides,
        filled: &Count,
        step: usize,
        holder: Holder,
    ) -> Result<usize, Error> {
        let count = filled.filled(self.result, &mut |operand| match operand {
            Operand::Behind(number) if self.records.iter().all(|record| record.word != Some(number.at)) => {
                Err(Error::invalid("its length is behind a null pointer"))
            }
            _ => self.operand(Some(sides), operand, holder, false),
        });
        checked_size(count?, step)
    }

    /// For a count that needs no callee. It is None where a `size_t` would have overflowed.
    pub fn count_of_arguments(&self, count: &Count) -> Option<u64> {
        count.evaluate(&mut |operand| self.operand(None, operand, Holder::None, false)).ok()?
    }

    /// A condition that has no value does not hold.
    pub(super) fn holds(&self, sides: &mut Sides, condition: &Count, holder: Holder) -> Result<bool, Error> {
        Ok(self.value(sides, condition, holder)?.is_some_and(|value| value != 0))
    }

    #[inline]
    pub(super) fn require(
        &self,
        sides: &mut Sides,
        checks: &[Check],
        holder: Holder,
        if_not: &str,
    ) -> Result<(), Error> {
        checks.iter().try_for_each(|check| check.require(self.value(sides, &check.0, holder)?, if_not))
    }

    /// Each sees those before it.
    #[inline]
    pub(super) fn take_notes(&mut self, sides: &mut Sides, notes: &[(usize, Count)]) -> Result<(), Error> {
        if notes.is_empty() {
            return Ok(());
        }
        self.context_of(sides);
        self.has_changed_notes |= self.context.as_ref().map_or(Ok(false), |it| self.write_notes(sides, notes, it))?;
        Ok(())
    }

    /// Says whether that has changed any.
    pub(super) fn write_notes(&self, sides: &mut Sides, notes: &[(usize, Count)], to: &Context) -> Result<bool, Error> {
        let mut has_changed = false;
        for (note, count) in notes {
            let value = self.value(sides, count, Holder::None)?.and_then(|value| value.try_into().ok());
            let wrong = || Error::invalid("a note is negative, overflows, or divides by zero");
            has_changed |= to.set_note(*note, value.ok_or_else(wrong)?)?;
        }
        Ok(has_changed)
    }
}
