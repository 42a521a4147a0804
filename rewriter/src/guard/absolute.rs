//! Makes code position-independent that was not built so. A domain is never in the low 4 GiB, so no
//! address fits a 32-bit field.

use anyhow::{Result, bail};
use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};
use object::elf;

use super::SectionGuard;
use super::emitter::with_memory_of;
use super::tally::Guard;
use crate::elf::field_size;
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::{Registers, has_high_byte, part};

impl SectionGuard<'_> {
    /// Replaces the fields that hold an address, or depend on where they are, by registers.
    /// Returns what is left of the instruction to write.
    pub(super) fn position_independent(
        &mut self,
        mut operation: Operation,
        live: Registers,
    ) -> Result<Option<Operation>> {
        use_modrm_form(&mut operation.instruction);
        let instruction = operation.instruction;
        operation = self.without_absolute_displacement(operation, live, None)?;
        if let Some(reference) = operation.immediate.filter(|it| it.depends_on_placement()) {
            self.count(Guard::AbsoluteAddress);
            let Some((code, size)) = register_form(&instruction) else {
                bail!("`{instruction}` has an address as its immediate; build it with -fPIC");
            };
            operation.immediate = None;
            // The whole address is wanted even in `mov $sym,%edi`: the code counts on it fitting.
            let destination = instruction.op0_register().full_register();
            if instruction.mnemonic() == Mnemonic::Mov && destination.is_gpr64() && destination != Register::RSP {
                self.materialise(destination, reference)?;
                return Ok(None);
            }
            let value = self.out.borrow(live)?;
            self.materialise(value, reference)?;
            if instruction.mnemonic() == Mnemonic::Imul {
                // The form with a register has only two operands, so the other factor goes to the destination first.
                let product = instruction.op0_register();
                let load = if size == 8 { Code::Mov_r64_rm64 } else { Code::Mov_r32_rm32 };
                self.access(match instruction.op1_kind() {
                    OpKind::Memory => with_memory_of(load, product, &operation)?,
                    _ => Instruction::with2(load, product, instruction.op1_register())?.into(),
                })?;
                return Ok(Some(Instruction::with2(code, product, part(value, size))?.into()));
            }
            let last = instruction.op_count() - 1;
            operation.instruction.set_code(code);
            operation.instruction.set_op_kind(last, OpKind::Register);
            operation.instruction.set_op_register(last, part(value, size));
        }
        Ok(Some(operation))
    }

    /// `free` is a register to use, if the caller has one.
    pub(super) fn without_absolute_displacement(
        &mut self,
        mut operation: Operation,
        live: Registers,
        free: Option<Register>,
    ) -> Result<Operation> {
        // `sfi-link` copies such a field from the kept bytes, so it needs no register.
        let is_wide = |register: Register| !register.is_gpr32();
        let has_wide_address =
            is_wide(operation.instruction.memory_base()) && is_wide(operation.instruction.memory_index());
        let is_copied = |it: &Reference| {
            matches!(it.target, Target::OriginalField(_)) && has_wide_address && field_size(it.r_type) == Some(4)
        };
        let Some(reference) = operation.displacement.take_if(|it| it.depends_on_placement() && !is_copied(it)) else {
            return Ok(operation);
        };
        self.count(Guard::AbsoluteAddress);
        let instruction = &mut operation.instruction;
        let base = instruction.memory_base();
        let has_high_byte = has_high_byte(instruction);
        let address = match free {
            Some(register) => register,
            None => self.out.borrow_among(live, |register| !has_high_byte || register < Register::R8)?,
        };
        self.materialise(address, reference)?;
        if base.is_gpr32() || instruction.memory_index().is_gpr32() {
            self.add_narrow_registers(instruction, address, live)?;
        } else if base != Register::None {
            self.out.memory(Code::Lea_r64_m, address, MemoryOperand::with_base_index(base, address))?;
        }
        instruction.set_memory_base(address);
        instruction.set_memory_displacement64(0);
        instruction.set_memory_displ_size(0);
        Ok(operation)
    }

    /// Moves the operand's 32-bit registers into `address`. Their sum wraps, and is a distance from it either way.
    fn add_narrow_registers(
        &mut self,
        instruction: &mut Instruction,
        address: Register,
        live: Registers,
    ) -> Result<()> {
        let mut sum = MemoryOperand::with_base(instruction.memory_base());
        if instruction.memory_index().is_gpr32() {
            (sum.index, sum.scale) = (instruction.memory_index(), instruction.memory_index_scale());
            sum.displ_size = if sum.base == Register::None { 4 } else { 0 };
            instruction.set_memory_index(Register::None);
            instruction.set_memory_index_scale(1);
        }
        let loans = self.out.loan_count();
        let distance = self.out.borrow_among(live, |register| register != address)?;
        self.out.memory(Code::Lea_r32_m, part(distance, 4), sum)?;
        self.out.registers(Code::Movsxd_r64_rm32, distance, part(distance, 4))?;
        self.out.memory(Code::Lea_r64_m, address, MemoryOperand::with_base_index(distance, address))?;
        self.out.repay_down_to(loans)
    }

    fn materialise(&mut self, register: Register, reference: Reference) -> Result<()> {
        match reference.target {
            Target::OriginalField(section) => {
                let is_wide = field_size(reference.r_type) == Some(8);
                let code = if is_wide { Code::Mov_r64_rm64 } else { Code::Movsxd_r64_rm32 };
                self.out.load(code, register, Reference::relative(Target::Symbol(section), reference.addend))
            }
            Target::Symbol(symbol) if self.object[symbol].section.is_none() => {
                // It may turn out to be absolute, or weak and missing. The linker relaxes the rest.
                let entry = Reference { r_type: elf::R_X86_64_REX_GOTPCRELX, addend: 0, ..reference };
                self.out.load(Code::Mov_r64_rm64, register, entry)?;
                if reference.addend == 0 {
                    return Ok(());
                }
                self.out.memory(Code::Lea_r64_m, register, MemoryOperand::with_base_displ(register, reference.addend))
            }
            target => self.out.load(Code::Lea_r64_m, register, Reference::relative(target, reference.addend)),
        }
    }
}

