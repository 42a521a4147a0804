//! Operands on `%fs`, which is the host's. The module's own thread pointer is fixed, or in a private word.

use anyhow::{Result, ensure};
use iced_x86::{Code, Instruction, MemoryOperand, Register};
use sfi_verifier::layout::{BASE_SLOT, STACK_REACH, THREAD_POINTER, private};

use super::SectionGuard;
use super::emitter::{from_rip, memory_at};
use super::tally::Guard;
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::{Registers, has_high_byte};
use crate::x86::runtime::Runtime;
use crate::x86::slots::private_word;

impl SectionGuard<'_> {
    /// The result is on `%gs` if it is still to be masked. It may leave a register on loan.
    pub(super) fn without_thread_segment(&mut self, operation: Operation) -> Result<Operation> {
        let instruction = &operation.instruction;
        ensure!(!instruction.is_ip_rel_memory_operand(), "a %fs operand relative to %rip");
        self.count(Guard::ThreadLocal);
        if self.policy.threads { self.in_own_thread(operation) } else { Ok(in_first_thread(operation)) }
    }

    fn in_own_thread(&mut self, mut operation: Operation) -> Result<Operation> {
        let is_first_word = fixed_offset(&operation) == Some(0);
        let instruction = &mut operation.instruction;
        let own_pointer = private_word(private::THREAD_POINTER);
        if instruction.code() == Code::Mov_r64_rm64 && is_first_word {
            return Ok(Instruction::with2(Code::Mov_r64_rm64, instruction.op0_register(), own_pointer)?.into());
        }
        let destination = instruction.op0_register().full_register();
        let is_free = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_r32_rm32)
            && !Registers::in_address(instruction).has(destination);
        let pointer = match (is_free, has_high_byte(instruction)) {
            (true, _) => destination,
            (_, is_legacy) => self.out.borrow_among(self.live_throughout(), |it| !is_legacy || it < Register::R8)?,
        };
        self.out.memory(Code::Mov_r64_rm64, pointer, own_pointer)?;
        let base = instruction.memory_base().full_register();
        if base != Register::None && base != Register::RSP && instruction.memory_index() == Register::None {
            instruction.set_memory_index(base);
            instruction.set_memory_index_scale(1);
        } else if base != Register::None {
            self.out.memory(Code::Lea_r64_m, pointer, MemoryOperand::with_base_index(base, pointer))?;
        }
        instruction.set_memory_base(pointer);
        instruction.set_segment_prefix(Register::GS);
        Ok(operation)
    }

    /// `%rax = thread pointer + %rdi`.
    pub(super) fn thread_local_address(&mut self) -> Result<()> {
        self.read_thread_pointer(Register::RAX)?;
        self.out.memory(Code::Lea_r64_m, Register::RAX, MemoryOperand::with_base_index(Register::RAX, Register::RDI))
    }

    /// The ABI has the thread block begin with its own address.
    pub(super) fn read_thread_pointer(&mut self, register: Register) -> Result<()> {
        let first_word = MemoryOperand { segment_prefix: Register::FS, ..memory_at(Register::None) };
        let load = self.sandboxed(Instruction::with2(Code::Mov_r64_rm64, register, first_word)?.into())?;
        self.out.put(load)
    }
}

fn fixed_offset(operation: &Operation) -> Option<u32> {
    let instruction = &operation.instruction;
    let has_registers = instruction.memory_base() != Register::None || instruction.memory_index() != Register::None;
    (!has_registers && !operation.is_linked()).then(|| instruction.memory_displacement32())
}

fn in_first_thread(mut operation: Operation) -> Operation {
    let near = fixed_offset(&operation).filter(|&offset| (offset as i32).unsigned_abs() < STACK_REACH);
    let instruction = &mut operation.instruction;
    // The block does not move, so it is at a known distance from the code.
    if let Some(offset) = near {
        let distance = i64::from(offset.wrapping_add(THREAD_POINTER) - BASE_SLOT);
        instruction.set_segment_prefix(Register::None);
        instruction.set_memory_base(Register::RIP);
        instruction.set_memory_index_scale(1);
        instruction.set_memory_displ_size(8);
        return from_rip(*instruction, Reference::relative(Target::Runtime(Runtime::Base), distance));
    }
    match &mut operation.displacement {
        Some(reference) => reference.addend = reference.addend.wrapping_add(THREAD_POINTER.into()),
        None => instruction
            .set_memory_displacement64(instruction.memory_displacement32().wrapping_add(THREAD_POINTER).into()),
    }
    instruction.set_segment_prefix(Register::GS);
    operation
}
