//! The fourth phase: writes each section's instructions again, with guards. `docs/format.md` shows the sequences.

mod absolute;
mod addresses;
mod alignment;
mod branch;
pub mod callees;
mod chains;
mod cold;
mod dispatch;
mod emitter;
mod folding;
mod guarded;
mod hop;
pub mod inline;
mod loads;
mod lowered;
mod matching;
mod memory;
mod shortcuts;
mod stack;
mod tally;
mod thread_local;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use iced_x86::{Code, Instruction, Register};
use sfi_verifier::forms;

use crate::analyse::Analysis;
use crate::analyse::anchors::Anchors;
use crate::analyse::liveness::Liveness;
use crate::elf::Object;
use crate::lift::{CodeSection, Flow, Node, NodeId, Program, Role};
use crate::policy::Policy;
use crate::x86::assembler::{Assembler, Destination, Jump, Label};
use crate::x86::operation::{Operation, Target};
use crate::x86::registers::Registers;

use emitter::{Emitter, memory_at};
pub use guarded::{Guarded, Hop, Written};
pub use shortcuts::{Shortcut, Shortcuts};
use tally::Guard;
pub use tally::Tally;

/// What a `ud1` reports, as its register operand.
#[derive(Clone, Copy, Debug)]
enum Trap {
    Branch = Register::R10D as isize,
    Forbidden,
    StackPointer,
    Read,
    Write,
}

impl Trap {
    fn of_access(instruction: &Instruction) -> Self {
        if forms::memory_use(instruction) == forms::MemoryUse::Read { Self::Read } else { Self::Write }
    }
}

struct SectionGuard<'a> {
    object: &'a Object<'a>,
    program: &'a Program,
    liveness: &'a Liveness,
    /// Only for segment matching.
    anchors: Option<&'a Anchors>,
    shortcuts: &'a Shortcuts,
    section: &'a CodeSection,
    policy: Policy,
    out: Emitter,
    /// The instruction in hand.
    id: NodeId,
    /// No guard may branch up to here, where the stack is touched after an adjustment.
    unbranched_until: NodeId,
    labelled_sites: BTreeMap<NodeId, Label>,
    dispatch: Option<dispatch::Dispatch>,
    chains: chains::Chains<'a>,
    folder: folding::Folder,
    cold: Vec<cold::Pending>,
    tally: Tally,
    uses_lazy_state: bool,
}

pub fn guard(object: &Object, analysis: Analysis, shortcuts: &Shortcuts, section: &CodeSection) -> Result<Guarded> {
    SectionGuard::new(object, analysis, shortcuts, section).run()
}

impl<'a> SectionGuard<'a> {
    fn new(object: &'a Object, analysis: Analysis<'a>, shortcuts: &'a Shortcuts, section: &'a CodeSection) -> Self {
        let Analysis { program, liveness, anchors, policy } = analysis;
        // Label n is the section's nth instruction, and the one after those is its end.
        let mut out = Emitter::new(Assembler::new(section.nodes.len() + 1), policy.threads);
        let labelled_sites =
            if policy.threads { hop::labelled_sites(program, section, &mut out.code) } else { BTreeMap::new() };
        let (cold, tally) = (Vec::new(), Tally::default());
        Self {
            object,
            program,
            liveness,
            anchors,
            shortcuts,
            section,
            policy,
            out,
            id: 0,
            unbranched_until: 0,
            labelled_sites,
            dispatch: None,
            chains: chains::Chains::new(program, section.nodes.clone()),
            folder: Default::default(),
            cold,
            tally,
            uses_lazy_state: false,
        }
    }

    fn run(mut self) -> Result<Guarded> {
        let plan = alignment::plan(self.object, self.program, self.section, &self.chains);
        let alignment = plan.iter().map(|placement| placement.boundary()).max().unwrap_or(1);
        self.dispatch = self.plan_dispatch();
        let mut instructions = Vec::with_capacity(plan.len());
        for (id, placement) in self.section.nodes.clone().zip(plan) {
            self.prepare_for_reload(id)?;
            placement.align(&mut self.out.code);
            self.begin(id);
            self.start_instruction()?;
            self.add_to_dispatch_table()?;
            if !placement.is_dropped {
                self.instruction_or_trap()?;
            }
            self.track_addresses();
            let done = self.out.done();
            // Another decoding of the same bytes comes in between.
            let node = self.node();
            let is_last = id + 1 == self.section.nodes.end;
            if node.flow.falls_through() && node.next().map_or(!is_last, |next| next != id + 1) {
                let next = self.entrance(node.next().unwrap_or(self.section.nodes.end));
                self.out.code.jump(Jump::Always, Destination::Label(next));
            }
            let start = self.label(id);
            let entrance = self.entrance(id);
            instructions.push(Written { old: node.offset, start, entrance, done, end: self.out.code.position() });
        }
        let end = self.label(self.section.nodes.end);
        self.out.code.bind(end);
        let cold = self.write_cold_stubs()?;
        Ok(Guarded {
            code: self.out.code,
            alignment,
            instructions,
            end,
            hops: self.out.hops,
            cold: cold.iter().map(|stub| (stub.start, stub.site)).collect(),
            dispatch_table: self.dispatch.map(|dispatch| dispatch.entries),
            tally: self.tally,
            uses_lazy_state: self.uses_lazy_state,
        })
    }

    fn begin(&mut self, id: NodeId) {
        self.id = id;
        self.out.code.bind(self.label(id));
        self.out.begin(self.node().effects);
        if self.node().is_label || self.node().is_address_taken {
            self.folder.forget();
        }
    }

