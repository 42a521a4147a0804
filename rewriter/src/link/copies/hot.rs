//! Chooses what to copy from a profile: the blocks that ran in the functions that matter, with hot callees
//! inlined and the usual targets of indirect branches tried first.

use iced_x86::Register;

use super::blocks::{Block, Exit, Guard};
use super::functions::{FunctionId, Functions};
use super::graph::{Edge, Graph, Node, NodeId, Step, To};
use super::profile::Counts;
use crate::x86::assembler::Jump;

/// Work is counted in bytes of code run. A function is copied if it does this fraction of the whole.
const LEAST_SHARE: f64 = 1e-4;
/// The work that inlining saves a call.
const CALL_COST: f64 = 32.0;
/// The fraction of the whole that each byte of an inlined callee must save.
const LEAST_SAVING: f64 = 2e-6;
const LARGEST_INLINED: u64 = 4096;
const DEEPEST_INLINING: usize = 6;
/// What happens in fewer of a function's calls than this is rare.
const RARE: f64 = 0.01;
/// The fraction of an indirect call that a target must have to be tried first, and the same for a jump.
const USUAL_CALLEE: f64 = 0.25;
const USUAL_DESTINATION: f64 = 0.6;
/// The copies may be as large as this fraction of the module's code, or this many bytes.
const MOST_GROWTH: (f64, f64) = (0.1, 65536.0);

/// One copy of a function.
struct Instance {
    function: FunctionId,
    host: FunctionId,
    /// Its fraction of the function's runs.
    fraction: f64,
    /// For each block.
    nodes: Vec<Option<NodeId>>,
    inlined: Option<Continuation>,
}

/// What follows an inlined call.
#[derive(Clone, Copy)]
struct Continuation {
    return_address: u64,
    to: To,
}

struct Planner<'a> {
    functions: &'a Functions<'a>,
    /// By function and block. Empty for a function that never ran.
    counts: &'a [Vec<Counts>],
    total_work: f64,
    /// For each function, the fraction of its runs that has not been inlined.
    left: Vec<f64>,
    /// The functions that are being copied into each other.
    open: Vec<FunctionId>,
    /// In bytes.
    budget: f64,
    graph: Graph,
}

pub fn graph(functions: &Functions, counts: &[Vec<Counts>]) -> Graph {
    // The module's own size would not do, as it takes in the room for these copies.
    let size: u64 = functions.all.iter().map(|function| function.code.end - function.code.start).sum();
    let mut planner = Planner {
        functions,
        counts,
        total_work: 0.0,
        left: vec![1.0; counts.len()],
        open: Vec::new(),
        budget: (size as f64 * MOST_GROWTH.0).max(MOST_GROWTH.1),
        graph: Graph::default(),
    };
    planner.total_work = (0..counts.len()).map(|id| planner.work(id)).sum();
    let chosen = planner.choose();
    for id in planner.callers_first(chosen) {
        if planner.work(id) * planner.left[id] >= planner.total_work * LEAST_SHARE {
            planner.copy(id, id, planner.left[id], None);
        }
    }
    planner.graph
}

