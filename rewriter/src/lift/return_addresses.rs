//! Finds the functions that use their return address to find code or data, however far from their entry. A call of
//! one must push the address of the original bytes.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Code, Mnemonic, OpKind, Register};

use super::follow::{Fate, Sighting, slot_of, stack_growth};
use super::{Flow, LONGEST_ARGUMENTS, Node, NodeId, Program, Role};
use crate::elf::{Object, Place};
use crate::read::needs::Needs;
use crate::x86::operation::Target;

#[derive(Default)]
pub struct ReturnAddresses {
    /// The entries of the functions that look at theirs at all.
    pub looking: BTreeSet<NodeId>,
    /// Of those that read through it, or go back to a sum made from it.
    pub inspecting: BTreeSet<NodeId>,
    /// The instructions with which they start to, each with the register that holds the address. With none it is the
    /// memory operand. A call through a pointer cannot be told of all this, so a guard checks the address there.
    pub checks: BTreeMap<NodeId, Option<Register>>,
    /// The calls of the inspecting ones, in this object or another.
    calls: Vec<NodeId>,
}

/// How far `%rsp` and `%rbp` are below the return address, where that is known.
#[derive(Clone, Copy)]
struct Depths {
    stack: Option<i64>,
    frame: Option<i64>,
}

/// For each node, the function whose walk came to it first, and the depth of the stack then.
type Visits = Vec<Option<(NodeId, Option<i32>)>>;

pub fn find(object: &Object, program: &mut Program, asked: &Needs) {
    // The cold part of a function has a symbol and an unwind entry too, but nothing calls it.
    let global = object.symbols.iter().filter(|it| it.is_entry() && !it.is_local());
    let mut entries: Vec<NodeId> = global.filter_map(|it| program.node_at(it.place()?)).collect();
    let mut is_jumped_to = vec![false; program.nodes.len()];
    for (node, target) in program.nodes.iter().filter(|it| it.is_reached).filter_map(|it| Some((it, it.target()?))) {
        if node.flow == Flow::Call { entries.push(target) } else { is_jumped_to[target as usize] = true }
    }
    let is_named =
        |place| object.image.is_none() && program.node_at(place).is_some_and(|it| !is_jumped_to[it as usize]);
    let local =
        object.symbols.iter().filter(|it| it.is_function() && !is_cold_part(&it.name)).filter_map(|it| it.place());
    entries.extend(local.filter(|&it| is_named(it)).filter_map(|it| program.node_at(it)));
    entries.sort_unstable();
    entries.dedup();

    let mut found = ReturnAddresses::default();
    let mut visits: Visits = vec![None; program.nodes.len()];
    let mut tail_calls = Vec::new();
    for &entry in &entries {
        let Some((accesses, exits)) = walk(program, entry, &entries, &mut visits) else { continue };
        found.classify(program, entry, &accesses);
        tail_calls.extend(exits.into_iter().map(|exit| (entry, exit)));
    }
    let is_asked = |id: NodeId| match program[id].operation.displacement.map(|it| it.target) {
        Some(Target::Symbol(symbol)) => asked.inspects_return_address(&object[symbol]),
        _ => false,
    };
    let leads_to = |set: &BTreeSet<NodeId>, id: NodeId| program[id].target().is_some_and(|it| set.contains(&it));
    // Chains of tail calls are short.
    for _ in 0..4 {
        for &(entry, exit) in &tail_calls {
            found.looking.extend(leads_to(&found.looking, exit).then_some(entry));
            found.inspecting.extend((leads_to(&found.inspecting, exit) || is_asked(exit)).then_some(entry));
        }
    }
    let is_for_address =
        |&id: &NodeId| program[id].flow == Flow::Call && (leads_to(&found.inspecting, id) || is_asked(id));
    found.calls = program.node_ids().filter(is_for_address).collect();
    for &id in &found.calls {
        program[id].role = Role::CallForAddress;
    }
    program.return_addresses = found;
}

/// Every place at which those calls may end, past their arguments.
pub fn resumptions(program: &Program) -> Vec<Place> {
    let calls = program.return_addresses.calls.iter().filter(|&&id| {
        let call = &program[id];
        // One of the next instruction only wants its address, and one that asks for a split stack skips one `ret`.
        call.is_reached
            && call.target() != call.next()
            && call.next().is_some_and(|next| program[next].flow != Flow::Return)
    });
    let after = |&call: &NodeId| {
        let (section, end) = (program.place_of(call).section, i64::from(program[call].end()));
        (end..end + i64::from(LONGEST_ARGUMENTS)).map(move |offset| Place { section, offset })
    };
    calls.flat_map(after).collect()
}

/// Only a jump table or an exception may lead to it, with its function's frame on the stack.
fn is_cold_part(name: &[u8]) -> bool {
    name.windows(5).any(|it| it == b".cold")
}

