//! Sorts calls by their callees. In a shared object nearly all of those are in sight, even the ones that the
//! compiler could not see, and paths that are never taken would join them all up.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::{Edges, Flow, Node, NodeId, Program, Role};
use crate::elf::Object;

/// In instructions.
const LONGEST_DEAD_END: usize = 1024;

/// For a shared object.
pub fn classify(program: &mut Program) {
    let dependents = dependents(program);
    let returns = least_solution(program, &dependents, |id, returns| may_return(program, id, returns));
    let calls_out = least_solution(program, &dependents, |id, found| may_call_out(program, id, &returns, found));
    for node in program.nodes.iter_mut().filter(|node| is_plain_call(node)) {
        node.is_dead_end = node.target().is_some_and(|callee| !returns[callee as usize]);
        node.calls_out = node.target().is_some_and(|callee| calls_out[callee as usize]);
    }
}

/// For a relocatable object, where the linker may choose another callee than the one in sight.
pub fn mark_dead_ends(object: &Object, program: &mut Program) {
    let is_replaceable = |node: &Node| node.target().is_some() && node.replaceable_destination(object).is_some();
    let returns = least_solution(program, &dependents(program), |id, returns| {
        is_replaceable(&program[id]) || may_return(program, id, returns)
    });
    for node in program.nodes.iter_mut().filter(|node| is_plain_call(node) && !is_replaceable(node)) {
        node.is_dead_end = node.target().is_some_and(|callee| !returns[callee as usize]);
    }
}

impl Program {
    /// Whether every path from a function's entry ends in a trap, or in a call that nothing but a label follows.
    pub fn never_returns(&self, entry: NodeId) -> bool {
        let (mut pending, mut labels) = (vec![entry], Vec::new());
        for _ in 0..LONGEST_DEAD_END {
            let Some(id) = pending.pop() else { return true };
            let node = &self[id];
            if node.is_label && labels.contains(&id) {
                continue;
            }
            labels.extend(node.is_label.then_some(id));
            match node.flow {
                Flow::Return | Flow::IndirectJump => return false,
                Flow::Jump | Flow::Branch if node.target().is_none() => return false,
                Flow::Call | Flow::IndirectCall if self.following(node).is_none_or(|it| it.is_label) => {}
                Flow::Call | Flow::IndirectCall => pending.extend(node.next()),
                _ => pending.extend([node.target(), node.next()].into_iter().flatten()),
            }
        }
        false
    }
}

fn is_plain_call(node: &Node) -> bool {
    node.flow == Flow::Call && node.role != Role::CallForAddress
}

/// For each node, those that lead straight to it, but for the node before it.
fn dependents(program: &Program) -> Edges {
    let mut pairs = Vec::new();
    for (node, id) in program.nodes.iter().zip(0..) {
        pairs.extend(node.next().filter(|&to| to != id + 1).map(|to| (to, id)));
        pairs.extend(node.target().map(|to| (to, id)));
    }
    Edges::new(program.nodes.len(), pairs.iter().copied())
}

/// The nodes of which a fact holds, where that depends on the nodes that they lead to.
fn least_solution(program: &Program, dependents: &Edges, holds: impl Fn(NodeId, &[bool]) -> bool) -> Vec<bool> {
    let mut facts = vec![false; program.nodes.len()];
    let (mut pending, mut unseen) = (Vec::new(), program.node_ids());
    while let Some(id) = pending.pop().or_else(|| unseen.next_back()) {
        if !facts[id as usize] && holds(id, &facts) {
            facts[id as usize] = true;
            let previous = id.checked_sub(1).filter(|&previous| program[previous].next() == Some(id));
            pending.extend(dependents.from(id).iter().chain(&previous).filter(|&&it| !facts[it as usize]));
        }
    }
    facts
}

/// Whether control may get from the node back to its function's caller.
fn may_return(program: &Program, id: NodeId, returns: &[bool]) -> bool {
    let node = &program[id];
    let from = |to: Option<NodeId>| to.is_none_or(|to| returns[to as usize]);
    match node.flow {
        Flow::Stop => false,
        Flow::Return | Flow::IndirectJump => true,
        Flow::Next => from(node.next()),
        Flow::Jump => from(node.target()),
        Flow::Branch => from(node.target()) || from(node.next()),
        Flow::Call if node.role == Role::CallForAddress => true,
        Flow::Call | Flow::IndirectCall => {
            let is_last = program.following(node).is_none_or(|next| next.starts_function);
            from(node.target()) && from(node.next()) && !(is_last && node.target().is_none())
        }
    }
}

/// Whether unknown code may run on the way there, with `%r11` not saved first.
fn may_call_out(program: &Program, id: NodeId, returns: &[bool], calls_out: &[bool]) -> bool {
    let node = &program[id];
    let from = |to: Option<NodeId>| to.is_some_and(|to| calls_out[to as usize]);
    // A label after a call may mean that it does not return.
    let goes_on = || program.following(node).is_some_and(|next| !next.is_label);
    returns[id as usize]
        && match node.flow {
            Flow::Call | Flow::IndirectCall if node.target().is_none() => goes_on() || from(node.next()),
            Flow::Jump if node.target().is_none() => true,
            _ => from(node.target()) || from(node.next()),
        }
        && !saves_r11(&node.operation.instruction)
}

/// The register is tested first, as that branch is one that the processor can predict.
fn saves_r11(instruction: &Instruction) -> bool {
    instruction.op0_register() == Register::R11 && instruction.mnemonic() == Mnemonic::Push
        || instruction.op1_register() == Register::R11
            && instruction.mnemonic() == Mnemonic::Mov
            && instruction.op0_kind() == OpKind::Memory
}
