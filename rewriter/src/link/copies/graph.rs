//! The copies as a graph: what each piece of code does and where it goes next, with no addresses yet.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::Register;

use super::blocks::{Block, Exit, Guard, Text};
use super::functions::FunctionId;
use crate::x86::assembler::Jump;

/// An index into [`Graph::nodes`].
pub type NodeId = usize;

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The order in which they are written.
    pub order: Vec<NodeId>,
    /// For a block's address, the copy that any branch to it may go to. An inlined one serves only its own call.
    pub main_copies: BTreeMap<u64, NodeId>,
}

#[derive(Default)]
pub struct Node {
    /// Whose code it is.
    pub function: FunctionId,
    /// Whose main copy it is part of.
    pub host: FunctionId,
    /// It starts a function, or an inlined call of one.
    pub is_entry: bool,
    /// Each with the original instruction that has the same state.
    pub steps: Vec<(u64, Step)>,
    /// The same for the branches after the steps.
    pub last: u64,
    pub branch: Option<(Jump, Edge)>,
    pub next: Option<Edge>,
    /// How often it is expected to run.
    pub weight: f64,
    pub alignment: Option<Alignment>,
}

#[derive(Clone, Copy)]
pub struct Alignment {
    pub boundary: u32,
    pub most_padding: u32,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub to: To,
    pub weight: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum To {
    Node(NodeId),
    /// The main copy of the block at this address, or else the original.
    Block(u64),
    Original(u64),
}

pub enum Step {
    /// Instructions, each with the state of its own original.
    Copy(Range<u64>),
    /// Part of a guard that lies elsewhere.
    CopyShared(Range<u64>),
    /// The rest of a jump's guard in the runtime, made to call. If its check fails, the original makes the call.
    CallThrough(Range<u64>, Register),
    Call(To),
    /// Sets the zero flag if the register's low half names this address.
    CompareTarget(Register, u64),
    /// Starts a guard whose first instruction has already run.
    ZeroExtend(Register),
    LoadAddress(Register, u64),
    /// By way of `%r11`.
    PushAddress(u64),
    /// Sets the zero flag if this is the return address.
    CompareReturnAddress(u64),
    /// Into `%r11`.
    Pop,
    Save(Register),
    Restore(Register),
    /// Adds one to the counter at this address, and changes nothing else.
    Count(u64),
    /// Notes the register's low half among the targets at this address. Changes the flags.
    NoteTarget(Register, u64),
}

impl Graph {
    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn node_of(&self, to: To) -> Option<NodeId> {
        match to {
            To::Node(id) => Some(id),
            To::Block(address) => self.main_copies.get(&address).copied(),
            To::Original(_) => None,
        }
    }
}

impl Node {
    /// Adds a step in the state that the branches have.
    pub fn push(&mut self, step: Step) {
        self.steps.push((self.last, step));
    }

    pub fn go_to(&mut self, to: To, weight: f64) {
        self.next = Some(Edge { to, weight });
    }

    /// The first instruction of a guard, which leaves the target's low half in a register, unless it is there already.
    pub fn load_target(&mut self, text: &Text, block: &Block, guard: &Guard) {
        let mut first = text.instructions(guard.code.clone()).take(1);
        if let Some(first) = first.find(|it| it.op0_register() != it.op1_register()) {
            self.copy_guard(block, guard, first.ip()..first.next_ip());
        }
    }

    /// Ends an indirect call or jump whose target is loaded.
    pub fn finish_guard(&mut self, text: &Text, block: &Block, guard: &Guard, target: Register) {
        let load = guard.code.start..second_instruction(text, guard);
        let rest = load.end..guard.code.end;
        if !matches!(self.steps.last(), Some((_, Step::Copy(last) | Step::CopyShared(last))) if *last == load) {
            self.push(Step::ZeroExtend(target));
        }
        if matches!(block.exit, Exit::IndirectCall(_)) && guard.code.start != block.body.end {
            self.push(Step::CallThrough(rest, target));
        } else {
            self.copy_guard(block, guard, rest);
        }
    }

    /// Adds the return site of a block's call, if it has one.
    pub fn end_call(&mut self, text: &Text, block: &Block) {
        self.push(Step::Copy(text.return_address(block)..block.next));
        self.last = block.next;
    }

    /// Ends a block with a return, or with a branch through the target slot, as the original does.
    pub fn copy_exit(&mut self, text: &Text, block: &Block, guard: &Guard) {
        if guard.code.start == block.body.end {
            self.push(Step::Copy(guard.code.clone()));
        } else if text.module.has_threads() {
            // The runtime's guard has unwind rules of its own.
            self.go_to(To::Original(guard.code.start), 0.0);
        } else {
            self.push(Step::CopyShared(guard.code.clone()));
        }
    }

    fn copy_guard(&mut self, block: &Block, guard: &Guard, part: Range<u64>) {
        self.push(if guard.code.start == block.body.end { Step::Copy(part) } else { Step::CopyShared(part) });
    }
}

fn second_instruction(text: &Text, guard: &Guard) -> u64 {
    text.instructions(guard.code.clone()).next().map_or(guard.code.end, |first| first.next_ip())
}
