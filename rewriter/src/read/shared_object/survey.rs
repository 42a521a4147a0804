//! One linear pass over the code, to see what refers to what. Data among the code may add false
//! references. Those make later steps more careful, never less.

use std::collections::HashMap;
use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};

use super::spans::Span;
use crate::elf::SymbolId;
use crate::elf::image::Slot;

/// How far a compiler may move the call through a TLS descriptor from the `lea` that finds it, in bytes.
const DESCRIPTOR_REACH: u64 = 256;

#[derive(Default)]
pub struct Survey {
    /// The destinations of direct calls.
    pub called: Vec<u64>,
    pub jumps: Vec<Jump>,
    /// Each `lea` from `%rip`, with the address that it yields.
    pub taken: Vec<(u64, u64)>,
    /// The addresses in all other operands from `%rip`.
    pub accessed: Vec<u64>,
    /// Where the jumps through a register are.
    pub dispatches: Vec<u64>,
    /// Where the jumps through memory are.
    pub loaded_jumps: Vec<u64>,
    /// The end of each call, in order.
    pub return_addresses: Vec<u64>,
    /// Each PLT entry that is branched to, with the function that it leads to.
    pub stubs: HashMap<u64, SymbolId>,
    pub descriptor_calls: Vec<u64>,
    /// Some function finds the GOT as the large code model does, and so finds functions from there.
    pub is_large_model: bool,
}

pub struct Jump {
    pub from: u64,
    pub to: u64,
    pub is_conditional: bool,
}

pub fn instructions<'a>(memory: &'a [u8], range: &Range<u64>) -> impl Iterator<Item = Instruction> + use<'a> {
    let bytes = &memory[range.start as usize..range.end as usize];
    Decoder::with_ip(64, bytes, range.start, DecoderOptions::NONE).into_iter()
}

impl Survey {
    pub fn new(memory: &[u8], spans: &[Span], slots: &HashMap<u64, Slot>) -> Self {
        let mut survey = Self::default();
        for span in spans {
            survey.add(memory, &span.addresses, slots);
        }
        survey.called.sort_unstable();
        survey.called.dedup();
        for &target in survey.called.iter().chain(survey.jumps.iter().map(|jump| &jump.to)) {
            if let Some(Slot::Address(function)) = stub_slot(memory, target).and_then(|slot| slots.get(&slot)) {
                survey.stubs.insert(target, *function);
            }
        }
        survey.called.retain(|target| !survey.stubs.contains_key(target));
        survey
    }

    fn add(&mut self, memory: &[u8], range: &Range<u64>, slots: &HashMap<u64, Slot>) {
        // Where the function last took an address of its own, and last put a descriptor's in `%rax`.
        let (mut own_address, mut descriptor) = (None, None);
        let mut factory = iced_x86::InstructionInfoFactory::new();
        for instruction in instructions(memory, range) {
            let here = instruction.ip();
            if let Some(start) = descriptor {
                if is_descriptor_call(&instruction) {
                    self.descriptor_calls.push(here);
                }
                let effects = crate::x86::registers::Effects::of(&instruction, &mut factory);
                let goes_on = instruction.flow_control() == FlowControl::Next && here - start < DESCRIPTOR_REACH;
                descriptor = descriptor.filter(|_| goes_on && !effects.writes.has(Register::RAX));
            }
            if instruction.code() == Code::Jmp_rm64 && instruction.op0_kind() == OpKind::Memory {
                self.loaded_jumps.push(here);
            }
            if instruction.is_call_near() || instruction.is_call_near_indirect() {
                self.return_addresses.push(instruction.next_ip());
            }
            match instruction.code() {
                Code::Call_rel32_64 => self.called.push(instruction.near_branch64()),
                Code::Jmp_rm64 if instruction.op0_kind() == OpKind::Register => self.dispatches.push(here),
                Code::Mov_r64_imm64 => {
                    let sum = own_address.map(|it: u64| it.wrapping_add(instruction.immediate64()));
                    self.is_large_model |= sum.is_some_and(|it| (range.end..memory.len() as u64).contains(&it));
                }
                _ if instruction.op0_kind() == OpKind::NearBranch64 => self.jumps.push(Jump {
                    from: here,
                    to: instruction.near_branch64(),
                    is_conditional: instruction.flow_control() != FlowControl::UnconditionalBranch,
                }),
                Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => {
                    let address = instruction.ip_rel_memory_address();
                    self.taken.push((here, address));
                    own_address = own_address.or((address == here).then_some(address));
                    if instruction.op0_register() == Register::RAX
                        && matches!(slots.get(&address), Some(Slot::Descriptor))
                    {
                        descriptor = Some(here);
                    }
                }
                _ if instruction.is_ip_rel_memory_operand() => self.accessed.push(instruction.ip_rel_memory_address()),
                _ => {}
            }
        }
    }
}

fn is_descriptor_call(instruction: &Instruction) -> bool {
    instruction.code() == Code::Call_rm64
        && instruction.memory_base() == Register::RAX
        && instruction.memory_index() == Register::None
        && instruction.memory_displacement64() == 0
}

/// The word that the code at this address does nothing but jump through, as a PLT entry does.
fn stub_slot(memory: &[u8], address: u64) -> Option<u64> {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const BND: [u8; 1] = [0xf2];
    let code = memory.get(address as usize..)?;
    let code = code.strip_prefix(&ENDBR64).unwrap_or(code);
    let [0xff, 0x25, a, b, c, d, rest @ ..] = code.strip_prefix(&BND).unwrap_or(code) else { return None };
    Some(((memory.len() - rest.len()) as u64).wrapping_add_signed(i32::from_le_bytes([*a, *b, *c, *d]).into()))
}
