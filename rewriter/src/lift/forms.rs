//! Lets nodes with the same bytes share what was decoded from them. Most instructions recur, so that saves most of a
//! node's size, and the time to work out what it does to registers.

use std::cell::RefCell;
use std::sync::Arc;

use iced_x86::InstructionInfoFactory;

use crate::x86::operation::{Operation, Target};
use crate::x86::registers::Effects;

const SLOT_BITS: u32 = 16;

/// What an instruction does. Its own address and a branch's target in `operation.instruction` mean nothing: a node has
/// the offset, and the operation the destination.
#[derive(Clone, Default)]
pub struct Form {
    pub operation: Operation,
    pub effects: Effects,
}

pub struct KnownForms {
    factory: InstructionInfoFactory,
    /// By a hash of the instruction's bytes.
    slots: Vec<Option<(u128, Arc<Form>)>>,
    /// By code, since where a branch leads makes no difference to them.
    branch_effects: Vec<Option<Effects>>,
    /// By a hash of the destination.
    branches: Vec<Option<Arc<Form>>>,
}

thread_local! {
    /// It outlives an object, since an archive has many small ones.
    pub static KNOWN_FORMS: RefCell<KnownForms> = RefCell::new(KnownForms {
        factory: InstructionInfoFactory::new(),
        slots: vec![None; 1 << SLOT_BITS],
        branches: vec![None; 1 << SLOT_BITS],
        branch_effects: vec![None; iced_x86::Code::values().len()],
    });
}

impl KnownForms {
    /// For an operation that is what the first `length` of `bytes` say, wherever they are. Padding has no effects.
    pub fn shared(&mut self, operation: Operation, bytes: &[u8], length: usize, is_padding: bool) -> Arc<Form> {
        let word =
            bytes.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)));
        // No instruction is the start of another, so the length need be no part of the key.
        let key = u128::from_le_bytes(word) & u128::MAX >> (128 - 8 * length);
        let slot = slot_of(key as u64 ^ ((key >> 64) as u64).rotate_left(29));
        if let Some((known, form)) = &self.slots[slot]
            && *known == key
        {
            return form.clone();
        }
        let form = if is_padding { Arc::new(Form { operation, ..Form::default() }) } else { self.own(operation) };
        self.slots[slot] = Some((key, form.clone()));
        form
    }

    pub fn branch(&mut self, operation: Operation) -> Arc<Form> {
        let code = operation.instruction.code() as usize;
        let place = operation.displacement.map_or(0, |it| match it.target {
            Target::Symbol(symbol) => u64::from(symbol.0) << 32 ^ it.addend as u64,
            _ => 0,
        });
        let slot = &mut self.branches[slot_of(place ^ (code as u64) << 20)];
        if let Some(form) = slot.as_ref().filter(|form| is_same_branch(&form.operation, &operation)) {
            return form.clone();
        }
        let known = &mut self.branch_effects[code];
        let effects = *known.get_or_insert_with(|| Effects::of(&operation.instruction, &mut self.factory));
        slot.insert(Arc::new(Form { operation, effects })).clone()
    }

    pub fn own(&mut self, operation: Operation) -> Arc<Form> {
        Arc::new(Form { operation, effects: Effects::of(&operation.instruction, &mut self.factory) })
    }
}

fn slot_of(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}

fn is_same_branch(one: &Operation, other: &Operation) -> bool {
    let mut aligned = one.instruction;
    aligned.set_near_branch64(other.instruction.near_branch64());
    (one.displacement, one.immediate) == (other.displacement, other.immediate)
        && (aligned, aligned.len()) == (other.instruction, other.instruction.len())
}
