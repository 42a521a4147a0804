//! The flow graph for liveness: the program's nodes, and hubs that stand for sets of destinations.

use std::collections::{BTreeSet, HashMap, HashSet};

use iced_x86::{Mnemonic, Register};

use super::evidence::{NEARBY, is_surely_used_after, unread_scratch};
use crate::elf::Object;
use crate::lift::{Flow, MaybeNode, NodeId, Program, Role};
use crate::read::needs::Needs;
use crate::x86::registers::{Registers, Scratch};

#[derive(Clone, Copy, PartialEq)]
pub enum Paths {
    /// Every path that control might take. Guards rely on this.
    Possible,
    /// Only those that the code plainly means, with other objects' functions changing nothing.
    Evident,
}

#[derive(Clone, Copy, Default)]
pub struct Uses {
    pub reads: Registers,
    pub kills: Registers,
}

#[derive(Clone, Copy, Default)]
pub struct Vertex {
    /// What a destination that may be in another object is given.
    pub passes: Scratch,
    kind: Kind,
    /// The next vertex is a successor. Most edges are like that, so they are not listed.
    pub steps_on: bool,
    callee: MaybeNode,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Plain,
    Return,
    /// A call whose callee does not promise to leave `%r11` alone, even if some path through it does.
    SpoilingCall,
}

impl Vertex {
    /// The successor, if any, runs after this returns.
    pub fn callee(&self) -> Option<NodeId> {
        self.callee.get()
    }

    fn set_callee(&mut self, callee: NodeId) {
        self.callee = MaybeNode::new(Some(callee));
    }

    pub fn returns(&self) -> bool {
        self.kind == Kind::Return
    }

    pub fn spoils(&self) -> Registers {
        if self.kind == Kind::SpoilingCall { Registers::R11 } else { Registers::NONE }
    }
}

pub struct Graph {
    pub vertices: Vec<Vertex>,
    /// Those of each vertex. They are apart because the solution need not keep them.
    pub uses: Vec<Uses>,
    pub edges: Vec<(NodeId, NodeId)>,
}

/// The vertices that stand for the destinations of a section's indirect branches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hubs {
    /// Code in another object, or any function whose address is taken.
    functions: NodeId,
    /// That, or any such label.
    labels: NodeId,
    /// That, or any kept instruction.
    anywhere: NodeId,
    /// It is plain compiled code from a shared object.
    is_plain: bool,
}

impl Hubs {
    /// A shared object was many objects, and one oddity must not slow them all. So each family has hubs of its
    /// own, and treats the rest much like other objects. One that is not plain adds the functions that it names.
    fn for_sections(object: &Object, program: &Program, next: &mut NodeId) -> Vec<Self> {
        let odd: HashSet<u32> = program.sections.iter().filter(|it| !it.is_plain(object)).map(|it| it.family).collect();
        let mut families = HashMap::new();
        let hubs = program.sections.iter().map(|section| {
            *families.entry(section.family).or_insert_with(|| {
                let [functions, labels, anywhere] = [(); 3].map(|()| std::mem::replace(next, *next + 1));
                Self { functions, labels, anywhere, is_plain: !odd.contains(&section.family) }
            })
        });
        hubs.collect()
    }
}

