//! Guards on indirect jumps, indirect calls and returns, and the new form of direct branches.

use anyhow::{Context, Result, ensure};
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};
use object::elf;
use sfi_verifier::Mode;
use sfi_verifier::layout::{MAP_DISTANCE, RETURN_SITE};

use super::emitter::{in_domain, memory_at, with_memory_of};
use super::tally::Guard;
use super::{SectionGuard, plain};
use crate::lift::{Flow, NodeId, Role};
use crate::x86::assembler::{Destination, Jump};
use crate::x86::operation::{Operation, Target};
use crate::x86::registers::{Registers, part};
use crate::x86::runtime::Runtime;
use crate::x86::slots::Slot;

const ADDRESS_SIZE_PREFIX: u8 = 0x67;

/// Which of `%r11` and the flags a guard has put aside.
#[derive(Clone, Copy)]
struct Saved {
    r11: bool,
    flags: bool,
}

impl SectionGuard<'_> {
    pub(super) fn direct_branch(&mut self) -> Result<()> {
        let node = self.node();
        let destination = self.destination()?;
        let form = node.operation.instruction.code().op_code();
        match node.flow {
            Flow::Call if node.role == Role::CallForAddress => {
                let address = self.out.borrow(self.live_before())?;
                self.out.load(Code::Lea_r64_m, address, self.original_address(node.end()))?;
                self.out.put(Instruction::with1(Code::Push_r64, address)?)?;
                self.out.mark_done();
                self.out.repay_all()?;
                self.out.code.jump(Jump::Always, destination);
            }
            Flow::Call => {
                self.out.code.call(destination);
                self.end_call()?;
            }
            Flow::Jump => self.out.code.jump(Jump::Always, destination),
            _ if node.operation.instruction.is_jcc_short_or_near() => {
                self.out.code.jump(Jump::If(form.op_code() as u8 & 0xf), destination);
            }
            _ => {
                if form.address_size() == 32 {
                    self.out.code.raw(&[ADDRESS_SIZE_PREFIX]);
                }
                self.out.code.jump(Jump::Counted(form.op_code() as u8), destination);
            }
        }
        Ok(())
    }

    fn destination(&self) -> Result<Destination> {
        let mut reference = self.node().operation.displacement.context("a branch with no destination")?;
        let Target::Symbol(symbol) = reference.target else { unreachable!("a decoded branch names a symbol") };
        ensure!(!crate::elf::is_got_entry(reference.r_type), "a branch into the GOT");
        let symbol = &self.object[symbol];
        let is_bound_late = !symbol.is_local() || symbol.st_type == elf::STT_GNU_IFUNC;
        if let Some(place) = reference.place(self.object).filter(|it| it.section == self.section.id && !is_bound_late) {
            let is_end = place.offset == self.object[place.section].data.len() as i64;
            let target = self.node().target().or(is_end.then_some(self.section.nodes.end));
            return Ok(Destination::Label(self.entrance(target.context("a branch out of its section")?)));
        }
        reference.r_type =
            if is_bound_late && reference.addend == 0 { elf::R_X86_64_PLT32 } else { elf::R_X86_64_PC32 };
        Ok(Destination::Linked(reference))
    }

    pub(super) fn indirect_jump(&mut self) -> Result<()> {
        self.count(Guard::Jump);
        let operation = plain(self.node().operation);
        self.match_target(&operation)?;
        let live = self.liveness.at_destination(self.id);
        let operand = operation.instruction.op0_register();
        let in_place = operand.is_gpr64() && operand != Register::RSP;
        let register = if in_place { Some(operand) } else { self.out.dead(live) };
        if let Some(register) = register.filter(|_| !live.meets(Registers::FLAGS)) {
            self.out.take(register, false)?;
            if !self.id.checked_sub(1).is_some_and(|before| self.starts_next_guard(before)) {
                self.load_target(&operation, register)?;
            }
            self.check_target(register, Destination::Linked(Runtime::MissJump(register).reference()))?;
            return self.out.put(Instruction::with1(Code::Jmp_rm64, register)?);
        }
        let saved = self.put_aside(live | Registers::R11)?;
        self.load_target(&operation, Register::R11)?;
        self.check_target(Register::R11, Destination::Linked(Runtime::MissJumpSaved.reference()))?;
        self.branch_through_slot(Code::Jmp_rm64, saved)
    }

    /// Whether the instruction makes the target of the jump after it, by a sum or a load. Done in 32 bits,
    /// it is then the guard's first step, which saves a switch a third of its guard.
    pub(super) fn starts_next_guard(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        let Some(jump) = node.next().filter(|&next| next == id + 1).map(|next| &self.program[next]) else {
            return false;
        };
        let instruction = &node.operation.instruction;
        let target = instruction.op0_register();
        jump.flow == Flow::IndirectJump
            && (node.role, jump.role) == (Role::Original, Role::Original)
            && match instruction.code() {
                Code::Add_rm64_r64 | Code::Add_r64_rm64 => !node.operation.has_memory_operand(),
                Code::Mov_r64_rm64 => instruction.memory_base().is_gpr64() && !instruction.has_segment_prefix(),
                _ => false,
            }
            && jump.operation.instruction.code() == Code::Jmp_rm64
            && jump.operation.instruction.op0_register() == target
            && target != Register::RSP
            && !(jump.is_label || jump.is_address_taken || node.operation.is_linked())
            && self.section.doubt.is_none()
            && self.policy.mode == Mode::Sandbox
            && !self.liveness.at_destination(id + 1).meets(Registers::FLAGS)
    }

    pub(super) fn narrowed_target(&mut self) -> Result<()> {
        let operation = &self.node().operation;
        let (target, other) = (operation.instruction.op0_register(), operation.instruction.op1_register());
        if !operation.has_memory_operand() {
            return self.out.memory(Code::Lea_r32_m, part(target, 4), MemoryOperand::with_base_index(other, target));
        }
        let mut load = with_memory_of(Code::Mov_r32_rm32, part(target, 4), operation)?;
        self.folder.fold(&mut load.instruction);
        self.access(load)
    }

    pub(super) fn call_through(&mut self, operation: Operation) -> Result<()> {
        self.count(Guard::Call);
        self.match_target(&operation)?;
        let saved = self.put_aside(self.liveness.at_destination(self.id))?;
        if operation.instruction.op0_register() != Register::R11 {
            self.load_target(&operation, Register::R11)?;
        }
        // A miss comes back here with the target translated, so the guard starts again.
        let retry = self.out.code.new_label();
        self.out.zero_extend(Register::R11, Register::R11)?;
        let stub = self.cold_translation(retry);
        self.check_target(Register::R11, stub)?;
        if saved.r11 || saved.flags {
            self.branch_through_slot(Code::Call_rm64, saved)?;
        } else {
            self.out.put(Instruction::with1(Code::Call_rm64, Register::R11)?)?;
        }
        self.end_call()
    }

    pub(super) fn function_return(&mut self) -> Result<()> {
        let top = memory_at(Register::RSP);
        let operation = Instruction::with1(Code::Jmp_rm64, top)?.into();
        self.match_return_address()?;
        let mut live = self.liveness.at_destination(self.id);
        let instruction = plain(self.node().operation).instruction;
        let is_plain = !live.meets(Registers::SCRATCH);
        if !is_plain {
            live |= Registers::R11;
        }
        self.count(if is_plain { Guard::Return } else { Guard::SavingReturn });
        let saved = self.put_aside(live)?;
        self.load_target(&operation, Register::R11)?;
        let popped = instruction.try_immediate(0).unwrap_or(0) as u16;
        let slow_path = if is_plain { Runtime::MissReturn } else { Runtime::MissReturnSaved };
        let miss = match popped {
            0 => Destination::Linked(slow_path.reference()),
            // The slow paths pop only an address, so that moves up over the arguments first.
            _ => {
                let above = MemoryOperand::with_base_displ(Register::RSP, popped.into());
                let drop_arguments = Instruction::with2(Code::Lea_r64_m, Register::RSP, above)?;
                let put_back = Instruction::with2(Code::Mov_rm64_r64, top, Register::R11)?;
                self.cold_exit(vec![drop_arguments.into(), put_back.into()], slow_path)
            }
        };
        self.check_target(Register::R11, miss)?;
        if self.policy.threads {
            return self.hop(saved.flags, popped);
        }
        // Writing all eight bytes lets the processor forward them to the `ret`.
        self.out.put(Instruction::with2(Code::Mov_rm64_r64, top, Register::R11)?)?;
        self.take_back(saved)?;
        self.out.put(instruction)
    }

    fn put_aside(&mut self, live: Registers) -> Result<Saved> {
        let saved = Saved { r11: live.has(Register::R11), flags: live.meets(Registers::FLAGS) };
        self.out.take(Register::R11, saved.r11)?;
        if saved.flags {
            self.out.save_flags()?;
        }
        Ok(saved)
    }

    fn take_back(&mut self, saved: Saved) -> Result<()> {
        if saved.flags {
            self.out.restore_flags_and_rax()?;
        }
        self.out.repay_all()
    }

    fn branch_through_slot(&mut self, code: Code, saved: Saved) -> Result<()> {
        self.out.store(Code::Mov_rm64_r64, Slot::Target, Register::R11)?;
        self.take_back(saved)?;
        self.out.with_slot(Slot::Target, |memory| Instruction::with1(code, memory))
    }

    /// Ends with an instruction that leaves the target's low half, alone, in `register`.
    pub(super) fn load_target(&mut self, branch: &Operation, register: Register) -> Result<()> {
        if branch.instruction.op0_kind() == OpKind::Register {
            return self.out.zero_extend(register, branch.instruction.op0_register());
        }
        let loans = self.out.loan_count();
        let load = self.target_load(branch, part(register, 4))?;
        let load = self.sandboxed(load)?;
        self.out.put(load)?;
        let is_interrupted = self.out.has_saved_since(loans);
        self.out.repay_down_to(loans)?;
        if is_interrupted { self.out.zero_extend(register, register) } else { Ok(()) }
    }

    /// A load of the branch's memory operand, not yet guarded. It may leave a register on loan.
    pub(super) fn target_load(&mut self, branch: &Operation, register: Register) -> Result<Operation> {
        let code = if register.is_gpr64() { Code::Mov_r64_rm64 } else { Code::Mov_r32_rm32 };
        let load = with_memory_of(code, register, branch)?;
        // The register that is about to be overwritten can hold a table's address until then.
        let free = Some(register.full_register()).filter(|&it| !self.node().effects.reads.has(it));
        self.without_absolute_displacement(load, self.live_before(), free)
    }

    pub(super) fn check_target(&mut self, register: Register, miss: Destination) -> Result<()> {
        // The runtime's slow paths check again.
        self.compare_with_map(register, miss, matches!(miss, Destination::Linked(_)))
    }

    /// For a `miss` that copes with a legal target.
    pub(super) fn check_target_quickly(&mut self, register: Register, miss: Destination) -> Result<()> {
        self.compare_with_map(register, miss, true)
    }

    fn compare_with_map(&mut self, register: Register, miss: Destination, may_fail_wrongly: bool) -> Result<()> {
        let entry = in_domain(part(register, 4), MAP_DISTANCE.wrapping_neg());
        self.out.put(match may_fail_wrongly {
            _ if self.policy.threads => Instruction::with2(Code::Cmp_rm8_imm8, entry, u32::from(RETURN_SITE))?,
            // A comparison with a register fuses with its jump. It also fails a legal target when %spl is 0xff.
            true => Instruction::with2(Code::Cmp_rm8_r8, entry, Register::SPL)?,
            false => Instruction::with2(Code::Cmp_rm8_imm8, entry, 0)?,
        })?;
        let wants_site = self.policy.threads && self.node().flow == Flow::Return;
        self.out.code.jump(if wants_site { Jump::IF_NOT_ZERO } else { Jump::IF_NOT_ABOVE }, miss);
        self.out.add_base(register)
    }
}