impl<'a> Planner<'a> {
    fn blocks(&self, id: FunctionId) -> impl Iterator<Item = (&'a Block, &'a Counts)> + use<'a> {
        self.functions.all[id].blocks.iter().zip(&self.counts[id])
    }

    fn work(&self, id: FunctionId) -> f64 {
        self.blocks(id).map(|(block, counts)| block.size() as f64 * counts.runs).sum()
    }

    /// Of the blocks that ran more often than this.
    fn size_above(&self, id: FunctionId, runs: f64) -> f64 {
        self.blocks(id).filter(|(_, counts)| counts.runs > runs).map(|(block, _)| block.size() as f64).sum()
    }

    /// How often it was entered at its start, which may be a loop's too.
    fn calls_of(&self, id: FunctionId) -> f64 {
        let start = self.functions.all[id].code.start;
        let rounds = self.blocks(id).map(|(block, counts)| match block.exit {
            Exit::Jump(to) | Exit::Branch(_, to) if to == start => counts.runs - counts.not_taken,
            _ => 0.0,
        });
        self.counts[id].first().map_or(0.0, |first| first.runs - rounds.sum::<f64>()).max(1.0)
    }

    /// The busiest functions that fit, busiest first.
    fn choose(&mut self) -> Vec<FunctionId> {
        let mut chosen: Vec<(FunctionId, f64)> = (0..self.counts.len()).map(|id| (id, self.work(id))).collect();
        chosen.retain(|&(_, work)| work > 0.0 && work >= self.total_work * LEAST_SHARE);
        chosen.sort_by(|one, other| other.1.total_cmp(&one.1));
        chosen.retain(|&(id, _)| self.spend(self.size_above(id, 0.0)));
        chosen.into_iter().map(|(id, _)| id).collect()
    }

    fn spend(&mut self, size: f64) -> bool {
        let fits = size <= self.budget;
        self.budget -= if fits { size } else { 0.0 };
        fits
    }

    /// So that a function is copied when it is known how much of it was inlined.
    fn callers_first(&self, chosen: Vec<FunctionId>) -> Vec<FunctionId> {
        let mut is_waiting = vec![false; self.counts.len()];
        chosen.iter().for_each(|&id| is_waiting[id] = true);
        let mut pending: Vec<(FunctionId, bool)> = chosen.into_iter().rev().map(|id| (id, false)).collect();
        let mut order = Vec::new();
        while let Some((id, is_finished)) = pending.pop() {
            if is_finished {
                order.push(id);
            } else if std::mem::take(&mut is_waiting[id]) {
                pending.push((id, true));
                let least = self.calls_of(id) * RARE;
                for (block, counts) in self.blocks(id).filter(|(_, counts)| counts.runs > least) {
                    let callee = if let Exit::Call(callee) = block.exit { Some(callee) } else { None };
                    let targets = block.successors().chain(callee).chain(counts.targets.iter().map(|it| it.0));
                    pending.extend(targets.filter_map(|it| self.functions.starting_at(it)).map(|id| (id, false)));
                }
            }
        }
        order.reverse();
        order
    }

    /// Returns where the copy starts.
    fn copy(&mut self, id: FunctionId, host: FunctionId, fraction: f64, inlined: Option<Continuation>) -> To {
        let function = &self.functions.all[id];
        let mut instance = Instance { function: id, host, fraction, nodes: Vec::new(), inlined };
        for (block, counts) in self.blocks(id) {
            // An inlined call that went on in the original would end in a `ret` with no `call` before it, and
            // the processor would guess wrong at every return after that. So it gets the cold blocks too.
            let is_wanted = (counts.runs > 0.0 || inlined.is_some()) && !matches!(block.exit, Exit::Original);
            let node = is_wanted.then(|| self.graph.add(Node::default()));
            self.graph.main_copies.extend(node.filter(|_| inlined.is_none()).map(|node| (block.body.start, node)));
            instance.nodes.push(node);
        }
        self.open.push(id);
        for ((block, counts), &slot) in self.blocks(id).zip(&instance.nodes) {
            let Some(slot) = slot else { continue };
            let mut node = instance.node(block.body.end, counts.runs * fraction);
            node.is_entry = block.body.start == function.code.start;
            node.steps.push((block.body.start, Step::Copy(block.body.clone())));
            self.end(&mut node, &instance, block, counts);
            self.graph.nodes[slot] = node;
        }
        self.open.pop();
        instance.nodes[0].map_or(To::Block(function.code.start), To::Node)
    }

    fn end(&mut self, node: &mut Node, instance: &Instance, block: &Block, counts: &Counts) {
        let text = &self.functions.text;
        let weight = node.weight;
        match &block.exit {
            Exit::Fall => node.next = Some(self.edge(instance, block.next, weight)),
            Exit::Jump(target) => node.next = Some(self.edge(instance, *target, weight)),
            Exit::Branch(jump, target) => {
                let not_taken = counts.not_taken * instance.fraction;
                node.branch = Some((*jump, self.edge(instance, *target, weight - not_taken)));
                node.next = Some(self.edge(instance, block.next, not_taken));
            }
            Exit::Call(target) => self.call(node, instance, block, *target),
            Exit::Return(guard) => match instance.inlined.filter(|_| guard.is_plain) {
                Some(continuation) => self.inlined_return(node, instance, block, continuation),
                None => node.copy_exit(text, block, guard),
            },
            Exit::IndirectCall(guard) | Exit::IndirectJump(guard) => {
                let usual = self.usual_targets(block, guard, counts);
                if let Some(register) = guard.target {
                    node.load_target(text, block, guard);
                    self.try_targets(node, instance, block, (guard, register), &usual);
                } else {
                    node.copy_exit(text, block, guard);
                    self.after_indirect_branch(node, instance, block);
                }
            }
            Exit::Original => unreachable!("such a block gets no node"),
        }
    }

    /// A tail call in an inlined function is inlined too.
    fn edge(&mut self, instance: &Instance, target: u64, weight: f64) -> Edge {
        let to = match (self.functions.all[instance.function].block_at(target), instance.inlined) {
            (Some(block), _) => instance.nodes[block].map(To::Node),
            (None, Some(continuation)) if weight > 0.0 => {
                let callee = self.functions.starting_at(target);
                let size = callee.and_then(|callee| self.inlined_size(callee, self.open.len()));
                callee.filter(|_| size.is_some()).and_then(|it| self.inline(it, instance.host, weight, continuation))
            }
            (None, _) => None,
        };
        Edge { to: to.unwrap_or(To::Block(target)), weight }
    }

    fn call(&mut self, node: &mut Node, instance: &Instance, block: &Block, target: u64) {
        let text = &self.functions.text;
        let after = self.after_call(instance, block);
        let continuation = Continuation { return_address: text.return_address(block), to: after };
        let callee = self.functions.starting_at(target).filter(|&it| self.is_worth_inlining(it, node.weight));
        let Some(entry) = callee.and_then(|it| self.inline(it, instance.host, node.weight, continuation)) else {
            node.push(Step::Call(To::Block(target)));
            node.end_call(text, block);
            return node.go_to(after, node.weight);
        };
        let is_r11_live = !self.functions.is_r11_dead_at(target);
        if is_r11_live {
            node.push(Step::Save(Register::R11));
        }
        node.push(Step::PushAddress(continuation.return_address));
        node.last = target;
        if is_r11_live {
            node.push(Step::Restore(Register::R11));
        }
        node.go_to(entry, node.weight);
    }

    fn after_call(&self, instance: &Instance, block: &Block) -> To {
        let next = self.functions.all[instance.function].block_at(block.next).and_then(|next| instance.nodes[next]);
        next.map_or(To::Block(block.next), To::Node)
    }

    /// If the callee has changed its return address, or moved to another stack, the original returns.
    fn inlined_return(&mut self, node: &mut Node, instance: &Instance, block: &Block, continuation: Continuation) {
        node.push(Step::CompareReturnAddress(continuation.return_address));
        node.branch = Some((Jump::IF_NOT_ZERO, Edge { to: To::Original(block.body.end), weight: 0.0 }));
        let mut pop = instance.node(block.body.end, node.weight);
        pop.push(Step::Pop);
        pop.last = self.functions.text.after_return_site(continuation.return_address);
        pop.go_to(continuation.to, node.weight);
        node.go_to(To::Node(self.graph.add(pop)), node.weight);
    }

    /// Each with its fraction of the block's runs. They start functions, whose addresses no copy changes.
    fn usual_targets(&self, block: &Block, guard: &Guard, counts: &Counts) -> Vec<(u64, f64)> {
        let least = if matches!(block.exit, Exit::IndirectCall(_)) { USUAL_CALLEE } else { USUAL_DESTINATION };
        let targets = counts.targets.iter().map(|&(target, count)| (target, (count / counts.runs).min(1.0)));
        let is_usual =
            |&(target, fraction): &(u64, f64)| fraction >= least && self.functions.starting_at(target).is_some();
        targets.filter(|it| guard.target.is_some() && is_usual(it)).take(2).collect()
    }

    /// Compares the loaded target with each of `usual`, and then falls back on the guard.
    fn try_targets(
        &mut self,
        node: &mut Node,
        instance: &Instance,
        block: &Block,
        (guard, register): (&Guard, Register),
        usual: &[(u64, f64)],
    ) {
        let text = &self.functions.text;
        let [(target, fraction), rest @ ..] = usual else {
            node.finish_guard(text, block, guard, register);
            return self.after_indirect_branch(node, instance, block);
        };
        let runs = self.counts[instance.function][self.index_of(instance, block)].runs * instance.fraction;
        let mut direct = instance.node(block.body.end, (runs * fraction).min(node.weight));
        // The guard would have left the whole address there.
        if register != Register::R11 || !self.functions.is_r11_dead_at(*target) {
            direct.push(Step::LoadAddress(register, *target));
        }
        match block.exit {
            Exit::IndirectCall(_) => self.call(&mut direct, instance, block, *target),
            _ => direct.next = Some(self.edge(instance, *target, direct.weight)),
        }
        let mut other = instance.node(block.body.end, node.weight - direct.weight);
        self.try_targets(&mut other, instance, block, (guard, register), rest);

        node.push(Step::CompareTarget(register, *target));
        let [direct, other] = [direct, other].map(|it| Edge { weight: it.weight, to: To::Node(self.graph.add(it)) });
        (node.branch, node.next) = (Some((Jump::IF_NOT_ZERO, other)), Some(direct));
    }

    fn index_of(&self, instance: &Instance, block: &Block) -> usize {
        self.functions.all[instance.function].block_at(block.body.start).expect("the block is the function's")
    }

    fn after_indirect_branch(&self, node: &mut Node, instance: &Instance, block: &Block) {
        if matches!(block.exit, Exit::IndirectCall(_)) {
            node.end_call(&self.functions.text, block);
            node.go_to(self.after_call(instance, block), node.weight);
        }
    }

    fn is_worth_inlining(&self, callee: FunctionId, calls: f64) -> bool {
        let Some(size) = self.inlined_size(callee, self.open.len()) else { return false };
        // The main copy of a callee goes once its last call is inlined.
        let is_last = calls >= self.calls_of(callee) * self.left[callee] * 0.9;
        let growth = if is_last { size / 4.0 } else { size };
        calls > 0.0 && calls * CALL_COST >= growth * LEAST_SAVING * self.total_work
    }

    /// What a function would add to the hot code, with its tail calls. None unless it nearly always ends by a return
    /// that can be made direct.
    fn inlined_size(&self, id: FunctionId, depth: usize) -> Option<f64> {
        let function = &self.functions.all[id];
        let whole = function.code.end - function.code.start;
        if self.counts[id].is_empty() || whole > LARGEST_INLINED || depth > DEEPEST_INLINING || self.open.contains(&id)
        {
            return None;
        }
        let rare = self.calls_of(id) * RARE;
        let mut tail_calls = Vec::new();
        for (block, counts) in self.blocks(id).filter(|(_, counts)| counts.runs > rare / 8.0) {
            match &block.exit {
                Exit::Return(Guard { is_plain: false, .. }) | Exit::Original => return None,
                Exit::IndirectJump(guard) => match self.usual_targets(block, guard, counts)[..] {
                    [(target, fraction), ..] if fraction > 1.0 - RARE => tail_calls.push(target),
                    _ => return None,
                },
                Exit::Jump(target) => tail_calls.push(*target),
                Exit::Branch(_, target) if counts.runs - counts.not_taken > rare / 8.0 => tail_calls.push(*target),
                _ => {}
            }
        }
        tail_calls.retain(|target| !function.code.contains(target));
        // Each level of tail calls counts double, which also bounds this search.
        let size_of = |&target: &u64| self.inlined_size(self.functions.starting_at(target)?, depth + 2);
        let more: Option<f64> = tail_calls.iter().map(size_of).sum();
        Some(self.size_above(id, rare) + whole as f64 / 8.0 + more?)
    }

    fn inline(&mut self, callee: FunctionId, host: FunctionId, calls: f64, continuation: Continuation) -> Option<To> {
        let code = &self.functions.all[callee].code;
        self.spend((code.end - code.start) as f64).then(|| {
            let fraction = (calls / self.calls_of(callee)).min(1.0);
            self.left[callee] = (self.left[callee] - fraction).max(0.0);
            self.copy(callee, host, fraction, Some(continuation))
        })
    }
}

impl Instance {
    fn node(&self, last: u64, weight: f64) -> Node {
        Node { function: self.function, host: self.host, last, weight, ..Node::default() }
    }
}
