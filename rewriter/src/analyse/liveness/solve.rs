//! Interprocedural liveness, in two phases. The first works backwards and finds what each
//! instruction reads before its function returns, and what survives to the return. The second works
//! forwards and finds what the callers read after it.

use std::collections::VecDeque;

use super::graph::{Graph, Uses, Vertex};
use crate::lift::{Edges, NodeId};
use crate::x86::registers::{Registers, Scratch};

#[derive(Clone, Copy, Default, PartialEq)]
struct Summary {
    /// Read before being written, on some path up to the function's return.
    reads: Registers,
    /// Not written, on some path up to the function's return.
    survives: Scratch,
    /// Read by some caller after that return.
    after_return: Scratch,
}

impl Summary {
    fn live(self) -> Registers {
        self.reads | self.survives.get() & self.after_return.get()
    }
}

pub struct Liveness {
    /// The edges to other successors than the next vertex.
    jumps: Edges,
    vertices: Vec<Vertex>,
    summaries: Vec<Summary>,
}

impl Liveness {
    /// `exposed` lists functions with what callers in other objects read after they return.
    pub(super) fn solve(Graph { vertices, uses, edges }: Graph, exposed: &[(NodeId, Registers)]) -> Self {
        let mut liveness = Self {
            jumps: Edges::new(vertices.len(), edges.iter().copied()),
            summaries: vec![Summary::default(); vertices.len()],
            vertices,
        };
        let calls = liveness.calls();
        let dependents = edges.iter().map(|&(from, to)| (to, from)).chain(calls.iter().copied());
        let dependents = Edges::new(liveness.vertices.len(), dependents);
        drop(edges);
        liveness.summarise(&uses, &dependents);
        drop((uses, dependents));

        let wanted = calls.iter().map(|&(callee, call)| (callee, liveness.wanted_of_callee(call)));
        liveness.spread(wanted.chain(exposed.iter().copied()).collect());
        liveness
    }

    pub fn before(&self, id: NodeId) -> Registers {
        self.summaries[id as usize].live()
    }

    pub fn after(&self, id: NodeId) -> Registers {
        self.successors(id).fold(Registers::NONE, |live, successor| live | self.before(successor))
    }

    fn successors(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.vertices[id as usize].steps_on.then_some(id + 1).into_iter().chain(self.jumps.from(id).iter().copied())
    }

    /// What must be intact when an indirect branch or a return arrives.
    pub fn at_destination(&self, id: NodeId) -> Registers {
        let vertex = self.vertices[id as usize];
        match vertex.callee() {
            Some(callee) => {
                let callee = self.summaries[callee as usize];
                vertex.passes.get() | callee.reads | callee.survives.get() & self.after_call(id)
            }
            None if vertex.returns() => Registers::CONVENTIONAL | self.after_return(id) | self.after(id),
            None => vertex.passes.get() | self.after(id),
        }
    }

    pub(super) fn after_return(&self, id: NodeId) -> Registers {
        self.summaries[id as usize].after_return.get()
    }

    pub fn after_call(&self, id: NodeId) -> Registers {
        let (reads, survives) = self.joined(id);
        reads | survives & self.after_return(id)
    }

    fn wanted_of_callee(&self, id: NodeId) -> Registers {
        self.after_call(id) - self.vertices[id as usize].spoils()
    }

    /// Each callee, with a call of it.
    fn calls(&self) -> Vec<(NodeId, NodeId)> {
        self.vertices.iter().zip(0..).filter_map(|(vertex, id)| Some((vertex.callee()?, id))).collect()
    }

    /// What the successors read, and what survives them.
    fn joined(&self, id: NodeId) -> (Registers, Registers) {
        let (mut reads, mut survives) = (Registers::NONE, Registers::NONE);
        self.successors(id).for_each(|successor| {
            reads |= self.summaries[successor as usize].reads;
            survives |= self.summaries[successor as usize].survives.get();
        });
        (reads, survives)
    }

    fn summarise(&mut self, uses: &[Uses], dependents: &Edges) {
        let (mut pending, mut unseen) = (Vec::new(), 0..self.vertices.len() as NodeId);
        let mut is_pending = vec![true; self.vertices.len()];
        // A hub has many successors, so it waits until the nodes have settled and the other hubs have had their turn.
        let mut hubs = VecDeque::new();
        while let Some(id) = pending.pop().or_else(|| unseen.next_back()).or_else(|| hubs.pop_front()) {
            is_pending[id as usize] = false;
            let summary = self.summary(id, uses[id as usize]);
            if std::mem::replace(&mut self.summaries[id as usize], summary) != summary {
                let previous = id.checked_sub(1).filter(|&previous| self.vertices[previous as usize].steps_on);
                for &dependent in dependents.from(id).iter().chain(&previous) {
                    if !std::mem::replace(&mut is_pending[dependent as usize], true) {
                        let is_hub = self.jumps.from(dependent).len() > 2;
                        if is_hub { hubs.push_back(dependent) } else { pending.push(dependent) }
                    }
                }
            }
        }
    }

    fn summary(&self, id: NodeId, used: Uses) -> Summary {
        let vertex = self.vertices[id as usize];
        let (mut reads, mut survives) = self.joined(id);
        if let Some(callee) = vertex.callee() {
            let callee = self.summaries[callee as usize];
            // An exception or a `longjmp` may carry any preserved register elsewhere.
            let kept = callee.survives.get() - vertex.spoils();
            reads = Registers::CONVENTIONAL | callee.reads | kept & reads;
            survives = survives & kept;
        }
        if vertex.returns() {
            reads |= Registers::CONVENTIONAL;
            survives = Registers::SCRATCH;
        }
        Summary {
            reads: used.reads | vertex.passes.get() | (reads - used.kills),
            survives: Scratch::of(survives - used.kills),
            after_return: Scratch::default(),
        }
    }

    /// Each entry is a place, and what a caller reads after the function there returns. More may follow later.
    pub(super) fn spread(&mut self, mut pending: Vec<(NodeId, Registers)>) {
        while let Some((id, wanted)) = pending.pop() {
            let after_return = &mut self.summaries[id as usize].after_return;
            let added = (wanted & Registers::SCRATCH) - after_return.get();
            if added.is_empty() {
                continue;
            }
            *after_return = Scratch::of(after_return.get() | added);
            pending.extend(self.successors(id).map(|successor| (successor, added)));
            pending.extend(self.vertices[id as usize].callee().map(|callee| (callee, self.wanted_of_callee(id))));
        }
    }
}
