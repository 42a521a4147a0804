//! The numbers in lengths and conditions.

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::locked;
use sfi_verifier::escape;

use super::{Call, Holder, Record, Sides, checked_size};
use crate::context::SharedContext;
use crate::description::{Check, Count, Operand};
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
        callee: Option<&mut Guest>,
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
            (&Operand::Note(note), _) => self.context.as_ref().and_then(|it| locked(it).notes.get(note).copied()),
            (&Operand::Elements(word), _) => {
                let array = self.records.iter().find(|each| each.word == Some(word));
                Some(array.map_or(0, |it| (it.old.len() / it.layout.size) as i128 - 1))
            }
            (Operand::Old(operand), _) => return self.operand(callee, operand, holder, true),
            (&Operand::Passed(word), _) => {
                (if self.is_callback { &self.words } else { &self.passed }).get(word).map(|&word| word.into())
            }
            (Operand::Query(name, arguments, result), _) => match callee {
                Some(callee) => Some(result.of_word(self.query(callee, name, arguments, holder)?)),
                None => None,
            },
        };
        found.ok_or_else(damaged)
    }

    /// The answer is the callee's, so it is no more to be believed than any other.
    fn query(&self, callee: &mut Guest, name: &str, arguments: &[Count], holder: Holder) -> Result<u64, Error> {
        let mut words = [0; REGISTER_WORDS];
        for (word, argument) in words.iter_mut().zip(arguments) {
            let no_value = || Error::Invalid(format!("an argument of {} has no value", escape(name)));
            *word = self.value(callee, argument, holder)?.ok_or_else(no_value)? as u64;
        }
        callee.call(callee.module().function(name)?, words)
    }

    fn value(&self, callee: &mut Guest, count: &Count, holder: Holder) -> Result<Option<i128>, Error> {
        count.value(&mut |operand| self.operand(Some(callee), operand, holder, false))
    }

    #[inline]
    pub(super) fn count(&self, callee: &mut Guest, count: &Count, holder: Holder) -> Result<Option<u64>, Error> {
        count.evaluate(&mut |operand| self.operand(Some(callee), operand, holder, false))
    }

    pub(super) fn size(&self, callee: &mut Guest, count: &Count, step: usize, holder: Holder) -> Result<usize, Error> {
        checked_size(self.count(callee, count, holder)?, step)
    }

    /// In bytes.
    pub(super) fn filled_size(
        &self,
        callee: &mut Guest,
        filled: &Count,
        step: usize,
        holder: Holder,
    ) -> Result<usize, Error> {
        let count = filled.filled(self.result, &mut |operand| match operand {
            Operand::Behind(number) if self.records.iter().all(|record| record.word != Some(number.at)) => {
                Err(Error::invalid("its length is behind a null pointer"))
            }
            _ => self.operand(Some(callee), operand, holder, false),
        });
        checked_size(count?, step)
    }

    /// For a count that needs no callee. It is None where a `size_t` would have overflowed.
    pub fn count_of_arguments(&self, count: &Count) -> Option<u64> {
        count.evaluate(&mut |operand| self.operand(None, operand, Holder::None, false)).ok()?
    }

    /// A condition that has no value does not hold.
    pub(super) fn holds(&self, callee: &mut Guest, condition: &Count, holder: Holder) -> Result<bool, Error> {
        Ok(self.value(callee, condition, holder)?.is_some_and(|value| value != 0))
    }

    pub(super) fn require(
        &self,
        sides: &mut Sides,
        checks: &[Check],
        holder: Holder,
        if_not: &str,
    ) -> Result<(), Error> {
        checks.iter().try_for_each(|check| check.require(self.value(sides.callee, &check.0, holder)?, if_not))
    }

    /// Each sees those before it.
    pub(super) fn take_notes(&mut self, sides: &mut Sides, notes: &[(usize, Count)]) -> Result<(), Error> {
        if notes.is_empty() {
            return Ok(());
        }
        let context = self.context(sides.caller, sides.callee);
        self.write_notes(sides, notes, &context)
    }

    pub(super) fn write_notes(
        &self,
        sides: &mut Sides,
        notes: &[(usize, Count)],
        to: &SharedContext,
    ) -> Result<(), Error> {
        for (note, count) in notes {
            let value = self.value(sides.callee, count, Holder::None)?;
            let value = value.ok_or_else(|| Error::invalid("a note is negative, overflows, or divides by zero"))?;
            *locked(to).notes.get_mut(*note).ok_or_else(damaged)? = value;
        }
        Ok(())
    }
}
