//! Tells code that means `%r11` or the flags to get through a call from code that only seems to. Compilers copy
//! registers that hold nothing, and read those of unset variables on paths that are never taken.

use std::collections::BTreeSet;

use iced_x86::{Mnemonic, Register};

use crate::lift::{Flow, NodeId, Program};
use crate::x86::registers::Registers;

/// How far from a branch to look for what was set up for it, or is read after it.
pub const NEARBY: usize = 32;
/// How many instructions the search of all paths from a call may visit.
const STEPS: usize = 512;

/// The instructions that run straight on to this one, latest first.
fn leading_to(program: &Program, first: NodeId, id: NodeId) -> impl Iterator<Item = NodeId> {
    (first..id)
        .rev()
        .take(NEARBY)
        .take_while(|&id| program[id].flow == Flow::Next && program[id].next() == Some(id + 1))
}

/// `%r11`, or the flags, if they were set just before a branch and not used: they are for its destination.
pub fn unread_scratch(program: &Program, first: NodeId, branch: NodeId) -> Registers {
    use Mnemonic::*;
    let mut unread = Registers::NONE;
    let mut open = Registers::SCRATCH - program[branch].effects.reads;
    for node in leading_to(program, first, branch).map(|id| &program[id]) {
        let meant = match node.operation.instruction.mnemonic() {
            Cmp | Test | Bt | Stc | Clc | Cmc | Sahf => Registers::FLAGS,
            // These leave something in %r11 that nobody asked for.
            Syscall | Pop => Registers::NONE,
            _ => Registers::R11,
        };
        unread |= node.effects.writes & open & meant;
        open = open - node.effects.mentions();
    }
    unread - Registers::ASSUMED
}

/// Whether the code straight after a call reads `%r11`.
pub fn reads_r11_next(program: &Program, call: NodeId) -> bool {
    let after = std::iter::successors(program[call].next(), |&id| program[id].next()).map(|id| &program[id]);
    let first = after.take(NEARBY).find(|node| node.flow.is_call() || node.effects.mentions().meets(Registers::R11));
    first.is_some_and(|node| node.effects.reads.meets(Registers::R11))
}

/// Whether every path from a call uses `%r11`, or every path uses a flag.
pub fn is_surely_used_after(program: &Program, call: NodeId) -> bool {
    [Registers::FLAGS, Registers::R11].into_iter().any(|registers| is_surely_used(program, call, registers, false))
}

fn is_surely_used(program: &Program, call: NodeId, registers: Registers, counts_copies: bool) -> bool {
    let (mut pending, mut labels, mut is_used) = (Vec::from_iter(program[call].next()), Vec::new(), false);
    for _ in 0..STEPS {
        let Some(id) = pending.pop() else { return is_used };
        let node = &program[id];
        if node.is_label && labels.contains(&id) {
            continue;
        }
        labels.extend(node.is_label.then_some(id));
        let instruction = &node.operation.instruction;
        let is_copy = instruction.mnemonic() == Mnemonic::Mov && !Registers::in_address(instruction).meets(registers);
        if node.effects.reads.meets(registers)
            && instruction.mnemonic() != Mnemonic::Push
            && (counts_copies || !is_copy)
        {
            is_used = true;
            continue;
        }
        match node.flow {
            _ if node.starts_function || node.effects.mentions().meets(registers) => return false,
            Flow::Return | Flow::IndirectJump => return false,
            Flow::Jump | Flow::Branch if node.target().is_none() => return false,
            Flow::Call | Flow::IndirectCall if program.following(node).is_none_or(|it| it.is_label) => {
                return false;
            }
            Flow::Call | Flow::IndirectCall => pending.extend(node.next()),
            _ => pending.extend([node.target(), node.next()].into_iter().flatten()),
        }
    }
    false
}

/// Whether no compiler would have written a call like this, if it did not know the callee.
pub fn is_deliberate(program: &Program, call: NodeId) -> bool {
    let first = program.sections[program.section_index_of(call)].nodes.start;
    let is_set = leading_to(program, first, call).any(|id| program[id].effects.writes.has(Register::R11));
    let is_set_for_it = unread_scratch(program, first, call).meets(Registers::R11);
    is_surely_used(program, call, Registers::FLAGS, false)
        || is_set && is_surely_used(program, call, Registers::R11, is_set_for_it)
}

/// Those of the `exits` that control can get to from the `starts`, through calls too.
pub fn reached_from(program: &Program, mut starts: Vec<NodeId>, exits: &[(NodeId, Registers)]) -> BTreeSet<NodeId> {
    let mut seen = BTreeSet::new();
    while let Some(id) = starts.pop() {
        let node = &program[id];
        let may_not_return = node.flow.is_call() && program.following(node).is_none_or(|it| it.is_label);
        if !may_not_return && seen.insert(id) {
            starts.extend([node.next(), node.target()].into_iter().flatten());
        }
    }
    exits.iter().map(|&(id, _)| id).filter(|id| seen.contains(id)).collect()
}
