//! Segment matching: checks that trap, with the address, where sandboxing would only contain.
//!
//! `%rsp` is always in the domain, so its upper half is the segment identifier to compare with.

use anyhow::Result;
use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};
use sfi_verifier::Mode;

use super::emitter::{memory_at, memory_of, with_memory_of};
use super::tally::Guard;
use super::{SectionGuard, Trap, trap};
use crate::analyse::anchors::Anchors;
use crate::x86::accesses::{is_hint, is_masked, mask_in_vector, may_access_nothing};
use crate::x86::assembler::{Destination, Jump, Label};
use crate::x86::operation::Operation;
use crate::x86::registers::{Registers, part};
use crate::x86::runtime::Runtime;
use crate::x86::slots::Slot;

const MASK_SLOT: u32 = 64;

impl SectionGuard<'_> {
    pub(super) fn needs_check(&self, operation: &Operation) -> bool {
        // A borrowed register is not the one that the analysis saw.
        let is_covered = |anchors: &Anchors| {
            !self.out.is_lent(operation.instruction.memory_base()) && anchors.cover(self.id, operation)
        };
        self.is_pointer_access(operation) && self.anchors.is_some_and(|anchors| !is_covered(anchors))
    }

    pub(super) fn match_access(&mut self, operation: &Operation) -> Result<()> {
        let instruction = &operation.instruction;
        if is_hint(instruction) {
            return Ok(());
        }
        let access = Trap::of_access(instruction);
        let is_plain = !is_masked(instruction) && !instruction.memory_index().is_vector_register();
        if is_plain && self.live_before().meets(Registers::FLAGS) && !self.out.is_lent(Register::RCX) {
            return self.match_without_flags(operation, access);
        }
        self.keeping_flags(|this| {
            if instruction.memory_index().is_vector_register() {
                return this.match_lanes(operation, access);
            }
            let skip = this.skip_if_masked_off(instruction)?;
            this.match_address(operation, access, this.live_before())?;
            this.out.code.bind(skip);
            Ok(())
        })
    }

    /// Saving and restoring the flags would put a dozen cycles in every chain of carries.
    fn match_without_flags(&mut self, operation: &Operation, access: Trap) -> Result<()> {
        let (live, loans) = (self.live_before(), self.out.loan_count());
        let address = self.out.borrow_among(live, |register| register != Register::RCX)?;
        self.out.put(with_memory_of(Code::Lea_r64_m, address, operation)?)?;
        self.out.take(Register::RCX, live.has(Register::RCX))?;
        // The distance from the base, whose upper half must be zero.
        self.out.load(Code::Mov_r64_rm64, Register::RCX, Runtime::Base.reference())?;
        self.out.put(Instruction::with1(Code::Not_rm64, Register::RCX)?)?;
        let distance = MemoryOperand::with_base_index_scale_displ_size(address, Register::RCX, 1, 1, 1);
        self.out.memory(Code::Lea_r64_m, Register::RCX, distance)?;
        self.out.put(Instruction::with1(Code::Bswap_r64, Register::RCX)?)?;
        self.out.zero_extend(Register::RCX, Register::RCX)?;
        let passed = self.out.code.new_label();
        self.out.code.jump(Jump::IF_RCX_ZERO, Destination::Label(passed));
        self.count(Guard::Match);
        self.out.put(trap(access, memory_at(address))?)?;
        self.out.code.bind(passed);
        self.out.repay_down_to(loans)
    }

    /// For a string instruction or a masked store. The caller has seen to the flags.
    pub(super) fn match_pointers(&mut self, instruction: &Instruction, pointers: &[(Register, Trap)]) -> Result<()> {
        let skip = self.skip_if_masked_off(instruction)?;
        for &(pointer, access) in pointers {
            let address = Instruction::with2(Code::Lea_r64_m, pointer, memory_at(pointer))?;
            self.match_address(&address.into(), access, self.live_before())?;
        }
        self.out.code.bind(skip);
        Ok(())
    }

    /// Checks an indirect branch's operand and then its target, all 64 bits of it.
    pub(super) fn match_target(&mut self, branch: &Operation) -> Result<()> {
        if self.policy.mode != Mode::Match {
            return Ok(());
        }
        self.keeping_flags(|this| {
            let live = this.live_before();
            let mut target = branch.instruction.op0_register();
            if branch.instruction.op0_kind() == OpKind::Memory {
                target = this.out.borrow(live)?;
                let load = this.target_load(branch, target)?;
                if this.needs_check(&load) {
                    this.match_address(&load, Trap::Read, live)?;
                }
                let load = this.sandboxed(load)?;
                this.out.put(load)?;
            }
            let address = Instruction::with2(Code::Lea_r64_m, target, memory_at(target))?;
            this.match_address(&address.into(), Trap::Branch, live)?;
            this.out.repay_all()
        })
    }

    /// Needs only one register, as the trap can load the address again.
    pub(super) fn match_return_address(&mut self) -> Result<()> {
        if self.policy.mode != Mode::Match {
            return Ok(());
        }
        self.count(Guard::Match);
        self.keeping_flags(|this| {
            let scratch = this.out.borrow(this.live_before())?;
            let load = Instruction::with2(Code::Mov_r64_rm64, scratch, memory_at(Register::RSP))?;
            let stub = this.cold_trap(vec![load.into(), trap(Trap::Branch, memory_at(scratch))?.into()]);
            this.out.put(load)?;
            this.jump_if_foreign(scratch, stub)?;
            this.out.repay_all()
        })
    }

    fn keeping_flags(&mut self, check: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if !self.live_before().meets(Registers::FLAGS) {
            return check(self);
        }
        self.out.save_flags()?;
        check(self)?;
        self.out.restore_flags()
    }

    /// Traps unless the address of the memory operand is in the domain. Changes the flags.
    ///
    /// The loader goes on past the trap of an access to a shared region, whose pointers may be another domain's.
    pub(super) fn match_address(&mut self, operation: &Operation, cause: Trap, live: Registers) -> Result<()> {
        let loans = self.out.loan_count();
        let scratch = self.out.borrow(live)?;
        let report = self.report(operation, cause)?;
        let passed = self.out.code.new_label();
        let stub = match cause {
            Trap::Read | Trap::Write => self.cold_alternative(vec![report], passed),
            _ => self.cold_trap(vec![report]),
        };
        self.jump_if_outside(operation, scratch, stub)?;
        self.out.code.bind(passed);
        self.out.repay_down_to(loans)
    }

    pub(super) fn report(&mut self, operation: &Operation, cause: Trap) -> Result<Operation> {
        self.count(Guard::Match);
        let instruction = trap(cause, memory_of(&operation.instruction))?;
        Ok(Operation { instruction, displacement: operation.displacement, immediate: None })
    }

    pub(super) fn jump_if_outside(
        &mut self,
        operation: &Operation,
        scratch: Register,
        miss: Destination,
    ) -> Result<()> {
        self.out.put(with_memory_of(Code::Lea_r64_m, scratch, operation)?)?;
        self.jump_if_foreign(scratch, miss)
    }

    /// Destroys the address.
    fn jump_if_foreign(&mut self, scratch: Register, miss: Destination) -> Result<()> {
        self.out.registers(Code::Xor_r64_rm64, scratch, Register::RSP)?;
        self.out.immediate(Code::Shr_rm64_imm8, scratch, 32)?;
        self.out.code.jump(Jump::IF_NOT_ZERO, miss);
        Ok(())
    }

    /// Whether the check will come directly before the access. The verifier then needs no mask.
    pub(super) fn is_check_enough(&self, operation: &Operation) -> bool {
        let instruction = &operation.instruction;
        let is_wide = |register: Register| register.is_gpr64() || register == Register::None;
        !self.live_before().meets(Registers::FLAGS)
            && instruction.memory_base().is_gpr64()
            && is_wide(instruction.memory_index())
            && operation.displacement.is_none()
            && instruction.mnemonic() != Mnemonic::Pop
            && !may_access_nothing(instruction)
    }

    /// Jumps to the returned label if the instruction's mask is empty, as it then accesses nothing.
    fn skip_if_masked_off(&mut self, instruction: &Instruction) -> Result<Label> {
        let skip = self.out.code.new_label();
        let loans = self.out.loan_count();
        if !is_masked(instruction) {
            return Ok(skip);
        }
        let bits = self.out.borrow(self.live_before())?;
        if let Some((narrow, wide, operand)) = mask_in_vector(instruction) {
            let mask = instruction.op_register(operand);
            self.out.registers(if mask.is_ymm() { wide } else { narrow }, part(bits, 4), mask)?;
            self.out.registers(Code::Test_rm32_r32, part(bits, 4), part(bits, 4))?;
        } else {
            // Bits past the last lane do not count. Only instructions from AVX512BW on have more than 16.
            let memory = instruction.memory_size();
            let lanes = if instruction.is_broadcast() { 16 } else { memory.element_count().max(1) };
            let (code, size) = if lanes > 16 { (Code::VEX_Kmovq_r64_kr, 8) } else { (Code::VEX_Kmovw_r32_kr, 4) };
            self.out.registers(code, part(bits, size), instruction.op_mask())?;
            self.out.immediate(Code::Shl_rm64_imm8, bits, 64 - lanes.min(64) as i32)?;
            self.out.registers(Code::Test_rm64_r64, bits, bits)?;
        }
        self.out.repay_down_to(loans)?;
        self.out.code.jump(Jump::IF_ZERO, Destination::Label(skip));
        Ok(skip)
    }

    /// Checks each lane of a gather or scatter that its mask lets through.
    fn match_lanes(&mut self, operation: &Operation, access: Trap) -> Result<()> {
        let instruction = &operation.instruction;
        let indexes = instruction.memory_index();
        let index_size = if instruction.is_vsib64() { 8 } else { 4 };
        let element_size = instruction.memory_size().size();
        let data = instruction.op_register(if instruction.op0_kind() == OpKind::Memory { 1 } else { 0 });
        let lanes = (indexes.size() / index_size).min(data.size() / element_size);

        let (live, loans) = (self.live_before(), self.out.loan_count());
        let index = self.out.borrow(live)?;
        self.store_vector(0, indexes)?;
        if !instruction.has_op_mask() {
            self.store_vector(MASK_SLOT, instruction.op2_register())?;
        }
        for lane in 0..lanes {
            if instruction.has_op_mask() {
                self.out.registers(Code::VEX_Kmovw_r32_kr, part(index, 4), instruction.op_mask())?;
                self.out.immediate(Code::Test_rm32_imm32, part(index, 4), 1 << lane)?;
            } else {
                let sign = Slot::Vector(MASK_SLOT + ((lane + 1) * element_size - 1) as u32);
                self.out.with_slot(sign, |memory| Instruction::with2(Code::Test_rm8_imm8, memory, 0x80))?;
            }
            let skip = self.out.code.new_label();
            self.out.code.jump(Jump::IF_ZERO, Destination::Label(skip));
            let load = if index_size == 8 { Code::Mov_r64_rm64 } else { Code::Movsxd_r64_rm32 };
            self.out.fetch(load, index, Slot::Vector((lane * index_size) as u32))?;
            let address =
                Instruction::with2(Code::Lea_r64_m, index, MemoryOperand { index, ..memory_of(instruction) })?;
            self.match_address(&Operation { instruction: address, ..*operation }, access, live)?;
            self.out.code.bind(skip);
        }
        self.out.repay_down_to(loans)
    }

    fn store_vector(&mut self, offset: u32, vector: Register) -> Result<()> {
        let code = match (vector.size(), vector.number() < 16) {
            (16, true) => Code::VEX_Vmovups_xmmm128_xmm,
            (32, true) => Code::VEX_Vmovups_ymmm256_ymm,
            (16, false) => Code::EVEX_Vmovups_xmmm128_k1z_xmm,
            (32, false) => Code::EVEX_Vmovups_ymmm256_k1z_ymm,
            _ => Code::EVEX_Vmovups_zmmm512_k1z_zmm,
        };
        self.out.store(code, Slot::Vector(offset), vector)
    }
}
