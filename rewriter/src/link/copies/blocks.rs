//! Cuts guarded code into basic blocks. A guard stays whole, so its own branch ends no block.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use sfi_verifier::layout::IMAGE_START;
use sfi_verifier::{VerifiedImage, forms};

use super::entrances::{Entrances, leaves_stack_untouched};
use crate::x86::assembler::Jump;

/// The module's code. Addresses are the module's own, as `objdump` shows them.
pub struct Text<'a> {
    pub module: &'a VerifiedImage,
    /// The runtime's guards for returns and for PLT entries, which any function may branch to.
    pub runtime_guards: Vec<Range<u64>>,
}

pub struct Block {
    /// All but the instruction, or guard, that ends it.
    pub body: Range<u64>,
    pub exit: Exit,
    /// What follows it in the original.
    pub next: u64,
}

pub enum Exit {
    Fall,
    Jump(u64),
    Branch(Jump, u64),
    Call(u64),
    /// The guard lies elsewhere if the block ends with a direct branch to one in the runtime. So too for the next two.
    IndirectCall(Guard),
    IndirectJump(Guard),
    Return(Guard),
    /// The block cannot be copied.
    Original,
}

pub struct Guard {
    /// With the branch, and without a return site.
    pub code: Range<u64>,
    /// A call or jump through a register has the target's low half in it after the first instruction.
    pub target: Option<Register>,
    /// It pops no arguments, and gives no register back, so `%r11` and the flags are dead after it.
    pub is_plain: bool,
}

impl Block {
    /// Where a copy may go next without a call or a return.
    pub fn successors(&self) -> impl Iterator<Item = u64> + use<> {
        let successors = match self.exit {
            Exit::Fall | Exit::Call(_) | Exit::IndirectCall(_) => [Some(self.next), None],
            Exit::Jump(target) => [None, Some(target)],
            Exit::Branch(_, target) => [Some(self.next), Some(target)],
            Exit::IndirectJump(_) | Exit::Return(_) | Exit::Original => [None, None],
        };
        successors.into_iter().flatten()
    }

    pub fn size(&self) -> u64 {
        self.next - self.body.start
    }
}

