//! Instructions that the verifier refuses, written as sequences that it accepts. The rest trap.

use anyhow::Result;
use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};

use super::emitter::{memory_at, with_memory_of};
use super::tally::Guard;
use super::{SectionGuard, plain};
use crate::lift::NodeId;
use crate::x86::assembler::{Destination, Jump};
use crate::x86::operation::Operation;
use crate::x86::registers::{Registers, part};
use crate::x86::runtime::Runtime;

const DIRECTION_FLAG: i32 = 10;
const OVERFLOW_FLAG: i32 = 11;
/// The byte of the flags that has the alignment check and identification flags, and their mask in it.
const PROBED_BYTE: i64 = 2;
const PROBED_FLAGS: i32 = 0x24;

fn probed_byte(word: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, word + PROBED_BYTE)
}

impl SectionGuard<'_> {
    pub(super) fn lower(&mut self) -> Result<()> {
        let instruction = &self.node().operation.instruction;
        let is_bit_test =
            matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts);
        match instruction.code() {
            Code::Syscall => self.leave_for(Runtime::SystemCall, Register::RCX),
            Code::Cpuid => self.leave_for(Runtime::Cpuid, Register::RBX),
            Code::Leaveq => self.leave(),
            Code::Enterq_imm16_imm8 => {
                self.enter(instruction.immediate16(), (instruction.immediate8_2nd() % 32).into())
            }
            Code::Popfq => self.pop_flags(),
            Code::Xlat_m8 if instruction.memory_base() == Register::RBX => self.translate_byte(),
            Code::Rdfsbase_r64 if instruction.op0_register() != Register::RSP => {
                self.read_thread_pointer(instruction.op0_register())
            }
            _ if is_bit_test && instruction.op0_kind() == OpKind::Memory => self.bit_test(),
            _ => self.forbid(),
        }
    }

    /// Jumps out with the address to come back to in `resume`, which the instruction overwrites anyway.
    fn leave_for(&mut self, routine: Runtime, resume: Register) -> Result<()> {
        self.count(Guard::SystemCall);
        let back = self.out.code.new_label();
        self.out.code.raw(&[0x48, 0x8d, (resume.number() as u8) << 3 | 0b101]); // lea back(%rip),resume
        self.out.code.distance(Destination::Label(back));
        self.out.code.jump(Jump::Always, Destination::Linked(routine.reference()));
        self.out.code.bind(back);
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let scratch = self.out.borrow(self.live_throughout())?;
        self.set_stack_pointer(scratch, Register::RBP, self.live_after())?;
        self.out.put(Instruction::with1(Code::Pop_r64, Register::RBP)?)?;
        self.out.mark_done();
        Ok(())
    }

    /// A nested frame starts with the frame pointers of the `level - 1` frames around it, then its own.
    fn enter(&mut self, size: u16, level: i64) -> Result<()> {
        // Nothing moves until %rbp does, so a rule based on %rbp is right from then on.
        let below = |words: i64| MemoryOperand::with_base_displ(Register::RSP, -8 * words);
        self.out.put(Instruction::with2(Code::Mov_rm64_r64, below(1), Register::RBP)?)?;
        for outer in 1..level {
            let pointer = self.out.borrow(self.live_throughout())?;
            let slot = MemoryOperand::with_base_displ(Register::RBP, -8 * outer);
            self.access(Instruction::with2(Code::Mov_r64_rm64, pointer, slot)?.into())?;
            self.out.put(Instruction::with2(Code::Mov_rm64_r64, below(1 + outer), pointer)?)?;
            self.out.repay_all()?;
        }
        self.out.memory(Code::Lea_r64_m, Register::RBP, below(1))?;
        self.out.mark_done();
        if level > 0 {
            self.out.put(Instruction::with2(Code::Mov_rm64_r64, below(1 + level), Register::RBP)?)?;
        }
        let top = MemoryOperand::with_base_displ(Register::RSP, -8 * (1 + level) - i64::from(size));
        self.out.memory(Code::Lea_r64_m, Register::RSP, top)?;
        self.probe()
    }

    /// Sets the arithmetic and direction flags. The others are not a domain's to change.
    fn pop_flags(&mut self) -> Result<()> {
        self.uses_lazy_state = true;
        self.out.take(Register::RAX, true)?;
        self.out.put(Instruction::with1(Code::Pop_r64, Register::RAX)?)?;
        self.out.mark_done();
        if self.node().next().is_some_and(|next| self.reads_flags_back(next)) {
            self.out.put(Instruction::with2(Code::And_rm8_imm8, probed_byte(-8), PROBED_FLAGS)?)?;
        }
        let forwards = self.out.code.new_label();
        self.out.put(Instruction::with(Code::Cld))?;
        self.out.immediate(Code::Bt_rm32_imm8, Register::EAX, DIRECTION_FLAG)?;
        self.out.code.jump(Jump::IF_NOT_CARRY, Destination::Label(forwards));
        self.out.put(Instruction::with(Code::Std))?;
        self.out.code.bind(forwards);
        self.out.immediate(Code::Bt_rm32_imm8, Register::EAX, OVERFLOW_FLAG)?;
        self.out.registers(Code::Mov_r8_rm8, Register::AH, Register::AL)?;
        self.out.put(Instruction::with1(Code::Setb_rm8, Register::AL)?)?;
        self.out.set_flags_from_ax()?;
        self.out.repay_all()
    }

    /// Whether it is a `pushf` straight after a `popf`. Code tests for `cpuid` by whether a flag then keeps its value.
    pub(super) fn reads_flags_back(&self, id: NodeId) -> bool {
        let is = |id: NodeId, code| self.program[id].operation.instruction.code() == code;
        is(id, Code::Pushfq)
            && !self.program[id].is_label
            && id
                .checked_sub(1)
                .is_some_and(|before| is(before, Code::Popfq) && self.program[before].next() == Some(id))
    }

    /// The word that was popped is still where this one goes.
    pub(super) fn push_flags_back(&mut self) -> Result<()> {
        let byte = part(self.out.borrow(self.live_throughout())?, 1);
        self.out.put(Instruction::with2(Code::Mov_r8_rm8, byte, probed_byte(-8))?)?;
        self.out.put(Instruction::with(Code::Pushfq))?;
        self.out.mark_done();
        self.out.put(Instruction::with2(Code::Mov_rm8_r8, probed_byte(0), byte)?)?;
        self.out.repay_all()
    }

    fn translate_byte(&mut self) -> Result<()> {
        let index = self.out.borrow(self.live_throughout())?;
        self.out.registers(Code::Movzx_r32_rm8, part(index, 4), Register::AL)?;
        let segment_prefix = self.node().operation.instruction.segment_prefix();
        let entry = MemoryOperand { segment_prefix, ..MemoryOperand::with_base_index(Register::RBX, index) };
        self.access(plain(Instruction::with2(Code::Mov_r8_rm8, Register::AL, entry)?.into()))?;
        self.out.repay_all()
    }

    /// A register's bit number reaches any distance from the operand, so work out which word is
    /// meant and operate on a copy. With one thread in the domain, that is as good as atomic.
    fn bit_test(&mut self) -> Result<()> {
        let live = self.live_throughout();
        let original = self.without_absolute_displacement(plain(self.node().operation), live, None)?;
        let bit = original.instruction.op1_register();
        let size = bit.size();
        let (extend, load, store) = match size {
            2 => (Code::Movsx_r64_rm16, Code::Mov_r16_rm16, Code::Mov_rm16_r16),
            4 => (Code::Movsxd_r64_rm32, Code::Mov_r32_rm32, Code::Mov_rm32_r32),
            _ => (Code::Mov_r64_rm64, Code::Mov_r64_rm64, Code::Mov_rm64_r64),
        };
        let (address, word) = (self.borrow_beside_rax()?, self.borrow_beside_rax()?);
        let keeps_flags = self.live_before().meets(Registers::FLAGS);
        if keeps_flags {
            self.out.save_flags()?;
        }
        self.out.registers(extend, address, bit)?;
        self.out.immediate(Code::Sar_rm64_imm8, address, (size * 8).ilog2() as i32)?;
        if keeps_flags {
            self.out.restore_flags()?;
        }
        self.out.put(plain(with_memory_of(Code::Lea_r64_m, word, &original)?))?;
        self.out.memory(Code::Lea_r64_m, address, MemoryOperand::with_base_index_scale(word, address, size as u32))?;

        let place = MemoryOperand { segment_prefix: original.instruction.segment_prefix(), ..memory_at(address) };
        let word = part(word, size);
        let read = Operation::from(Instruction::with2(load, word, place)?);
        let write = Operation::from(Instruction::with2(store, place, word)?);
        // The check goes before both accesses, where it cannot disturb the result.
        let write = (original.instruction.mnemonic() != Mnemonic::Bt).then_some(write);
        if self.needs_check(write.as_ref().unwrap_or(&read)) {
            self.match_access(write.as_ref().unwrap_or(&read))?;
        }
        if let Some(write) = write.filter(|_| self.policy.threads && original.instruction.has_lock_prefix()) {
            return self.change_bit_atomically(&original.instruction, read, write, keeps_flags);
        }
        let read = self.masked(read)?;
        self.out.put(read)?;
        self.out.registers(original.instruction.code(), word, bit)?;
        if let Some(write) = write {
            let write = self.masked(write)?;
            self.out.put(write)?;
        }
        self.out.repay_all()
    }

    /// Repeats until no other thread has changed the word in between. Any flags to keep are in their slot.
    fn change_bit_atomically(
        &mut self,
        original: &Instruction,
        mut read: Operation,
        mut exchange: Operation,
        keeps_flags: bool,
    ) -> Result<()> {
        let new = exchange.instruction.op1_register();
        let (test, compare_exchange) = match new.size() {
            2 => (Code::Bt_rm16_r16, Code::Cmpxchg_rm16_r16),
            4 => (Code::Bt_rm32_r32, Code::Cmpxchg_rm32_r32),
            _ => (Code::Bt_rm64_r64, Code::Cmpxchg_rm64_r64),
        };
        let (old, bit) = (part(Register::RAX, new.size()), self.borrow_beside_rax()?);
        self.out.registers(Code::Mov_r64_rm64, bit, original.op1_register().full_register())?;
        self.out.take(Register::RAX, true)?;
        read.instruction.set_op0_register(old);
        exchange.instruction.set_code(compare_exchange);
        exchange.instruction.set_has_lock_prefix(true);
        let (read, exchange) = (self.masked(read)?, self.masked(exchange)?);
        self.out.put(read)?;
        let retry = self.out.code.new_label();
        self.out.registers(Code::Mov_r64_rm64, new.full_register(), Register::RAX)?;
        self.out.registers(original.code(), new, part(bit, new.size()))?;
        self.out.put(exchange)?;
        self.out.code.jump(Jump::IF_NOT_ZERO, Destination::Label(retry));
        if keeps_flags {
            self.out.restore_flags()?;
        }
        self.out.registers(test, old, part(bit, new.size()))?;
        self.out.repay_all()
    }

    fn borrow_beside_rax(&mut self) -> Result<Register> {
        self.out.borrow_among(self.live_throughout(), |register| register != Register::RAX)
    }
}
