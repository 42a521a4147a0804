//! Finds loads whose result is the next round's address: list walks, hash chains, table-driven decoders.

use std::ops::Range;

use iced_x86::{Code, Register};

use crate::lift::{Flow, NodeId, Program};
use crate::x86::registers::Registers;

/// In a longer round, a few cycles matter little and the loop is seldom bound by latency.
const LONGEST_ROUND: u8 = 64;

/// How many instructions the search from one load may visit.
const SEARCH_LIMIT: usize = 256;

pub struct Chains<'a> {
    program: &'a Program,
    nodes: Range<NodeId>,
    /// For each node, whether a branch after it in its function goes back to before it.
    is_in_loop: Vec<bool>,
    /// For each node in a loop, the registers that anything in that nest of loops makes from others.
    computed: Vec<Registers>,
    /// For each node, the last load whose search came by, and what was derived from it there.
    visits: Vec<(NodeId, Registers)>,
    pending: Vec<(NodeId, Registers, u8)>,
}

impl<'a> Chains<'a> {
    pub fn new(program: &'a Program, nodes: Range<NodeId>) -> Self {
        let mut earliest = NodeId::MAX;
        let mut is_in_loop = vec![false; nodes.len()];
        for id in nodes.clone().rev() {
            let node = &program[id];
            earliest = earliest.min(node.target().filter(|_| node.flow != Flow::Call).unwrap_or(NodeId::MAX));
            is_in_loop[(id - nodes.start) as usize] = earliest <= id;
            if node.starts_function {
                earliest = NodeId::MAX;
            }
        }
        let mut computed = Vec::with_capacity(nodes.len());
        for run in is_in_loop.chunk_by(|a, b| a == b) {
            let first = nodes.start as usize + computed.len();
            let made = program.nodes[first..][..if run[0] { run.len() } else { 0 }].iter().filter(|node| {
                !(node.effects.reads - Registers::of(Register::RSP)).is_empty()
                    && node.operation.instruction.code() != Code::Leaveq
            });
            let made = made.fold(Registers::NONE, |all, node| all | node.effects.writes);
            computed.resize(computed.len() + run.len(), made);
        }
        let visits = vec![(NodeId::MAX, Registers::NONE); nodes.len()];
        Self { program, nodes, is_in_loop, computed, visits, pending: Vec::new() }
    }

    pub fn is_in_loop(&self, id: NodeId) -> bool {
        self.is_in_loop[(id - self.nodes.start) as usize]
    }

    /// Whether a short path leads back to the load with its address made from its own result.
    pub fn feeds_itself(&mut self, load: NodeId) -> bool {
        let instruction = &self.program[load].operation.instruction;
        if !self.computed[(load - self.nodes.start) as usize].meets(Registers::in_address(instruction)) {
            return false;
        }
        self.pending.clear();
        self.pending.extend(self.program[load].next().map(|next| (next, Registers::of(instruction.op0_register()), 1)));
        for index in 0..SEARCH_LIMIT {
            let Some(&(id, derived, length)) = self.pending.get(index) else { break };
            if id == load && derived.meets(Registers::in_address(instruction)) {
                return true;
            }
            let node = &self.program[id];
            if id == load || length == LONGEST_ROUND || node.flow.is_call() || !self.is_news(id, load, derived) {
                continue;
            }
            let derived = match node.effects.reads.meets(derived) {
                true => derived | node.effects.writes,
                false => derived - node.effects.kills,
            } - Registers::of(Register::RSP);
            if !(derived - Registers::FLAGS).is_empty() {
                node.next().inspect(|&next| self.pending.push((next, derived, length + 1)));
                node.target().inspect(|&target| self.pending.push((target, derived, length + 1)));
            }
        }
        false
    }

    fn is_news(&mut self, id: NodeId, load: NodeId, derived: Registers) -> bool {
        let index = id.wrapping_sub(self.nodes.start) as usize;
        // From outside every loop there is no way back.
        let Some(visit) = self.visits.get_mut(index).filter(|_| self.is_in_loop[index]) else { return false };
        let known = if visit.0 == load { visit.1 } else { Registers::NONE };
        *visit = (load, known | derived);
        !(derived - known).is_empty()
    }
}