impl<'a> Text<'a> {
    /// Empty outside the code.
    pub fn bytes(&self, range: Range<u64>) -> &'a [u8] {
        let code = self.module.code();
        let start = u64::from(code.offset - IMAGE_START);
        let rest = code.bytes.get(range.start.wrapping_sub(start) as usize..).unwrap_or_default();
        &rest[..rest.len().min((range.end - range.start) as usize)]
    }

    pub fn instructions(&self, range: Range<u64>) -> impl Iterator<Item = Instruction> + use<'a> {
        Decoder::with_ip(64, self.bytes(range.clone()), range.start, DecoderOptions::NONE).into_iter()
    }

    /// Not inside a guard, and not a return site.
    pub fn is_target(&self, address: u64) -> bool {
        u32::try_from(address + u64::from(IMAGE_START)).is_ok_and(|offset| self.module.is_target(offset))
    }

    /// With threads, a return site lies between a call and the next block.
    pub fn return_address(&self, block: &Block) -> u64 {
        let mut calls = self.instructions(block.body.end..block.next).filter(|it| it.mnemonic() == Mnemonic::Call);
        calls.next().map_or(block.next, |call| call.next_ip())
    }

    /// Where code goes on when a call has returned to this address.
    pub fn after_return_site(&self, address: u64) -> u64 {
        let mut starts = self.instructions(address..u64::MAX).map(|instruction| instruction.ip());
        starts.find(|&start| self.is_target(start)).unwrap_or(address)
    }

    /// In order. Two may overlap, since a block cannot end between a change to `%rsp` and its touch of the stack.
    pub fn blocks(&self, function: &Range<u64>, entrances: &Entrances) -> Vec<Block> {
        let instructions: Vec<Instruction> = self.instructions(function.clone()).collect();
        let mut blocks = BTreeMap::new();
        let mut pending: Vec<u64> = entrances.all.range(function.clone()).copied().collect();
        while let Some(start) = pending.pop() {
            let Ok(first) = instructions.binary_search_by_key(&start, Instruction::ip) else { continue };
            if self.is_target(start) && !blocks.contains_key(&start) {
                let block = self.block(&instructions[first..], entrances);
                pending.extend(block.successors());
                blocks.insert(start, block);
            }
        }
        blocks.into_values().collect()
    }

    fn block(&self, instructions: &[Instruction], entrances: &Entrances) -> Block {
        let start = instructions[0].ip();
        let (mut end, mut is_untouched) = (start, false);
        let uncopied = |next| Block { body: start..start, exit: Exit::Original, next };
        for group in instructions.chunk_by(|_, next| !self.is_target(next.ip())) {
            if end != start && !is_untouched && entrances.all.contains(&end) {
                break;
            }
            let next = group[group.len() - 1].next_ip();
            // The loader must see when such an instruction first runs, and a function may end inside a guard.
            if group.iter().any(forms::uses_lazy_state) || !self.is_target(next) {
                return uncopied(next);
            }
            match self.exit(group, is_untouched, entrances) {
                Exit::Fall => {}
                Exit::Original => return uncopied(next),
                exit => return Block { body: start..end, exit, next },
            }
            is_untouched = group.iter().fold(is_untouched, |was, it| leaves_stack_untouched(it, was));
            end = next;
        }
        if is_untouched { uncopied(end) } else { Block { body: start..end, exit: Exit::Fall, next: end } }
    }

    /// `group` is one instruction with its guard, or a call with its return site.
    fn exit(&self, group: &[Instruction], is_untouched: bool, entrances: &Entrances) -> Exit {
        let call = group.iter().position(|it| it.mnemonic() == Mnemonic::Call);
        let group = call.map_or(group, |call| &group[..=call]);
        let last = &group[group.len() - 1];
        let target = last.near_branch64();
        let in_runtime = |code: Code| self.runtime_guard(target).filter(|(it, _)| *it == code).map(|(_, guard)| guard);
        match last.code() {
            // The program may compare the return address with that label.
            _ if call.is_some() && entrances.taken.contains(&last.next_ip()) => Exit::Original,
            Code::Call_rel32_64 if entrances.reading_return_address.contains(&target) => Exit::Original,
            Code::Call_rm64 => Exit::IndirectCall(Guard::new(group)),
            Code::Jmp_rm64 => Exit::IndirectJump(Guard::new(group)),
            Code::Retnq | Code::Retnq_imm16 => Exit::Return(Guard::new(group)),
            Code::Call_rel32_64 => {
                in_runtime(Code::Jmp_rm64).filter(|_| !is_untouched).map_or(Exit::Call(target), Exit::IndirectCall)
            }
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => (in_runtime(Code::Jmp_rm64).map(Exit::IndirectJump))
                .or_else(|| in_runtime(Code::Retnq).map(Exit::Return))
                .unwrap_or(Exit::Jump(target)),
            _ if last.op0_kind() != OpKind::NearBranch64 => Exit::Fall,
            _ => condition(last).map_or(Exit::Original, |jump| Exit::Branch(jump, target)),
        }
    }

    /// With the branch that it ends in.
    fn runtime_guard(&self, start: u64) -> Option<(Code, Guard)> {
        let routine = self.runtime_guards.iter().find(|range| range.contains(&start))?;
        let is_inside = |it: &Instruction| it.ip() == start || !self.is_target(it.ip());
        let group: Vec<Instruction> = self.instructions(start..routine.end).take_while(is_inside).collect();
        Some((group.last()?.code(), Guard::new(&group)))
    }
}

impl Guard {
    fn new(group: &[Instruction]) -> Self {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let register = last.op0_register();
        let sets_target = first.op0_register().is_gpr32() && first.op0_register().full_register() == register;
        let restores = |it: &Instruction| {
            it.mnemonic() == Mnemonic::Sahf || it.mnemonic() == Mnemonic::Mov && it.is_ip_rel_memory_operand()
        };
        // With threads, a return pops its arguments by the stack pointer that it hands to the return site.
        let pops_arguments = |it: &Instruction| match it.mnemonic() {
            Mnemonic::Lea => it.memory_base() == Register::RSP && it.memory_displacement64() != 8,
            _ => it.code() == Code::Retnq_imm16,
        };
        Self {
            code: first.ip()..last.next_ip(),
            target: sets_target.then_some(register),
            is_plain: !group.iter().any(|it| restores(it) || pops_arguments(it)),
        }
    }
}

/// That of a conditional branch, unless it counts in `%ecx`.
pub fn condition(branch: &Instruction) -> Option<Jump> {
    let form = branch.code().op_code();
    match branch.is_jcc_short_or_near() {
        true => Some(Jump::If(form.op_code() as u8 & 0xf)),
        false => (form.address_size() != 32).then_some(Jump::Counted(form.op_code() as u8)),
    }
}

/// How many targets an indirect branch remembers, each as an offset in the domain and a count.
pub const TARGETS: usize = 3;

/// How many a profile has for the block.
pub fn counters_of(block: &Block) -> usize {
    match &block.exit {
        Exit::Branch(..) => 2,
        Exit::IndirectCall(guard) | Exit::IndirectJump(guard) if guard.target.is_some() => 1 + 2 * TARGETS,
        _ => 1,
    }
}
