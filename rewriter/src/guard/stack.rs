//! Guards on writes of the stack pointer.

use anyhow::Result;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use sfi_verifier::Mode;
use sfi_verifier::layout::{BASE_SLOT, STACK_LIMIT_SLOT, STACK_REACH};

use super::emitter::memory_at;
use super::memory::{has_implicit_pointer, is_near_stack_pointer};
use super::tally::Guard;
use super::{SectionGuard, Trap};
use crate::lift::{Flow, Node, NodeId, Role};
use crate::x86::assembler::Jump;
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::{Registers, part};
use crate::x86::runtime::Runtime;

/// How far to look for an access that makes a probe needless.
const TOUCH_DISTANCE: usize = 64;

/// Whether it writes `%rsp` as an operand, and not just by pushing or popping.
pub fn writes_stack_pointer(node: &Node) -> bool {
    let instruction = &node.operation.instruction;
    match instruction.mnemonic() {
        Mnemonic::Pop => instruction.op0_register() == Register::RSP,
        _ => node.effects.writes.has(Register::RSP) && !instruction.is_stack_instruction(),
    }
}

impl SectionGuard<'_> {
    pub(super) fn stack_pointer_write(&mut self, mut operation: Operation) -> Result<()> {
        if is_small_adjustment(&operation) {
            self.out.put(operation)?;
            self.out.mark_done();
            let Some(touch) = self.next_touch() else { return self.probe() };
            self.unbranched_until = touch;
            return Ok(());
        }
        let instruction = &mut operation.instruction;
        if instruction.mnemonic() == Mnemonic::Pop {
            *instruction = Instruction::with2(Code::Mov_r64_rm64, Register::RSP, memory_at(Register::RSP))?;
        }
        let is_copy = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64 | Code::Lea_r64_m);
        let value = self.out.borrow(self.live_throughout())?;
        if is_copy && instruction.op1_kind() == OpKind::Register {
            return self.set_stack_pointer(value, instruction.op1_register(), self.live_after());
        }
        // Do the same to a copy, so that %rsp itself is never wrong.
        if !is_copy {
            self.out.registers(Code::Mov_r64_rm64, value, Register::RSP)?;
        }
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            if instruction.op_kind(operand) == OpKind::Register && register.full_register() == Register::RSP {
                instruction.set_op_register(operand, part(value, register.size()));
            }
        }
        self.access(operation)?;
        self.set_stack_pointer(value, value, self.live_after())
    }

    /// Confines `source` in the borrowed register `scratch`, moves it to `%rsp`, and ends all loans.
    pub(super) fn set_stack_pointer(&mut self, scratch: Register, source: Register, live: Registers) -> Result<()> {
        self.count(Guard::StackPointer);
        let keeps_flags = live.meets(Registers::FLAGS);
        if keeps_flags {
            self.out.save_flags()?;
        }
        if self.policy.mode == Mode::Match {
            let address = Instruction::with2(Code::Lea_r64_m, scratch, memory_at(source))?;
            self.match_address(&address.into(), Trap::StackPointer, self.live_throughout())?;
        }
        let retry = self.out.code.new_label();
        self.out.zero_extend(scratch, source)?;
        if !self.policy.threads {
            let limit = Reference::relative(Target::Runtime(Runtime::Base), (STACK_LIMIT_SLOT - BASE_SLOT).into());
            self.out.load(Code::Cmp_r32_rm32, part(scratch, 4), limit)?;
            let miss = self.cold_request_for_other_stacks(retry);
            self.out.code.jump(Jump::IF_NOT_CARRY, miss);
        }
        self.out.add_base(scratch)?;
        self.out.registers(Code::Mov_r64_rm64, Register::RSP, scratch)?;
        self.out.mark_done();
        if keeps_flags {
            self.out.restore_flags()?;
        }
        self.out.repay_all()
    }

    /// Touches the stack, so that a stack pointer in a guard zone faults before it can go further.
    pub(super) fn probe(&mut self) -> Result<()> {
        self.count(Guard::Probe);
        let top = memory_at(Register::RSP);
        let live = self.live_after();
        // One byte, because a load wider than the last store to the slot would stall.
        if !live.meets(Registers::FLAGS) {
            return self.out.put(Instruction::with2(Code::Test_rm8_r8, top, Register::AL)?);
        }
        let register = self.out.borrow(live)?;
        self.out.memory(Code::Mov_r8_rm8, part(register, 1), top)?;
        self.out.repay_all()
    }

    /// The instruction that touches the stack, if one does before the next branch, guards included.
    fn next_touch(&self) -> Option<NodeId> {
        let is_matching = self.policy.mode == Mode::Match;
        for id in (self.id + 1..self.section.nodes.end).take(TOUCH_DISTANCE) {
            let node = &self.program[id];
            let (operation, instruction) = (&node.operation, &node.operation.instruction);
            let is_ordinary = matches!(node.role, Role::Original | Role::Replaced | Role::Padding)
                && !self.has_address_guard(id)
                && sfi_verifier::forms::is_allowed(instruction)
                && instruction.segment_prefix() != Register::GS
                && instruction.memory_base() != Register::EIP;
            if self.program[id - 1].next() != Some(id) || !is_ordinary || writes_stack_pointer(node) {
                return None;
            }
            match node.flow {
                Flow::Return => return Some(id),
                Flow::Call if self.shortcuts.contains_key(&id) => return None,
                // A branch that leaves its section becomes a trap.
                Flow::Call => return (node.target().is_some() || self.section.doubt.is_none()).then_some(id),
                Flow::Next => {}
                _ => return None,
            }
            if has_implicit_pointer(instruction) || is_matching && !self.needs_no_guard(operation) {
                return None;
            }
            if !operation.is_linked() && (instruction.is_stack_instruction() || is_touch(operation)) {
                return Some(id);
            }
        }
        None
    }
}

fn is_touch(operation: &Operation) -> bool {
    matches!(operation.instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Test | Mnemonic::Cmp)
        && is_near_stack_pointer(operation)
}

fn is_small_adjustment(operation: &Operation) -> bool {
    let instruction = &operation.instruction;
    let constant = instruction.try_immediate(1).ok().map(|value| value as i64);
    let small = constant.filter(|value| value.unsigned_abs() < STACK_REACH.into());
    instruction.op0_register() == Register::RSP
        && !operation.is_linked()
        && match instruction.mnemonic() {
            Mnemonic::Add | Mnemonic::Sub => small.is_some(),
            Mnemonic::And => small.is_some_and(|mask| mask < 0),
            Mnemonic::Lea => is_near_stack_pointer(operation),
            _ => false,
        }
}