    fn track_addresses(&mut self) {
        let node = self.node();
        // A guard may have changed a dead register, and kept code may be entered anywhere.
        let is_straight = matches!(node.flow, Flow::Next | Flow::Branch) && node.next() == Some(self.id + 1);
        if is_straight && node.role == Role::Original && !self.out.has_lent && !self.section.is_open {
            self.folder.learn(self.id, node);
        } else {
            self.folder.forget();
        }
    }

    /// What cannot be guarded is refused, unless it may well be data and not code.
    fn instruction_or_trap(&mut self) -> Result<()> {
        let (start, stubs, hops) = (self.out.code.position(), self.cold.len(), self.out.hops.len());
        let result = self.instruction();
        if result.is_ok() || self.section.doubt.is_none() {
            return result.with_context(|| self.object.describe(self.program.place_of(self.id)));
        }
        self.out.code.rewind(start);
        self.cold.truncate(stubs);
        self.out.hops.truncate(hops);
        self.forbid()
    }

    fn instruction(&mut self) -> Result<()> {
        self.check_return_address()?;
        self.confined_instruction()?;
        self.widen_address()
    }

    fn confined_instruction(&mut self) -> Result<()> {
        let node = self.node();
        match node.role {
            Role::Original | Role::Replaced | Role::CallForAddress => {}
            Role::Omitted => return Ok(()),
            Role::Padding => return self.out.put(Instruction::with(Code::Nopd)),
            Role::ThreadLocalAddress => return self.thread_local_address(),
            Role::Unsupported | Role::Undecodable | Role::Misrelocated => return self.forbid(),
        }
        let instruction = &node.operation.instruction;
        let has_memory = node.operation.has_memory_operand();
        // The program's own %gs would be somewhere else, and %eip wraps where %rip does not.
        if (has_memory || instruction.is_string_instruction()) && instruction.segment_prefix() == Register::GS
            || instruction.memory_base() == Register::EIP
        {
            return self.forbid();
        }
        if node.flow == Flow::Return {
            return self.function_return();
        }
        if !forms::is_allowed(instruction) {
            return self.lower();
        }
        self.uses_lazy_state |= forms::uses_lazy_state(instruction);
        if node.flow == Flow::Call
            && let Some(shortcut) = self.shortcuts.get(&self.id)
        {
            return self.shortcut(shortcut);
        }
        self.try_dispatch_table()?;
        match node.flow {
            Flow::Jump | Flow::Branch | Flow::Call => self.direct_branch(),
            Flow::IndirectJump => self.indirect_jump(),
            Flow::IndirectCall => self.call_through(plain(node.operation)),
            _ if self.reads_flags_back(self.id) => self.push_flags_back(),
            _ if stack::writes_stack_pointer(node) => self.stack_pointer_write(plain(node.operation)),
            _ if memory::has_implicit_pointer(instruction) => self.implicit_pointers(),
            _ if self.starts_next_guard(self.id) => self.narrowed_target(),
            _ if self.is_fine_as_it_is(has_memory) => {
                self.out.code.raw(self.original_bytes());
                Ok(())
            }
            _ if self.is_plain_load() => self.hastened_load(),
            _ => {
                self.access(plain(node.operation))?;
                self.out.repay_all()
            }
        }
    }

    /// Most instructions are, and copying is much faster than encoding.
    fn is_fine_as_it_is(&self, has_memory: bool) -> bool {
        let node = self.node();
        node.role == Role::Original
            && !node.operation.is_linked()
            && (!has_memory || self.needs_no_guard(&node.operation))
            && forms::has_plain_prefixes(&node.operation.instruction, self.original_bytes())
    }

    fn forbid(&mut self) -> Result<()> {
        if self.node().is_reached {
            self.tally.traps.push(self.node().offset);
        }
        self.out.put(trap(Trap::Forbidden, memory_at(Register::RAX))?)
    }

    fn node(&self) -> &'a Node {
        &self.program[self.id]
    }

    fn original_bytes(&self) -> &'a [u8] {
        &self.object[self.section.id].data[self.node().offset as usize..self.node().end() as usize]
    }

    fn live_before(&self) -> Registers {
        self.liveness.before(self.id)
    }

    fn live_after(&self) -> Registers {
        self.liveness.after(self.id)
    }

    /// What a scratch register must not be, if it is in use while the instruction itself runs.
    fn live_throughout(&self) -> Registers {
        self.live_before() | self.live_after() | self.node().effects.mentions()
    }

    fn label(&self, id: NodeId) -> Label {
        Label(id - self.section.nodes.start)
    }

    fn original_address(&self, offset: u32) -> crate::x86::operation::Reference {
        crate::x86::operation::Reference::relative(Target::Symbol(self.section.symbol), offset.into())
    }

    fn count(&mut self, guard: Guard) {
        self.tally.guards[guard as usize] += 1;
    }
}

fn trap(cause: Trap, address: iced_x86::MemoryOperand) -> Result<Instruction> {
    let register = Register::R10D + (cause as u32 - Trap::Branch as u32);
    Ok(Instruction::with2(Code::Ud1_r32_rm32, register, address)?)
}

/// Drops the prefixes that mean nothing here: hints, null segments, and padding.
fn plain(mut operation: Operation) -> Operation {
    let keeps_segment = operation.has_memory_operand()
        && operation.instruction.segment_prefix() == Register::FS
        && forms::memory_use(&operation.instruction) != forms::MemoryUse::NotAccessed;
    let instruction = &mut operation.instruction;
    if !keeps_segment {
        instruction.set_segment_prefix(Register::None);
    }
    if !instruction.is_string_instruction() {
        instruction.set_has_rep_prefix(false);
        instruction.set_has_repne_prefix(false);
    }
    operation
}
