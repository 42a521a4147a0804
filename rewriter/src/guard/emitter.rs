//! Writes the instructions of one guard, and lends it registers and flags.

use anyhow::{Context, Result};
use iced_x86::{Code, IcedError, Instruction, MemoryOperand, Register};
use sfi_verifier::layout::BASE_SLOT;

use super::guarded::Hop;
use crate::x86::assembler::{Assembler, Position};
use crate::x86::operation::{Operation, Reference};
use crate::x86::registers::{Effects, Registers, part};
use crate::x86::runtime::Runtime;
use crate::x86::slots::Slot;

/// Caller-saved registers only: in a prologue, unwind tables may still say that the others hold a caller's values.
const LENDABLE: [Register; 9] = {
    use Register::*;
    [R11, R10, R9, R8, RCX, RSI, RDI, RDX, RAX]
};

/// Unwind tables often take the frame's address from %r11, %r10 or %rax, so those are saved last.
const SPILLABLE: [Register; 9] = {
    use Register::*;
    [R9, R8, RCX, RSI, RDI, RDX, R10, R11, RAX]
};

pub struct Emitter {
    pub code: Assembler,
    pub hops: Vec<Hop<Position>>,
    threads: bool,
    /// Each with whether it was saved.
    loans: Vec<(Register, bool)>,
    /// Not to be saved and lent, because the instruction in hand uses them.
    operands: Registers,
    done: Option<Position>,
    /// Whether the instruction in hand has borrowed any register.
    pub has_lent: bool,
}

impl Emitter {
    pub fn new(code: Assembler, threads: bool) -> Self {
        Self {
            code,
            hops: Vec::new(),
            threads,
            loans: Vec::new(),
            operands: Registers::NONE,
            done: None,
            has_lent: false,
        }
    }

    pub fn begin(&mut self, effects: Effects) {
        self.loans.clear();
        self.operands = effects.mentions();
        self.done = None;
        self.has_lent = false;
    }

    /// Notes that the original instruction has now had its effect.
    pub fn mark_done(&mut self) {
        self.done = Some(self.code.position());
    }

    pub fn done(&self) -> Position {
        self.done.unwrap_or(self.code.position())
    }

    pub fn put(&mut self, operation: impl Into<Operation>) -> Result<()> {
        self.code.operation(operation.into())
    }

    pub fn registers(&mut self, code: Code, first: Register, second: Register) -> Result<()> {
        self.put(Instruction::with2(code, first, second)?)
    }

    pub fn immediate(&mut self, code: Code, register: Register, value: i32) -> Result<()> {
        self.put(Instruction::with2(code, register, value)?)
    }

    pub fn memory(&mut self, code: Code, register: Register, memory: MemoryOperand) -> Result<()> {
        self.put(Instruction::with2(code, register, memory)?)
    }

    /// `code reference(%rip),register`.
    pub fn load(&mut self, code: Code, register: Register, reference: Reference) -> Result<()> {
        self.put(from_rip(Instruction::with2(code, register, memory_at(Register::RIP))?, reference))
    }

    /// The instruction that `make` builds around the slot's operand.
    pub fn with_slot(
        &mut self,
        slot: Slot,
        make: impl FnOnce(MemoryOperand) -> Result<Instruction, IcedError>,
    ) -> Result<()> {
        let (memory, displacement) = slot.operand(self.threads);
        self.put(Operation { instruction: make(memory)?, displacement, immediate: None })
    }

    pub fn store(&mut self, code: Code, slot: Slot, register: Register) -> Result<()> {
        self.with_slot(slot, |memory| Instruction::with2(code, memory, register))
    }

    pub fn fetch(&mut self, code: Code, register: Register, slot: Slot) -> Result<()> {
        self.with_slot(slot, |memory| Instruction::with2(code, register, memory))
    }

    pub fn zero_extend(&mut self, destination: Register, source: Register) -> Result<()> {
        self.registers(Code::Mov_r32_rm32, part(destination, 4), part(source, 4))
    }

    pub fn add_base(&mut self, register: Register) -> Result<()> {
        self.load(Code::Add_r64_rm64, register, Runtime::Base.reference())
    }

    /// A register that is not `live` and not lent, if there is one.
    pub fn dead(&self, live: Registers) -> Option<Register> {
        LENDABLE.into_iter().find(|&register| !live.has(register) && !self.is_lent(register))
    }

    pub fn borrow(&mut self, live: Registers) -> Result<Register> {
        self.borrow_among(live, |_| true)
    }

