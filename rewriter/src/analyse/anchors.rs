//! For segment matching: which registers are known to point into the domain, and so need no check.
//!
//! An access that succeeded was to mapped memory, which is a whole guard zone away from the domain's
//! ends. So a small step from there is still inside, and a fault in the guard zone reports the right address.

use iced_x86::{Mnemonic, OpKind, Register};
use sfi_verifier::Protect;
use sfi_verifier::forms::{self, MemoryUse};
use sfi_verifier::layout::GUARD_ZONE;

use crate::lift::{Flow, Node, NodeId, Program, Role};
use crate::x86::accesses::may_access_nothing;
use crate::x86::operation::Operation;
use crate::x86::registers::Registers;

/// Two displacements and a step between them must fit in a guard zone.
const STEP: u64 = GUARD_ZONE as u64 / 4;

#[derive(Clone, Copy, Default, PartialEq)]
struct State {
    /// Within a step of mapped memory.
    anchored: Registers,
    /// Those, and the ones that are a step further.
    near: Registers,
}

/// The state before each node.
pub struct Anchors(Vec<Option<State>>);

impl Anchors {
    pub fn find(program: &Program, protect: Protect) -> Self {
        let mut states = vec![None; program.nodes.len()];
        let mut pending: Vec<(NodeId, State)> = Vec::new();
        for section in &program.sections {
            // A computed jump in kept code may land on any of its instructions.
            let jumps = |node: &Node| node.is_reached && node.flow == Flow::IndirectJump;
            let is_open = section.is_open && program.nodes_of(section).iter().any(jumps);
            let is_entry = |&id: &NodeId| is_open || program[id].is_root || program[id].is_address_taken;
            pending.extend(section.nodes.clone().rev().filter(is_entry).map(|id| (id, State::default())));
        }
        while let Some((id, arriving)) = pending.pop() {
            let known: &mut Option<State> = &mut states[id as usize];
            let state = known.map_or(arriving, |it| State {
                anchored: it.anchored & arriving.anchored,
                near: it.near & arriving.near,
            });
            if known.replace(state) != Some(state) {
                let node = &program[id];
                let after = state.after(node, protect);
                pending.extend(
                    node.target().map(|to| (to, if node.flow == Flow::Call { State::default() } else { after })),
                );
                pending.extend(node.next().map(|next| (next, after)));
            }
        }
        Self(states)
    }

    /// Whether the memory operand is sure to be in the domain when the node runs.
    pub fn cover(&self, id: NodeId, operation: &Operation) -> bool {
        self.0[id as usize].is_some_and(|state| near_base(operation).is_some_and(|base| state.near.has(base)))
    }
}

impl State {
    fn after(mut self, node: &Node, protect: Protect) -> Self {
        let (operation, instruction) = (&node.operation, &node.operation.instruction);
        let is_guarded = match forms::memory_use(instruction) {
            MemoryUse::NotAccessed => false,
            MemoryUse::Read => protect == Protect::All,
            MemoryUse::Written => true,
        };
        if let Some(base) = near_base(operation).filter(|_| is_guarded && always_accesses(node)) {
            self.anchored |= Registers::of(base);
            self.near |= Registers::of(base);
        }
        let (source, destination) = (self.of_source(operation), Registers::of(instruction.op0_register()));
        let kept = |set: Registers, gains: bool| {
            // A callee gives these back as they were. If it does not, the access is still masked.
            let set = if node.flow.is_call() { set & Registers::PRESERVED } else { set };
            (set - node.effects.writes) | if gains { destination } else { Registers::NONE }
        };
        Self { anchored: kept(self.anchored, source.0), near: kept(self.near, source.1) }
    }

    /// Whether the value that the instruction leaves in its first operand is anchored, and whether it is near.
    fn of_source(self, operation: &Operation) -> (bool, bool) {
        let instruction = &operation.instruction;
        let is_anchored = |register: Register| register == Register::RSP || self.anchored.has(register);
        let destination = instruction.op0_register();
        match instruction.mnemonic() {
            _ if !destination.is_gpr64() || operation.is_linked() => (false, false),
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                let source = instruction.op1_register();
                (is_anchored(source), is_anchored(source) || self.near.has(source))
            }
            Mnemonic::Lea => (false, near_base(operation).is_some_and(is_anchored)),
            Mnemonic::Inc | Mnemonic::Dec => (false, is_anchored(destination)),
            Mnemonic::Add | Mnemonic::Sub => {
                (false, is_anchored(destination) && instruction.try_immediate(1).is_ok_and(is_step))
            }
            _ => (false, false),
        }
    }
}

/// The base of an operand that is no more than a step from it.
fn near_base(operation: &Operation) -> Option<Register> {
    let instruction = &operation.instruction;
    let is_near = instruction.memory_base().is_gpr64()
        && instruction.memory_index() == Register::None
        && instruction.segment_prefix() != Register::FS
        && operation.displacement.is_none()
        && is_step(instruction.memory_displacement64());
    is_near.then(|| instruction.memory_base())
}

fn is_step(distance: u64) -> bool {
    (distance as i64).unsigned_abs() < STEP
}

/// Not a hint, a masked access, or a `bt` that reaches elsewhere.
fn always_accesses(node: &Node) -> bool {
    let instruction = &node.operation.instruction;
    node.role == Role::Original && forms::is_allowed(instruction) && !may_access_nothing(instruction)
}
