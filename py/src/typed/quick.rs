//! The commonest calls, which need no `Call`: of up to six integers and `bytes`, for an integer or nothing.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sfi_loader::SharedDomain;
use sfi_loader::marshal::description::{self, Count, Operand};
use sfi_loader::twins::{Handle, Label};

use super::ctype::{Kind, Number};
use super::memory::Attachment;
use super::plan::{Parameter, Plan};
use super::store::{LARGEST_CONSTANT, constant};
use crate::builtin;
use crate::values::Integer;

const REGISTERS: usize = 6;

/// A parameter that takes `bytes`.
struct Text {
    position: usize,
    label: Label,
    /// The parameter that says how many bytes it must have.
    least: Option<description::Number>,
}

pub struct Quick {
    /// For each integer, its range as far as an `i64` goes. The others are input.
    ranges: Box<[Option<(i64, i64)>]>,
    texts: Box<[Text]>,
    pub has_pointers: bool,
    pub returns: Option<Integer>,
}

fn integer(kind: &Kind) -> Option<Integer> {
    if let Kind::Number(Number::Integer(integer)) = kind { Some(*integer) } else { None }
}

fn range(parameter: &Parameter) -> Option<Option<(i64, i64)>> {
    match (&parameter.ctype.get().kind, parameter) {
        (Kind::Pointer(target, _), Parameter { is_input: true, kept: None, .. }) => {
            target.get().takes_text.then_some(None)
        }
        (kind, _) => {
            let (least, most) = integer(kind)?.range().into_inner();
            Some(Some((least as i64, most.try_into().unwrap_or(i64::MAX))))
        }
    }
}

/// None unless it has no length, or one that is only checked and is another parameter.
fn text(parameter: &Parameter) -> Option<Text> {
    let least = match parameter.length {
        None => None,
        Some(Count::Leaf(Operand::Word(number))) if parameter.only_checks && number.at < REGISTERS => Some(number),
        Some(_) => return None,
    };
    Some(Text { position: parameter.position, label: parameter.label.clone(), least })
}

impl Quick {
    pub fn of(plan: &Plan) -> Option<Self> {
        let result = &plan.returned.ctype.get().kind;
        let returns = if matches!(result, Kind::Void) { None } else { Some(integer(result)?) };
        let mut parameters: Vec<_> = plan.parameters.iter().collect();
        parameters.sort_by_key(|each| each.position);
        let ranges: Box<[_]> = parameters.iter().map(|each| range(each)).collect::<Option<_>>()?;
        let is_in_order = parameters.iter().enumerate().all(|(at, it)| it.position == at && it.given == Some(at));
        let pointers = parameters.into_iter().zip(&ranges).filter(|(_, range)| range.is_none());
        let texts: Box<[_]> = pointers.map(|(each, _)| text(each)).collect::<Option<_>>()?;
        let (has_pointers, is_plain) = (!texts.is_empty(), plan.is_in_integer_registers && plan.checks.is_empty());
        (is_plain && is_in_order).then_some(Self { ranges, texts, has_pointers, returns })
    }

    /// Fills in the words of the integers. None leaves the call to a `Call`, as the next does.
    #[inline(always)]
    pub fn integers(&self, given: &[Bound<PyAny>], words: &mut [u64; REGISTERS]) -> Option<()> {
        for ((word, value), range) in words.iter_mut().zip(given).zip(&self.ranges) {
            match *range {
                Some((least, most)) => {
                    *word = builtin::small_integer(value).filter(|it| (least..=most).contains(it))? as u64
                }
                None => (value.is_exact_instance_of::<PyBytes>() || value.is_none()).then_some(())?,
            }
        }
        (given.len() == self.ranges.len()).then_some(())
    }

    /// Fills in the rest. `handles` must outlast the call.
    #[inline(always)]
    pub fn pointers(
        &self,
        (attachment, domain): (&Bound<Attachment>, &SharedDomain),
        given: &[Bound<PyAny>],
        words: &mut [u64; REGISTERS],
        handles: &mut [Option<Handle>; REGISTERS],
    ) -> Option<()> {
        let py = attachment.py();
        let memory = attachment.get()._last_memory(py)?;
        let twins = memory.get().any_twins(py)?;
        let mut guest = domain.enter_biased().filter(|guest| guest.tenant() == memory.get().tenant)?;
        for Text { position, label, least } in &self.texts {
            let value = given.get(*position)?;
            let Ok(text) = value.cast_exact::<PyBytes>().map(|bytes| bytes.as_bytes()) else { continue };
            let is_short = |least: description::Number| least.of_word(words[least.at]) > text.len() as i128;
            if text.len() > LARGEST_CONSTANT || least.is_some_and(is_short) {
                return None;
            }
            let table = &mut twins.get().table.get_mut(py);
            let (offset, handle) = constant(table, guest.memory_mut(), value, (text, 1), label).ok()?;
            (words[*position], handles[*position]) = (guest.base() + u64::from(offset), Some(handle));
        }
        drop(guest);
        twins.get().drop_released(py);
        Some(())
    }
}