    /// Lends a dead register, or else saves one.
    pub fn borrow_among(&mut self, live: Registers, fits: impl Fn(Register) -> bool) -> Result<Register> {
        let choose = |order: &[Register], taken: Registers| {
            order.iter().copied().find(|&register| fits(register) && !taken.has(register) && !self.is_lent(register))
        };
        let dead = choose(&LENDABLE, live);
        let register = dead.or_else(|| choose(&SPILLABLE, self.operands)).context("no register is left for a guard")?;
        self.take(register, dead.is_none())?;
        Ok(register)
    }

    /// Lends this very register.
    pub fn take(&mut self, register: Register, is_live: bool) -> Result<()> {
        self.has_lent = true;
        self.loans.push((register, is_live));
        if is_live { self.save(register) } else { Ok(()) }
    }

    pub fn is_lent(&self, register: Register) -> bool {
        self.loans.iter().any(|&(lent, _)| lent == register)
    }

    pub fn loan_count(&self) -> usize {
        self.loans.len()
    }

    /// Ends every loan but the first `count`.
    pub fn repay_down_to(&mut self, count: usize) -> Result<()> {
        while self.loans.len() > count {
            if let Some((register, true)) = self.loans.pop() {
                self.restore(register)?;
            }
        }
        Ok(())
    }

    pub fn repay_all(&mut self) -> Result<()> {
        self.repay_down_to(0)
    }

    pub fn has_saved_since(&self, count: usize) -> bool {
        self.loans[count..].iter().any(|&(_, is_saved)| is_saved)
    }

    pub fn save(&mut self, register: Register) -> Result<()> {
        self.store(Code::Mov_rm64_r64, Slot::Register(register), register)
    }

    pub fn restore(&mut self, register: Register) -> Result<()> {
        self.fetch(Code::Mov_r64_rm64, register, Slot::Register(register))
    }

    /// `pushf` would write in the red zone, and `popf` is forbidden.
    pub fn save_flags(&mut self) -> Result<()> {
        self.store(Code::Mov_rm64_r64, Slot::Accumulator, Register::RAX)?;
        self.put(Instruction::with(Code::Lahf))?;
        let since = self.code.position();
        self.put(Instruction::with1(Code::Seto_rm8, Register::AL)?)?;
        self.store(Code::Mov_rm32_r32, Slot::Flags, Register::EAX)?;
        self.restore_rax(since)
    }

    pub fn restore_flags(&mut self) -> Result<()> {
        self.store(Code::Mov_rm64_r64, Slot::Accumulator, Register::RAX)?;
        self.restore_flags_and_rax()
    }

    /// Makes no store, so it may come between a check and its branch. `%rax` gets the value that it
    /// had when the flags were saved.
    pub fn restore_flags_and_rax(&mut self) -> Result<()> {
        self.fetch(Code::Mov_r32_rm32, Register::EAX, Slot::Flags)?;
        let since = self.code.position();
        self.set_flags_from_ax()?;
        self.restore_rax(since)
    }

    fn restore_rax(&mut self, since: Position) -> Result<()> {
        self.fetch(Code::Mov_r64_rm64, Register::RAX, Slot::Accumulator)?;
        let slot = (!self.threads).then(|| BASE_SLOT.wrapping_add_signed(Slot::Accumulator.distance() as i32));
        self.hops.push(Hop::Flags(since, self.code.position(), slot));
        Ok(())
    }

    /// Sets the overflow flag from `%al`, which is 0 or 1, and the others from `%ah`.
    pub fn set_flags_from_ax(&mut self) -> Result<()> {
        self.immediate(Code::Add_AL_imm8, Register::AL, 0x7f)?;
        self.put(Instruction::with(Code::Sahf))
    }
}

pub fn memory_at(base: Register) -> MemoryOperand {
    MemoryOperand::with_base(base)
}

/// `%gs:displacement(base)`, for a 32-bit register or none.
pub fn in_domain(base: Register, displacement: u32) -> MemoryOperand {
    MemoryOperand::with_base_displ_size_bcst_seg(base, displacement.into(), 4, false, Register::GS)
}

pub fn from_rip(instruction: Instruction, reference: Reference) -> Operation {
    Operation { instruction, displacement: Some(reference), immediate: None }
}

pub fn memory_of(instruction: &Instruction) -> MemoryOperand {
    MemoryOperand::new(
        instruction.memory_base(),
        instruction.memory_index(),
        instruction.memory_index_scale(),
        instruction.memory_displacement64() as i64,
        instruction.memory_displ_size(),
        false,
        instruction.segment_prefix(),
    )
}

/// `code memory,register`, with the memory operand of `source`.
pub fn with_memory_of(code: Code, register: Register, source: &Operation) -> Result<Operation> {
    let instruction = Instruction::with2(code, register, memory_of(&source.instruction))?;
    Ok(Operation { instruction, displacement: source.displacement, immediate: None })
}
