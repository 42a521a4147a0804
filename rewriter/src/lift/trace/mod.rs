//! Explains an indirect branch by following its register back to where the value was made.

mod index;

use std::collections::{BTreeSet, HashSet, VecDeque};

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::uses::is_arithmetic;
use super::{Edges, NodeId, Program};
use crate::elf::{Object, Place, SectionId};

/// How many instructions one question may visit, which keeps the whole pass linear.
const SEARCH_LIMIT: usize = 512;

#[derive(Default)]
pub struct Explanation {
    /// The target may be an entry of one of these tables, added to the table's start.
    pub tables: BTreeSet<usize>,
    /// The same, for a table that could not be named.
    pub uses_unknown_table: bool,
    /// The target may be a pointer that was loaded or passed whole.
    pub uses_pointer: bool,
    /// The target may come from any other arithmetic.
    pub is_computed: bool,
    /// For such a target, if it is always an offset from some addresses in the branch's own section, those.
    pub bases: Option<Vec<Place>>,
    /// An entry may come from before its table's start.
    pub reads_below: bool,
    /// How many entries the checks of the index allow, if every load has one.
    pub entries: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Address(Place),
    Instruction(NodeId),
    /// A function's argument, a call's result, or something beyond the search.
    Unknown,
}

pub struct Tracer<'a> {
    object: &'a Object<'a>,
    program: &'a Program,
    predecessors: Edges,
}

impl<'a> Tracer<'a> {
    pub fn new(object: &'a Object<'a>, program: &'a Program) -> Self {
        let pairs = program.node_ids().flat_map(|id| {
            let node = &program[id];
            let target = node.target().filter(|_| !node.flow.is_call());
            // Padding that nothing reaches leads nowhere.
            [node.next().filter(|_| !node.is_dead_end), target]
                .into_iter()
                .flatten()
                .filter(move |&to| node.is_reached || !program[to].is_reached)
                .map(move |to| (to, id))
        });
        Self { object, program, predecessors: Edges::new(program.nodes.len(), pairs) }
    }

    /// Where the value that `register` holds just before `branch` comes from.
    pub fn explain(&self, branch: NodeId, register: Register) -> Explanation {
        let mut explanation = Explanation { entries: Some(0), ..Explanation::default() };
        for origin in self.origins(branch, register) {
            match origin {
                Origin::Instruction(id) if !is_whole_value(self.instruction(id)) => {
                    let terms = terms(self.instruction(id));
                    let start =
                        terms.and_then(|(a, b)| self.table_start(id, a, b).or_else(|| self.table_start(id, b, a)));
                    match start {
                        Some((start, loads)) => {
                            self.name_tables(&start, &mut explanation);
                            explanation.reads_below |= loads.iter().any(|&load| self.may_read_below(load));
                            for &load in &loads {
                                explanation.entries =
                                    explanation.entries.zip(self.bound(load)).map(|(one, other)| one.max(other));
                            }
                        }
                        None => explanation.is_computed = true,
                    }
                }
                _ => explanation.uses_pointer = true,
            }
        }
        if explanation.is_computed {
            explanation.bases = self.bases_in(self.program.place_of(branch).section, branch, register);
        }
        explanation
    }

    /// If on every path `register` is the sum of an address in `section` and something else, those addresses.
    fn bases_in(&self, section: SectionId, at: NodeId, register: Register) -> Option<Vec<Place>> {
        let addresses = |sum: NodeId, term: Register| {
            let in_section = |origin| match origin {
                Origin::Address(place) if place.section == section => Some(place),
                _ => None,
            };
            let places: Option<Vec<Place>> = self.origins(sum, term).into_iter().map(in_section).collect();
            places.filter(|places| !places.is_empty())
        };
        let mut bases = Vec::new();
        for origin in self.origins(at, register) {
            let Origin::Instruction(sum) = origin else { return None };
            let (one, other) = terms(self.instruction(sum))?;
            bases.extend(addresses(sum, one).or_else(|| addresses(sum, other))?);
        }
        Some(bases)
    }

    fn name_tables(&self, start: &BTreeSet<Origin>, explanation: &mut Explanation) {
        explanation.uses_unknown_table |= start.is_empty();
        for origin in start {
            let Origin::Address(place) = origin else {
                // An entry may count from itself, or from anywhere else that can be computed.
                let is_computed = matches!(origin, Origin::Instruction(id) if !is_whole_value(self.instruction(*id)));
                explanation.is_computed |= is_computed;
                explanation.uses_unknown_table = true;
                continue;
            };
            match self.program.tables.binary_search_by_key(place, |table| table.start) {
                Ok(table) => drop(explanation.tables.insert(table)),
                Err(_) if self.object[place.section].is_code() => explanation.is_computed = true,
                Err(_) => explanation.uses_unknown_table = true,
            }
        }
    }

