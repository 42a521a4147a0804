//! Joins nodes by their direct edges, and marks what the roots reach.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::explore::Roots;
use super::{Flow, MaybeNode, NodeId, Program, Role};
use crate::elf::{Object, Place};

/// How far into a callee to look for a use of its return address.
const PROLOGUE_LENGTH: usize = 8;

/// For each node, a list of nodes.
pub struct Edges {
    starts: Vec<u32>,
    ends: Vec<NodeId>,
}

impl Edges {
    pub fn new(nodes: usize, pairs: impl Iterator<Item = (NodeId, NodeId)> + Clone) -> Self {
        let mut starts = vec![0; nodes + 1];
        pairs.clone().for_each(|(from, _)| starts[from as usize] += 1);
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut ends = vec![0; total as usize];
        // Nested iterators are much faster this way than in a loop.
        pairs.for_each(|(from, to)| {
            starts[from as usize] -= 1;
            ends[starts[from as usize] as usize] = to;
        });
        Self { starts, ends }
    }

    pub fn from(&self, node: NodeId) -> &[NodeId] {
        &self.ends[self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize]
    }
}

pub fn connect(object: &Object, roots: &Roots, program: &mut Program) {
    for index in 0..program.sections.len() {
        let (section, nodes) = (program.sections[index].id, program.sections[index].nodes.clone());
        for id in nodes.clone() {
            let node = &program[id];
            let next = if !node.flow.falls_through() {
                None
            } else if id + 1 < nodes.end && program[id + 1].offset == node.end() {
                Some(id + 1)
            } else {
                program.node_at(Place { section, offset: node.end().into() })
            };
            let destination = node.operation.displacement.filter(|_| node.flow.is_direct());
            let target = destination.and_then(|it| program.node_at(it.place(object)?));
            (program[id].next_node, program[id].target_node) = (MaybeNode::new(next), MaybeNode::new(target));
            if let Some(target) = target {
                program[target].is_label = true;
            }
        }
    }
    for &place in &roots.functions {
        if let Some(id) = program.node_at(place) {
            program[id].starts_function = true;
        }
    }
    let starts = roots.functions.iter().chain(&roots.labels);
    let starts: Vec<NodeId> = starts.filter_map(|&place| program.node_at(place)).collect();
    for &id in &starts {
        (program[id].is_label, program[id].is_root) = (true, true);
    }
    mark_reached(program, starts);

    for id in program.node_ids() {
        if program[id].flow == Flow::Call
            && (program[id].target().is_some_and(|callee| uses_return_address(object, program, id, callee))
                || asks_for_stack(program, id))
        {
            program[id].role = Role::CallForAddress;
        }
    }
}

fn mark_reached(program: &mut Program, mut pending: Vec<NodeId>) {
    // The processor fetches nodes ahead if they come in order.
    pending.sort_unstable_by(|one, other| other.cmp(one));
    while let Some(id) = pending.pop() {
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| !std::mem::replace(&mut program[id].is_reached, true)) {
            pending.extend(program[id].target());
            next = program[id].next();
        }
    }
}

/// Whether the code pops its return address, changes it, or reads through it: the ways to find
/// one's own address, or arguments that follow the call.
fn uses_return_address(object: &Object, program: &Program, call: NodeId, entry: NodeId) -> bool {
    let mut copy = None;
    for id in std::iter::successors(Some(entry), |&id| program[id].next()).take(PROLOGUE_LENGTH) {
        let node = &program[id];
        let instruction = &node.operation.instruction;
        let base = instruction.memory_base();
        let is_slot = base == Register::RSP
            && instruction.memory_index() == Register::None
            && instruction.memory_displacement64() == 0;
        let is_adjusted = is_slot
            && instruction.op0_kind() == OpKind::Memory
            && matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Inc | Mnemonic::Xchg)
            && !instruction.has_lock_prefix();
        if instruction.code() == Code::Pop_r64 || is_adjusted || copy == Some(base) {
            return true;
        }
        if let (Flow::Return, Some(copy)) = (node.flow, copy) {
            return program[call].next().is_some_and(|next| counts_from(&program[next].operation.instruction, copy));
        }
        if node.flow != Flow::Next || node.effects.writes.has(Register::RSP) {
            break;
        }
        copy = copy.filter(|&register| !node.effects.writes.has(register));
        if is_slot && instruction.code() == Code::Mov_r64_rm64 {
            // A function may only want to know its caller. A mere label is called for the address.
            let piece = program.sections[program.section_index_of(entry)].piece(object);
            if !program[entry].starts_function || piece.is_some_and(|piece| !piece.is_described) {
                return true;
            }
            copy = Some(instruction.op0_register());
        }
    }
    false
}

/// A split stack's prologue passes two sizes in `%r10` and `%r11`. Its callee goes on after the `ret` that follows.
fn asks_for_stack(program: &Program, call: NodeId) -> bool {
    let sets = |back: NodeId, register| {
        let node = call.checked_sub(back).map(|id| &program[id]);
        node.is_some_and(|node| node.effects.kills.has(register) && !node.operation.has_memory_operand())
    };
    program[call].next().is_some_and(|next| program[next].flow == Flow::Return)
        && sets(2, Register::R10)
        && sets(1, Register::R11)
}

fn counts_from(instruction: &Instruction, address: Register) -> bool {
    instruction.memory_base() == address
        || matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Sub)
            && instruction.op0_register() == address
            && instruction.try_immediate(1).is_ok()
}
