//! Guards on loads and stores.

use anyhow::Result;
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};
use sfi_verifier::forms::{self, MemoryUse};
use sfi_verifier::layout::STACK_REACH;
use sfi_verifier::{Mode, Protect};

use super::tally::Guard;
use super::{SectionGuard, Trap, plain};
use crate::x86::assembler::{Destination, Jump};
use crate::x86::operation::Operation;
use crate::x86::registers::{Registers, is_repeated, part};

impl SectionGuard<'_> {
    /// Writes an instruction that is no branch, guarded. It may leave registers on loan.
    pub(super) fn access(&mut self, operation: Operation) -> Result<()> {
        let Some(operation) = self.position_independent(operation, self.live_throughout())? else { return Ok(()) };
        if self.needs_check(&operation) {
            if let Some(scratch) = self.out.dead(self.live_before()).filter(|_| self.is_check_enough(&operation)) {
                let report = self.report(&operation, Trap::of_access(&operation.instruction))?;
                return self.checked_access(operation, scratch, Some(report));
            }
            self.match_access(&operation)?;
        }
        let operation = self.sandboxed(operation)?;
        self.out.put(operation)?;
        self.out.mark_done();
        Ok(())
    }

    /// Keeps the operand as it is, after a check. A stray address goes to `report`, then to a masked copy.
    pub(super) fn checked_access(
        &mut self,
        operation: Operation,
        scratch: Register,
        report: Option<Operation>,
    ) -> Result<()> {
        let loans = self.out.loan_count();
        self.out.take(scratch, false)?;
        let after = self.out.code.new_label();
        let masked = self.masked(operation)?;
        let stub = self.cold_alternative(report.into_iter().chain([masked]).collect(), after);
        self.jump_if_outside(&operation, scratch, stub)?;
        self.out.put(operation)?;
        self.out.code.bind(after);
        self.out.mark_done();
        self.out.repay_down_to(loans)
    }

    fn count_access(&mut self, instruction: &Instruction) {
        self.count(if forms::memory_use(instruction) == MemoryUse::Read { Guard::Load } else { Guard::Store });
    }

    pub(super) fn is_pointer_access(&self, operation: &Operation) -> bool {
        !self.needs_no_guard(operation) && operation.instruction.segment_prefix() != Register::FS
    }

    pub(super) fn needs_no_guard(&self, operation: &Operation) -> bool {
        let instruction = &operation.instruction;
        match forms::memory_use(instruction) {
            MemoryUse::NotAccessed => true,
            _ if instruction.segment_prefix() == Register::FS => false,
            MemoryUse::Read if self.policy.protect == Protect::Writes => true,
            _ => instruction.is_ip_rel_memory_operand() || is_near_stack_pointer(operation),
        }
    }

    pub(super) fn sandboxed(&mut self, operation: Operation) -> Result<Operation> {
        if self.needs_no_guard(&operation) { Ok(operation) } else { self.masked(operation) }
    }

    /// `disp(base,index)` becomes `%gs:disp(base32,index32)`.
    pub(super) fn masked(&mut self, mut operation: Operation) -> Result<Operation> {
        if operation.instruction.segment_prefix() == Register::FS {
            operation = self.without_thread_segment(operation)?;
            if operation.instruction.segment_prefix() != Register::GS {
                return Ok(operation);
            }
        } else {
            self.count_access(&operation.instruction);
        }
        let instruction = &mut operation.instruction;
        let displacement = instruction.memory_displacement32();
        let narrow = |register: Register| if register.is_gpr64() { part(register, 4) } else { register };
        let size = match instruction.memory_displ_size() {
            _ if instruction.memory_base() == Register::None || operation.displacement.is_some() => 4,
            0 if displacement == 0 => 0,
            // The encoder takes the longer form if the shorter does not fit.
            _ => 1,
        };
        instruction.set_memory_base(narrow(instruction.memory_base()));
        instruction.set_memory_index(narrow(instruction.memory_index()));
        instruction.set_memory_displacement64(displacement.into());
        instruction.set_memory_displ_size(size);
        instruction.set_segment_prefix(Register::GS);
        Ok(operation)
    }

    /// String instructions ignore `%gs` for their destination, so their pointers are confined in place.
    pub(super) fn implicit_pointers(&mut self) -> Result<()> {
        let original = &self.node().operation.instruction;
        let is_narrow = |kind| matches!(kind, OpKind::MemorySegESI | OpKind::MemorySegEDI | OpKind::MemoryESEDI);
        let is_thread_local = original.segment_prefix() == Register::FS;
        if is_thread_local && !original.is_string_instruction() || original.op_kinds().any(is_narrow) {
            return self.forbid();
        }
        if !is_thread_local || !original.op_kinds().any(|kind| kind == OpKind::MemorySegRSI) {
            return self.with_confined_pointers();
        }
        // %rsi counts from the thread pointer, before and after.
        let thread = self.out.borrow(self.live_throughout())?;
        let sum = MemoryOperand::with_base_index(Register::RSI, thread);
        self.read_thread_pointer(thread)?;
        self.out.memory(Code::Lea_r64_m, Register::RSI, sum)?;
        self.with_confined_pointers()?;
        self.out.put(Instruction::with1(Code::Not_rm64, thread)?)?;
        self.out.memory(Code::Lea_r64_m, Register::RSI, MemoryOperand { displacement: 1, displ_size: 1, ..sum })?;
        self.out.repay_all()
    }

    fn with_confined_pointers(&mut self) -> Result<()> {
        let loans = self.out.loan_count();
        let mut instruction = plain(self.node().operation).instruction;
        let compares = instruction.rflags_modified() != 0;
        if is_repeated(&instruction) && !compares {
            instruction.set_has_repne_prefix(false);
            instruction.set_has_rep_prefix(true);
        }
        let mut pointers = Vec::new();
        for (register, kinds) in
            [(Register::RSI, [OpKind::MemorySegRSI; 2]), (Register::RDI, [OpKind::MemoryESRDI, OpKind::MemorySegRDI])]
        {
            let access = if register == Register::RDI && !compares { Trap::Write } else { Trap::Read };
            let is_guarded = matches!(access, Trap::Write) || self.policy.protect == Protect::All;
            if is_guarded && instruction.op_kinds().any(|kind| kinds.contains(&kind)) {
                pointers.push((register, access));
            }
        }
        if pointers.is_empty() {
            return self.out.put(instruction);
        }

        self.count(Guard::String);
        let skip = self.out.code.new_label();
        if is_repeated(&instruction) {
            // With a zero count the pointers may be anything, and must come out the same.
            self.out.code.jump(Jump::IF_RCX_ZERO, Destination::Label(skip));
        } else if !instruction.is_string_instruction() {
            // So may that of a masked store, which never changes it.
            self.out.take(Register::RDI, self.live_after().has(Register::RDI))?;
        }
        let keeps_flags = !compares && self.live_after().meets(Registers::FLAGS);
        if keeps_flags {
            self.out.save_flags()?;
        }
        if self.policy.mode == Mode::Match {
            self.match_pointers(&instruction, &pointers)?;
        }
        for &(register, _) in &pointers {
            self.out.zero_extend(register, register)?;
            self.out.add_base(register)?;
        }
        self.out.put(instruction)?;
        if keeps_flags {
            self.out.restore_flags()?;
        }
        self.out.repay_down_to(loans)?;
        self.out.code.bind(skip);
        Ok(())
    }
}

pub fn is_near_stack_pointer(operation: &Operation) -> bool {
    let instruction = &operation.instruction;
    instruction.memory_base() == Register::RSP
        && instruction.memory_index() == Register::None
        && instruction.segment_prefix() != Register::FS
        && operation.displacement.is_none()
        && (instruction.memory_displacement64() as i64).unsigned_abs() < STACK_REACH.into()
}

pub fn has_implicit_pointer(instruction: &Instruction) -> bool {
    instruction.is_string_instruction() || matches!(instruction.op0_kind(), OpKind::MemorySegRDI | OpKind::MemorySegEDI)
}