/// The accumulator's own `mov` forms can take no register in their address.
fn use_modrm_form(instruction: &mut Instruction) {
    instruction.set_code(match instruction.code() {
        Code::Mov_AL_moffs8 => Code::Mov_r8_rm8,
        Code::Mov_AX_moffs16 => Code::Mov_r16_rm16,
        Code::Mov_EAX_moffs32 => Code::Mov_r32_rm32,
        Code::Mov_RAX_moffs64 => Code::Mov_r64_rm64,
        Code::Mov_moffs8_AL => Code::Mov_rm8_r8,
        Code::Mov_moffs16_AX => Code::Mov_rm16_r16,
        Code::Mov_moffs32_EAX => Code::Mov_rm32_r32,
        Code::Mov_moffs64_RAX => Code::Mov_rm64_r64,
        other => other,
    });
}

/// The form that takes a register in place of the immediate, and that register's size.
fn register_form(instruction: &Instruction) -> Option<(Code, usize)> {
    let (narrow, wide) = match instruction.mnemonic() {
        Mnemonic::Push => return Some((Code::Push_r64, 8)),
        Mnemonic::Mov => (Code::Mov_rm32_r32, Code::Mov_rm64_r64),
        Mnemonic::Add => (Code::Add_rm32_r32, Code::Add_rm64_r64),
        Mnemonic::Adc => (Code::Adc_rm32_r32, Code::Adc_rm64_r64),
        Mnemonic::Sub => (Code::Sub_rm32_r32, Code::Sub_rm64_r64),
        Mnemonic::Sbb => (Code::Sbb_rm32_r32, Code::Sbb_rm64_r64),
        Mnemonic::And => (Code::And_rm32_r32, Code::And_rm64_r64),
        Mnemonic::Or => (Code::Or_rm32_r32, Code::Or_rm64_r64),
        Mnemonic::Xor => (Code::Xor_rm32_r32, Code::Xor_rm64_r64),
        Mnemonic::Imul => (Code::Imul_r32_rm32, Code::Imul_r64_rm64),
        Mnemonic::Cmp => (Code::Cmp_rm32_r32, Code::Cmp_rm64_r64),
        Mnemonic::Test => (Code::Test_rm32_r32, Code::Test_rm64_r64),
        _ => return None,
    };
    let size = match instruction.op0_kind() {
        OpKind::Register => instruction.op0_register().size(),
        _ => instruction.memory_size().size(),
    };
    Some(if size == 8 { (wide, 8) } else { (narrow, 4) })
}