impl Graph {
    /// `carried` lists branches, in order, with what must get through them to another object.
    pub fn new(
        object: &Object,
        program: &Program,
        asked: &Needs,
        paths: Paths,
        carried: &[(NodeId, Registers)],
    ) -> Self {
        let count = program.nodes.len() as NodeId;
        // Code in another object. A tail call may come `back` to this function's caller with nothing changed.
        let [outside, back, first_table] = [count, count + 1, count + 2];
        let mut next_hub = first_table + program.tables.len() as NodeId;
        let hubs = Hubs::for_sections(object, program, &mut next_hub);
        let mut vertices = vec![Vertex::default(); next_hub as usize];
        let mut uses = vec![Uses::default(); vertices.len()];
        let mut edges = Vec::with_capacity(program.nodes.len() / 4);
        let is_possible = paths == Paths::Possible;
        uses[outside as usize].reads = Registers::CONVENTIONAL;
        vertices[outside as usize].kind = if is_possible { Kind::Plain } else { Kind::Return };
        vertices[back as usize].kind = Kind::Return;
        let arguments = scratch_arguments(object, program);
        for Hubs { functions, labels, anywhere, .. } in hubs.iter().copied().collect::<BTreeSet<_>>() {
            uses[functions as usize].reads = arguments;
            uses[anywhere as usize].reads = Registers::ASSUMED;
            edges.extend([(functions, outside), (labels, functions), (labels, back), (anywhere, labels)]);
        }

        for (table, hub) in program.tables.iter().zip(first_table..).filter(|(table, _)| is_possible || !table.is_copy)
        {
            edges.extend(table.cases().filter_map(|case| Some((hub, program.node_at(case)?))));
            edges.extend(table.entries.contains(&None).then_some((hub, outside)));
            let owner = table.cases().find_map(|case| program.section_index(case.section));
            edges.extend(owner.filter(|_| table.has_unknown_jump && is_possible).map(|it| (hubs[it].labels, hub)));
        }
        for (section, &Hubs { functions, labels, anywhere, is_plain }) in program.sections.iter().zip(&hubs) {
            let is_kept = section.is_open && is_possible;
            // Distances that nothing shows may lead from any hand-written function to any other near it.
            let is_undescribed = section.piece(object).is_some_and(|piece| !piece.is_described);
            let unknown = if is_kept { anywhere } else { labels };
            for id in section.nodes.clone() {
                let node = &program[id];
                let (vertex, used) = (&mut vertices[id as usize], &mut uses[id as usize]);
                (used.reads, used.kills) = (node.effects.reads, node.effects.kills);
                if !is_possible {
                    // Compilers push any register to align the stack, and build values from parts.
                    let is_push = node.operation.instruction.mnemonic() == Mnemonic::Push;
                    used.reads = if is_push { Registers::NONE } else { used.reads };
                    used.kills = node.effects.writes;
                }
                let may_leave = matches!(node.flow, Flow::IndirectCall | Flow::IndirectJump)
                    || node.flow.is_direct() && node.replaceable_destination(object).is_some();
                let unread = if may_leave { unread_scratch(program, section.nodes.start, id) } else { Registers::NONE };
                vertex.passes = Scratch::of(if is_possible { unread } else { Registers::NONE });

                let is_cut = node.is_dead_end
                    || node.flow.is_call()
                        && program.following(node).is_none_or(|next| match paths {
                            Paths::Possible => next.starts_function && node.target().is_none(),
                            // A label straight after a call is how compiled code goes on when the call does not return.
                            Paths::Evident => {
                                next.is_label && unread.is_empty() && !is_seen_to_return(object, program, asked, id)
                            }
                        });
                if node.flow.falls_through() && (is_possible || !is_cut) {
                    let next = node.next().filter(|_| !is_cut).unwrap_or(outside);
                    vertex.steps_on = next == id + 1;
                    edges.extend((!vertex.steps_on).then_some((id, next)));
                }
                match node.flow {
                    Flow::Next | Flow::Stop => {}
                    Flow::Jump | Flow::Branch => {
                        edges.extend(node.target().map(|to| (id, to)));
                        edges.extend((may_leave || node.target().is_none()).then_some((id, outside)));
                    }
                    Flow::Call => {
                        vertex.set_callee(node.target().unwrap_or(outside));
                        if node.calls_out && is_plain && is_possible {
                            vertex.kind = Kind::SpoilingCall;
                        }
                        // A call to a mere label may drop its return address and go on in the caller's frame.
                        let is_jump = |&to: &NodeId| !program[to].starts_function || node.role == Role::CallForAddress;
                        edges.extend(node.target().filter(is_jump).map(|to| (id, to)));
                    }
                    Flow::IndirectCall => vertex.set_callee(functions),
                    Flow::IndirectJump => match program.switch_tables(id) {
                        Some(tables) => edges.extend(tables.iter().map(|&table| (id, first_table + table as NodeId))),
                        None => edges.extend(is_possible.then_some((id, unknown))),
                    },
                    Flow::Return => {
                        vertex.kind = Kind::Return;
                        edges.extend(program.sets_return_address(id).map(|_| (id, unknown)));
                        edges.extend(is_kept.then_some((anywhere, id)));
                    }
                }
                if object.image.is_some() && !is_plain && is_possible && !node.flow.is_direct() {
                    let taken = node.operation.displacement.and_then(|it| program.node_at(it.place(object)?));
                    edges.extend(taken.map(|function| (functions, function)));
                }
                let is_lost = !node.is_reached && (id == section.nodes.start || program[id - 1].next() != Some(id));
                let is_target = node.is_address_taken || node.starts_function && is_undescribed;
                if is_possible && (is_target || is_lost && is_kept && !node.is_filler()) {
                    // Plain code calls through pointers by the usual convention, even when it calls itself.
                    let is_callable = match node.starts_function {
                        true => !is_plain,
                        // No path from its function's start comes here, so it may be a function in its own right.
                        false => id > section.nodes.start && program[id - 1].is_dead_end,
                    };
                    edges.push((if is_callable || is_kept { functions } else { labels }, id));
                }
            }
        }
        for &(id, registers) in carried {
            let vertex = &mut vertices[id as usize];
            vertex.passes = Scratch::of(vertex.passes.get() | registers);
            if vertex.kind == Kind::SpoilingCall {
                vertex.kind = Kind::Plain;
            }
        }
        Self { vertices, uses, edges }
    }
}

/// For a call with a label after it. Only the link can tell of a callee in another object.
fn is_seen_to_return(object: &Object, program: &Program, asked: &Needs, call: NodeId) -> bool {
    let may_return = || match program[call].replaceable_destination(object) {
        Some(callee) => asked.returns(&object[callee]),
        None => program[call].target().is_none_or(|callee| !program.never_returns(callee)),
    };
    is_surely_used_after(program, call) && may_return()
}

/// `%r11`, if a shared object has a function whose address is taken and that plainly starts by reading it.
/// Interpreters that go from handler to handler by tail calls have conventions like that.
fn scratch_arguments(object: &Object, program: &Program) -> Registers {
    let reads_first = |start: NodeId| {
        let nodes = std::iter::successors(Some(start), |&id| program[id].next()).take(NEARBY).map(|id| &program[id]);
        let mut nodes = nodes.take_while(|node| !node.flow.is_call());
        let first = nodes.find(|node| node.effects.mentions().has(Register::R11));
        first.is_some_and(|node| {
            node.effects.reads.has(Register::R11) && node.operation.instruction.mnemonic() != Mnemonic::Push
        })
    };
    let described = program.sections.iter().filter(|it| it.piece(object).is_some_and(|piece| piece.is_described));
    let mut nodes = described.flat_map(|section| section.nodes.clone());
    let is_read = nodes.any(|id| program[id].starts_function && program[id].is_address_taken && reads_first(id));
    if is_read { Registers::R11 - Registers::ASSUMED } else { Registers::NONE }
}
