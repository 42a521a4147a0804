//! Remembers what instructions do to registers. Working it out is slow, and most instructions recur.

use std::cell::RefCell;

use iced_x86::InstructionInfoFactory;

use super::{Node, Role};
use crate::x86::registers::Effects;

const SLOT_BITS: u32 = 13;
/// No instruction starts with these bytes.
const NO_KEY: u64 = 0xffff;

pub struct KnownEffects {
    factory: InstructionInfoFactory,
    slots: Vec<(u64, Effects)>,
}

thread_local! {
    /// It outlives an object, since an archive has many small ones.
    pub static KNOWN_EFFECTS: RefCell<KnownEffects> = RefCell::new(KnownEffects {
        factory: InstructionInfoFactory::new(),
        slots: vec![(NO_KEY, Effects::default()); 1 << SLOT_BITS],
    });
}

impl KnownEffects {
    /// `bytes` start with those that the node was decoded from.
    pub fn of(&mut self, node: &Node, bytes: &[u8]) -> Effects {
        let instruction = &node.operation.instruction;
        let key = match bytes.first_chunk() {
            // Where a branch leads makes no difference.
            _ if node.flow.is_direct() => NO_KEY | (instruction.code() as u64) << 16,
            // No instruction is the start of another, so the length need be no part of the key.
            Some(&word) if node.role == Role::Original && node.length <= 8 => {
                u64::from_le_bytes(word) & u64::MAX >> (64 - 8 * node.length)
            }
            _ => return Effects::of(instruction, &mut self.factory),
        };
        let slot = &mut self.slots[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize];
        if slot.0 != key {
            *slot = (key, Effects::of(instruction, &mut self.factory));
        }
        slot.1
    }
}
