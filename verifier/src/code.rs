//! The one pass over the code, or over a piece of it.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, Register};

use crate::forms::{Facts, MemoryUse, Prefixes};
use crate::guards::{Step, Window};
use crate::layout::{GATE_AREA_SIZE, GATE_SIZE, JUMP_TABLE_OFFSET, LEGAL_TARGET, PAGE_SIZE, RETURN_GATE, RETURN_SITE};
use crate::notes::Claim;
use crate::operand::{Shape, is_in_reach};
use crate::report::Report;
use crate::targets::TargetMap;
use crate::{Protect, Rule, Segment};

/// What the loader needs to know about code that has passed.
pub(crate) struct Findings {
    pub targets: TargetMap,
    pub first_lazy_page: Option<u32>,
    /// Those of all the instructions together.
    pub facts: Facts,
    pub heeds_stack_limit: bool,
    pub returns_on_host_stack: bool,
    /// Without threads, the `jbe` of each return guard.
    pub return_checks: Vec<Range<u32>>,
    pub ends_with_return: bool,
    /// The sources and targets of the direct branches that are not yet known to be good.
    open_branches: Vec<Vec<(u32, u32)>>,
}

impl Findings {
    /// The code's own are still to be added.
    pub fn of_gate_area(code: Segment<'_>) -> Self {
        let gate_area = code.offset - GATE_AREA_SIZE;
        let mut targets = TargetMap::new(gate_area..code.offset + code.bytes.len() as u32);
        for entry in (gate_area + JUMP_TABLE_OFFSET..code.offset).step_by(GATE_SIZE as usize) {
            targets.set(entry.into(), LEGAL_TARGET);
        }
        Self {
            targets,
            first_lazy_page: None,
            facts: Facts::NONE,
            heeds_stack_limit: true,
            returns_on_host_stack: true,
            return_checks: Vec::new(),
            ends_with_return: false,
            open_branches: Vec::new(),
        }
    }

    /// The pieces may come in any order.
    pub fn add(&mut self, piece: Self) {
        self.targets.add(&piece.targets);
        self.first_lazy_page = self.first_lazy_page.into_iter().chain(piece.first_lazy_page).min();
        self.facts = self.facts.with(piece.facts);
        self.heeds_stack_limit &= piece.heeds_stack_limit;
        self.returns_on_host_stack &= piece.returns_on_host_stack;
        self.return_checks.extend(piece.return_checks);
        self.open_branches.extend(piece.open_branches);
    }

    /// For when every guard is known.
    pub fn finish(&mut self, code: Segment<'_>, claim: Claim, report: &mut Report) {
        self.open_branches.sort_by_key(|branches| branches.first().copied());
        for (source, target) in std::mem::take(&mut self.open_branches).into_iter().flatten() {
            if !self.targets.contains(target.into()) {
                let message = "the target is not a jump table entry or an instruction outside a guard";
                report.instruction(Rule::BranchTarget, source.into(), message);
            }
        }
        if claim.threads {
            // Only now, as a direct branch may name it: the gate trusts no register.
            let gate = code.offset - GATE_AREA_SIZE + JUMP_TABLE_OFFSET + RETURN_GATE * GATE_SIZE;
            self.targets.set(gate.into(), RETURN_SITE);
        }
    }
}

pub(crate) fn check(code: Segment<'_>, claim: Claim, report: &mut Report) -> Findings {
    let mut pass = Pass {
        protect: claim.protect,
        threads: claim.threads,
        report,
        window: Window::default(),
        targets: TargetMap::new(code.offset..code.offset + code.bytes.len() as u32),
        direct_branches: Vec::new(),
        untried_stack_change: None,
        open_hop: None,
        first_lazy_page: None,
        heeds_stack_limit: true,
        returns_on_host_stack: true,
        return_checks: Vec::new(),
    };
    let mut seen = Facts::NONE;
    let mut decoder = Decoder::with_ip(64, code.bytes, code.offset.into(), DecoderOptions::NONE);
    while decoder.can_decode() && !pass.report.is_full() {
        let bytes = &code.bytes[decoder.position()..];
        let step = pass.window.advance();
        decoder.decode_out(&mut step.instruction);
        let facts = Facts::of(&step.instruction);
        let prefixes = Prefixes::read(&bytes[..step.instruction.len()]);
        let memory_use = facts.memory_use(&step.instruction);
        step.shape = match memory_use {
            Some(_) => Shape::of(&step.instruction, prefixes),
            None => Shape::Absent,
        };
        pass.check_instruction(facts, prefixes, memory_use);
        seen = seen.with(facts);
    }

    pass.require_hop_closed();
    let ends_with_return = pass.current().code() == Code::Retnq;
    let open = pass.direct_branches.iter().filter(|&&(_, target)| !pass.targets.contains(target.into()));
    Findings {
        open_branches: vec![open.copied().collect()],
        targets: pass.targets,
        first_lazy_page: pass.first_lazy_page,
        facts: seen,
        heeds_stack_limit: pass.heeds_stack_limit,
        returns_on_host_stack: pass.returns_on_host_stack,
        return_checks: pass.return_checks,
        ends_with_return,
    }
}