    /// If at `sum` the register `entry` holds a signed word read from the table that `start` points
    /// at, the origins of `start` and the loads.
    fn table_start(&self, sum: NodeId, entry: Register, start: Register) -> Option<(BTreeSet<Origin>, Vec<NodeId>)> {
        let loads = self.word_loads(sum, entry)?;
        let origins = self.origins(sum, start);
        let reads_table = |&load: &NodeId| {
            let instruction = self.instruction(load);
            if instruction.is_ip_rel_memory_operand() {
                let slot = self.program[load].operation.displacement.and_then(|it| it.place(self.object));
                let table = slot.and_then(|slot| self.program.candidate_at(slot));
                return table.is_some_and(|table| origins.contains(&Origin::Address(table.start)));
            }
            let unscaled = (instruction.memory_index_scale() == 1).then(|| instruction.memory_index());
            [Some(instruction.memory_base()), unscaled].into_iter().flatten().any(|base| {
                base == start && self.is_unchanged(base, load, sum)
                    || base.is_gpr64() && self.origins(load, base) == origins
            })
        };
        loads.iter().all(reads_table).then_some((origins, loads))
    }

    /// The 32-bit loads that `register` is the sign extension of, if it is nothing else.
    fn word_loads(&self, at: NodeId, register: Register) -> Option<Vec<NodeId>> {
        let mut loads = Vec::new();
        for origin in self.origins(at, register) {
            let Origin::Instruction(id) = origin else { return None };
            let instruction = self.instruction(id);
            let narrow = match instruction.code() {
                Code::Movsxd_r64_rm32 if instruction.op1_kind() == OpKind::Memory => {
                    loads.push(id);
                    continue;
                }
                Code::Movsxd_r64_rm32 => instruction.op1_register().full_register(),
                Code::Cdqe => Register::RAX,
                _ => return None,
            };
            for origin in self.origins(id, narrow) {
                let Origin::Instruction(id) = origin else { return None };
                let load = self.instruction(id);
                (load.code() == Code::Mov_r32_rm32 && load.op1_kind() == OpKind::Memory).then(|| loads.push(id))?;
            }
        }
        (!loads.is_empty()).then_some(loads)
    }

    fn is_unchanged(&self, register: Register, from: NodeId, to: NodeId) -> bool {
        from < to
            && ((to - from) as usize) < SEARCH_LIMIT
            && (from..to)
                .all(|id| !self.program[id].effects.writes.has(register) && self.predecessors.from(id + 1) == [id])
    }

    /// What last wrote `register` before `at`, looking through copies. A path that begins at a
    /// switch's case adds nothing, as the value was there before the switch.
    fn origins(&self, at: NodeId, register: Register) -> BTreeSet<Origin> {
        let mut origins = BTreeSet::new();
        let mut seen = HashSet::new();
        let mut pending = VecDeque::from([(at, register)]);
        while let Some((at, register)) = pending.pop_front() {
            if seen.len() > SEARCH_LIMIT || self.program[at].starts_function && self.predecessors.from(at).is_empty() {
                origins.insert(Origin::Unknown);
                continue;
            }
            for &id in self.predecessors.from(at).iter().take(SEARCH_LIMIT) {
                if !seen.insert((id, register)) {
                    continue;
                }
                let node = &self.program[id];
                let instruction = &node.operation.instruction;
                let source = instruction.op1_register();
                if node.flow.is_call()
                    && (register == Register::RAX
                        || self.program.following(node).is_none_or(|next| next.starts_function))
                {
                    origins.insert(Origin::Unknown);
                } else if !node.effects.writes.has(register) || is_scrambling(instruction) {
                    pending.push_back((id, register));
                } else if instruction.mnemonic() == Mnemonic::Mov && source.is_gpr64() {
                    pending.push_back((id, source));
                } else if is_conditional_move(instruction) && source.is_gpr64() {
                    pending.extend([(id, source), (id, register)]);
                } else if instruction.code() == Code::Lea_r64_m && instruction.is_ip_rel_memory_operand() {
                    let place = node.operation.displacement.and_then(|it| it.place(self.object));
                    origins.insert(place.map_or(Origin::Unknown, Origin::Address));
                } else {
                    origins.insert(Origin::Instruction(id));
                }
            }
        }
        origins
    }

    fn instruction(&self, id: NodeId) -> &Instruction {
        &self.program[id].operation.instruction
    }
}

/// The two registers that the instruction adds, if that is all it does.
fn terms(instruction: &Instruction) -> Option<(Register, Register)> {
    let (a, b) = match instruction.code() {
        Code::Add_r64_rm64 | Code::Add_rm64_r64 => (instruction.op0_register(), instruction.op1_register()),
        Code::Lea_r64_m if instruction.memory_index_scale() == 1 && instruction.memory_displacement64() == 0 => {
            (instruction.memory_base(), instruction.memory_index())
        }
        _ => return None,
    };
    (a.is_gpr64() && b.is_gpr64()).then_some((a, b))
}

/// Whether the instruction delivers a value without offsetting an address. A narrow value is no
/// address at all: it comes from a path that cannot be taken.
fn is_whole_value(instruction: &Instruction) -> bool {
    !is_arithmetic(instruction.mnemonic())
        || instruction.op0_kind() == OpKind::Register && !instruction.op0_register().is_gpr64()
}

/// Pointers are stored under a rotation and an exclusive or, to thwart attacks, and come back whole.
fn is_scrambling(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Xor | Mnemonic::Ror | Mnemonic::Rol)
        && instruction.op0_register().is_gpr64()
        && instruction.op0_register() != instruction.op1_register()
}

fn is_conditional_move(instruction: &Instruction) -> bool {
    instruction.condition_code() != ConditionCode::None
}