/// Returns the function's instructions that access its return address, and its tail calls. There are none if
/// its paths disagree about the stack, since a slot might then be mistaken for that one.
fn walk(
    program: &Program,
    entry: NodeId,
    entries: &[NodeId],
    visits: &mut Visits,
) -> Option<(Vec<NodeId>, Vec<NodeId>)> {
    let (mut accesses, mut exits) = (Vec::new(), Vec::new());
    let mut pending = vec![(entry, Depths { stack: Some(0), frame: None })];
    while let Some((id, depths)) = pending.pop() {
        let stack = depths.stack.and_then(|it| i32::try_from(it).ok());
        match visits[id as usize] {
            Some((owner, Some(known))) if owner == entry && stack.is_some_and(|it| it != known) => return None,
            Some(_) => continue,
            None => visits[id as usize] = Some((entry, stack)),
        }
        let node = &program[id];
        let instruction = &node.operation.instruction;
        let pops = instruction.code() == Code::Pop_r64 && depths.stack == Some(0);
        if pops || depths.is_accessed_by(node) {
            accesses.push(id);
        }
        if node.flow == Flow::Return && depths.stack.is_some_and(|it| it != 0) {
            return None;
        }
        let after = depths.after(program, id);
        let is_entry = |to: NodeId| to != entry && program[to].is_label && entries.binary_search(&to).is_ok();
        if matches!(node.flow, Flow::Jump | Flow::Branch) {
            match node.target().filter(|&to| !is_entry(to)) {
                Some(target) => pending.push((target, after)),
                None => exits.extend((depths.stack == Some(0)).then_some(id)),
            }
        }
        // A label after a call may mean that it does not return, and so have another depth. It waits for other paths.
        let next = node.next().filter(|&next| !is_entry(next) && !program[next].starts_function);
        match next {
            Some(next) if node.flow.is_call() && program.following(node).is_none_or(|it| it.is_label) => {
                pending.insert(0, (next, Depths { stack: None, ..after }));
            }
            _ => pending.extend(next.map(|next| (next, after))),
        }
    }
    Some((accesses, exits))
}

impl Depths {
    /// Whether the instruction's memory operand is the return address.
    fn is_accessed_by(self, node: &Node) -> bool {
        slot_of(node)
            .is_some_and(|(base, offset)| Some(offset) == if base == Register::RSP { self.stack } else { self.frame })
    }

    fn after(self, program: &Program, id: NodeId) -> Self {
        let node = &program[id];
        let instruction = &node.operation.instruction;
        let copies = |to, from| {
            instruction.mnemonic() == Mnemonic::Mov
                && (instruction.op0_register(), instruction.op1_register()) == (to, from)
        };
        let stack = match instruction.code() {
            Code::Leaveq => self.frame.map(|it| it - 8),
            _ if copies(Register::RSP, Register::RBP) => self.frame,
            _ => self.stack.zip(stack_growth(node)).and_then(|(depth, growth)| depth.checked_add(growth)),
        };
        let frame = match node.effects.writes.has(Register::RBP) {
            true => self.stack.filter(|_| copies(Register::RBP, Register::RSP)),
            false => self.frame,
        };
        // Once the address is popped or overwritten, whatever lies in its place is something else.
        let is_store = instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory;
        if stack.is_some_and(|it| it < 0) || is_store && self.is_accessed_by(node) {
            Self { stack: None, frame: None }
        } else {
            Self { stack, frame }
        }
    }
}

impl ReturnAddresses {
    fn classify(&mut self, program: &Program, entry: NodeId, accesses: &[NodeId]) {
        let is_telling = |it: &Sighting| {
            matches!(it.fate, Fate::Read | Fate::BranchedTo) || it.fate == Fate::Spilled && accesses.contains(&it.at)
        };
        let is_load = |id: NodeId| program[id].operation.instruction.op0_kind() != OpKind::Memory;
        for &id in accesses {
            let instruction = &program[id].operation.instruction;
            let mut checks = Vec::new();
            match instruction.mnemonic() {
                _ if instruction.code() != Code::Pop_r64 && instruction.memory_size().size() != 8 => continue,
                Mnemonic::Add | Mnemonic::Inc if !is_load(id) && !instruction.has_lock_prefix() => {
                    checks.push((id, None))
                }
                Mnemonic::Add if program.follow_sum(id).iter().any(is_telling) => checks.push((id, None)),
                Mnemonic::Mov | Mnemonic::Pop if is_load(id) && instruction.op0_register().is_gpr64() => {
                    let inspects = |it: &Sighting| {
                        it.fate == Fate::Read
                            || it.fate == Fate::Added && program.follow_sum(it.at).iter().any(is_telling)
                    };
                    checks.extend(program.follow(id).into_iter().filter(inspects).map(|it| (it.at, it.holder)));
                }
                _ => {}
            }
            self.looking.insert(entry);
            self.inspecting.extend((!checks.is_empty()).then_some(entry));
            self.checks.extend(checks);
        }
    }
}