struct Pass<'a> {
    protect: Protect,
    threads: bool,
    report: &'a mut Report,
    window: Window,
    targets: TargetMap,
    /// Sources and targets, to check when every guard is known.
    direct_branches: Vec<(u32, u32)>,
    /// Where `%rsp` last changed by a constant, if the stack has not been touched since.
    untried_stack_change: Option<u64>,
    /// Where `%rsp` last went to the host's memory, if that has not turned out to be in a return guard.
    open_hop: Option<u64>,
    first_lazy_page: Option<u32>,
    heeds_stack_limit: bool,
    returns_on_host_stack: bool,
    return_checks: Vec<Range<u32>>,
}

impl Pass<'_> {
    fn current(&self) -> &Instruction {
        &self.window.back(0).instruction
    }

    fn refuse(&mut self, rule: Rule, message: &str) {
        self.report.instruction(rule, self.current().ip(), message);
    }

    fn check_instruction(&mut self, facts: Facts, prefixes: Prefixes, memory_use: Option<MemoryUse>) {
        let offset = self.current().ip();
        self.targets.insert(offset);
        if !facts.has(Facts::ALLOWED) {
            return match self.current().code() {
                Code::INVALID => self.refuse(Rule::Undecodable, "these bytes are not a whole instruction"),
                _ => self.refuse(Rule::ForbiddenInstruction, "a domain may not run this instruction"),
            };
        }
        if !prefixes.are_plain(facts, memory_use.is_some()) {
            self.refuse(Rule::Prefix, "a prefix is repeated, redundant, conflicting or misplaced");
        }
        if let Some(memory_use) = memory_use {
            self.check_memory_operand(memory_use);
        }
        self.check_stack(facts);
        if facts.has(Facts::DIRECT) {
            // A target that does not fit in 32 bits is kept as one that is never legal.
            let target = u32::try_from(self.current().near_branch64()).unwrap_or(0);
            self.direct_branches.push((offset as u32, target));
        }
        if facts.has(Facts::INDIRECT) {
            self.check_indirect_branch();
        }
        if facts.has(Facts::READS_AT_RSI.with(Facts::READS_AT_RDI).with(Facts::WRITES_AT_RDI)) {
            self.check_implicit_pointers(facts);
        }
        if facts.has(Facts::LAZY) {
            self.first_lazy_page.get_or_insert(offset as u32 / PAGE_SIZE * PAGE_SIZE);
        }
    }

    fn check_memory_operand(&mut self, memory_use: MemoryUse) {
        let (rule, message) = match (self.window.back(0).shape, memory_use) {
            (Shape::Gs | Shape::Rip | Shape::Stack, _) | (_, MemoryUse::NotAccessed) => return,
            (Shape::Private, _) if self.threads && self.window.back(0).uses_private_word() => return,
            (Shape::Flat | Shape::Wild, MemoryUse::Read) if self.protect == Protect::Writes => return,
            (_, MemoryUse::Read) => (Rule::UnguardedRead, "this could read outside the domain"),
            (_, MemoryUse::Written) => (Rule::UnguardedWrite, "this could write outside the domain"),
        };
        self.seal(self.window.address_check(), rule, message);
    }

    fn check_indirect_branch(&mut self) {
        if matches!(self.current().code(), Code::Retnq | Code::Retnq_imm16) {
            let guard = if self.threads { self.window.hop_guard() } else { self.window.return_guard() };
            self.open_hop.take_if(|_| guard.is_some());
            self.returns_on_host_stack &= self.window.pushes_target();
            if let Some(length) = guard.filter(|_| !self.threads) {
                let check = &self.window.back(length - 2).instruction;
                self.return_checks.push(check.ip32()..check.next_ip32());
            }
            self.seal(guard, Rule::UnguardedReturn, "the return address was not just checked and stored");
        } else {
            let guard = self.window.branch_guard(self.threads);
            self.seal(guard, Rule::UnguardedBranch, "the target was not just checked");
        }
    }

    fn check_implicit_pointers(&mut self, facts: Facts) {
        let guards_reads = self.protect == Protect::All;
        let source = guards_reads && facts.has(Facts::READS_AT_RSI);
        let destination = facts.has(Facts::WRITES_AT_RDI) || guards_reads && facts.has(Facts::READS_AT_RDI);
        let registers: &[Register] = match (source, destination) {
            (true, true) => &[Register::RSI, Register::RDI],
            (true, false) => &[Register::RSI],
            (false, true) => &[Register::RDI],
            (false, false) => &[],
        };
        let guard = self.window.confinement(registers);
        self.seal(guard, Rule::UnguardedString, "a pointer was not just confined to the domain");
    }

    /// The state follows the order of the bytes, not of execution. That is enough: it is clear at
    /// every branch, so control arrives anywhere with no more to answer for than falling there would.
    fn check_stack(&mut self, facts: Facts) {
        let step = self.window.back(0);
        if facts.has(Facts::PUSHES_OR_POPS) || facts.has(Facts::TOUCHES) && step.shape == Shape::Stack {
            self.untried_stack_change = None;
        }
        if facts.writes_stack_pointer(&step.instruction) {
            if moves_stack_pointer_within_reach(step) {
                self.require_stack_tried();
                self.untried_stack_change = Some(self.current().ip());
            } else if self.threads && step.hops() {
                self.require_hop_closed();
                self.open_hop = Some(self.current().ip());
            } else if self.threads && is_return_site(step, self.window.back(1)) {
                self.targets.set(step.instruction.ip(), RETURN_SITE);
            } else {
                let source = copied_register(step);
                let limited = source.and_then(|register| self.window.limited_confinement(register));
                self.heeds_stack_limit &= limited.is_some();
                let guard = limited.or_else(|| self.window.confinement(&[source?]));
                self.seal(guard, Rule::StackPointer, "this could take %rsp out of the domain");
            }
        }
        if facts.has(Facts::DIRECT.with(Facts::INDIRECT)) {
            self.require_stack_tried();
        }
    }

    fn require_stack_tried(&mut self) {
        if let Some(change) = self.untried_stack_change.take() {
            let message = "the stack is not touched between this and the next branch or change to %rsp";
            self.report.instruction(Rule::StackTouch, change, message);
        }
    }

    fn require_hop_closed(&mut self) {
        if let Some(hop) = self.open_hop.take() {
            self.report.instruction(
                Rule::StackPointer,
                hop,
                "this takes %rsp to the host's memory, outside a return guard",
            );
        }
    }

    /// Closes the guard that ends here to entry past its start, or reports that there is none.
    fn seal(&mut self, guard: Option<usize>, rule: Rule, message: &str) {
        let Some(length) = guard else {
            return self.refuse(rule, message);
        };
        for distance in 0..length {
            self.targets.set(self.window.back(distance).instruction.ip(), 0);
        }
    }
}

/// Of an instruction that writes the stack pointer, whether it is one of:
///
/// ```text
/// add $c,%rsp     sub $c,%rsp     and $-c,%rsp     lea c(%rsp),%rsp
/// ```
fn moves_stack_pointer_within_reach(step: &Step) -> bool {
    let constant = || step.instruction.immediate(1);
    match step.instruction.code() {
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 | Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => {
            is_in_reach(constant())
        }
        Code::And_rm64_imm8 | Code::And_rm64_imm32 => is_in_reach(constant()) && (constant() as i64) < 0,
        Code::Lea_r64_m => step.shape == Shape::Stack,
        _ => false,
    }
}

/// `mov %r11,%rsp`, which control cannot fall into, because a call comes before it.
fn is_return_site(step: &Step, before: &Step) -> bool {
    before.instruction.mnemonic() == Mnemonic::Call && copied_register(step) == Some(Register::R11)
}

/// `R`, if this is a 64-bit `mov R,reg`.
fn copied_register(step: &Step) -> Option<Register> {
    let is_copy =
        matches!(step.instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64) && step.shape == Shape::Absent;
    is_copy.then(|| step.instruction.op1_register())
}
