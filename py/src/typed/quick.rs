//! The commonest calls, which need no `Call`: of up to six integers and `bytes`, for an integer or nothing.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sfi_loader::SharedDomain;
use sfi_loader::twins::Handle;

use super::ctype::{Kind, Number};
use super::memory::Attachment;
use super::plan::{Parameter, Plan};
use super::store::{LARGEST_CONSTANT, constant};
use crate::builtin;
use crate::values::Integer;

const REGISTERS: usize = 6;

pub struct Quick {
    /// For each integer, its range as far as an `i64` goes. The others are input, and have no rule.
    ranges: Vec<Option<(i64, i64)>>,
    pub has_pointers: bool,
    pub returns: Option<Integer>,
}

fn integer(kind: &Kind) -> Option<Integer> {
    if let Kind::Number(Number::Integer(integer)) = kind { Some(*integer) } else { None }
}

fn range(parameter: &Parameter) -> Option<Option<(i64, i64)>> {
    match (&parameter.ctype.get().kind, parameter) {
        (Kind::Pointer(target, _), Parameter { is_input: true, length: None, kept: None, .. }) => {
            target.get().takes_text.then_some(None)
        }
        (kind, _) => {
            let (least, most) = integer(kind)?.range().into_inner();
            Some(Some((least as i64, most.try_into().unwrap_or(i64::MAX))))
        }
    }
}

impl Quick {
    pub fn of(plan: &Plan) -> Option<Self> {
        let result = &plan.returned.ctype.get().kind;
        let returns = if matches!(result, Kind::Void) { None } else { Some(integer(result)?) };
        let ranges: Vec<_> = plan.parameters.iter().map(range).collect::<Option<_>>()?;
        let is_in_order = plan.parameters.iter().enumerate().all(|(at, it)| it.position == at && it.given == Some(at));
        let has_pointers = ranges.contains(&None);
        (plan.is_in_integer_registers && is_in_order).then_some(Self { ranges, has_pointers, returns })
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
        (plan, attachment, domain): (&Plan, &Bound<Attachment>, &SharedDomain),
        given: &[Bound<PyAny>],
        words: &mut [u64; REGISTERS],
        handles: &mut [Option<Handle>; REGISTERS],
    ) -> Option<()> {
        let py = attachment.py();
        let memory = attachment.get()._last_memory(py)?;
        let twins = memory.get().any_twins(py)?;
        let mut guest = domain.enter_biased().filter(|guest| guest.tenant() == memory.get().tenant)?;
        for (index, (parameter, value)) in plan.parameters.iter().zip(given).enumerate() {
            if let (Kind::Pointer(target, _), Ok(bytes)) = (&parameter.ctype.get().kind, value.cast_exact::<PyBytes>())
            {
                let text = (Some(bytes.as_bytes()).filter(|text| text.len() <= LARGEST_CONSTANT)?, target.get());
                let table = &mut twins.get().table.get_mut(py);
                let (offset, handle) = constant(table, guest.memory_mut(), value, text, &parameter.label).ok()?;
                (words[index], handles[index]) = (guest.base() + u64::from(offset), Some(handle));
            }
        }
        drop(guest);
        twins.get().drop_released(py);
        Some(())
    }
}
