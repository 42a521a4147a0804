//! Which registers and flags a guard may change.
//!
//! No calling convention is assumed but this: code in other objects passes nothing in `%r11` or the
//! flags. Within the object even that is not assumed, since gcc keeps values in any register that it
//! knows a callee leaves alone, and assembly returns results in the flags. Where a caller does break
//! the assumption, `needs` carries that to the callee's object.

mod evidence;
mod graph;
mod solve;

use std::collections::BTreeSet;

use crate::elf::{Object, Symbol, SymbolId};
use crate::lift::{Flow, NodeId, Program, Use};
use crate::read::needs::Needs;
use crate::x86::operation::Target;
use crate::x86::registers::Registers;

use evidence::{is_deliberate, is_surely_used_after, reached_from, reads_r11_next};
use graph::{Graph, Paths};
pub use solve::Liveness;

/// The callees in other objects that are trusted with `%r11` or the flags.
#[derive(Default)]
pub struct Unconventional {
    pub named: Vec<(SymbolId, Registers)>,
    /// What is trusted to callees that are reached through a pointer, and so could be any function.
    pub of_any: Registers,
    /// The callees for which that is beyond doubt, so that it is worth slowing the C library. `None` is any function.
    pub certain: Vec<Option<SymbolId>>,
    /// Those that would be among `named`, were they known to return.
    pub maybe_returning: Vec<SymbolId>,
}

pub fn analyse(object: &Object, program: &Program, asked: &Needs) -> (Liveness, Unconventional) {
    let choices = choices_of_ifuncs(object, program, asked);
    let mut unconventional = Unconventional {
        certain: choices.named.iter().map(|&(symbol, _)| Some(symbol)).collect(),
        named: choices.named,
        ..Unconventional::default()
    };
    let exposed = |of_all: Registers| -> Vec<_> {
        let wanted =
            |symbol: &Symbol| asked.preserved_by(symbol) | if symbol.is_entry() { of_all } else { Registers::NONE };
        let symbols = object.symbols.iter().map(|symbol| (symbol, wanted(symbol))).filter(|(_, it)| !it.is_empty());
        let own = symbols.filter_map(|(symbol, preserved)| Some((program.node_at(symbol.place()?)?, preserved)));
        own.chain(choices.own.iter().copied()).collect()
    };
    let solve_for = |paths, carried: &[_], exposed: &[_]| {
        Liveness::solve(Graph::new(object, program, asked, paths, carried), exposed)
    };
    let by_others = exposed(Registers::NONE);
    let solve = |paths, carried: &[_]| solve_for(paths, carried, &by_others);

    // Compiled code only seems to break the convention, on paths that are never taken. Acting on
    // that would slow down half the C library, so look again without the doubtful paths.
    let mut usual = object.image.is_none().then(|| solve(Paths::Possible, &[]));
    if let Some(liveness) = usual.take_if(|liveness| carried_outside(object, program, liveness).is_empty()) {
        return (liveness, unconventional);
    }
    let mut evident = solve(Paths::Evident, &[]);
    let carried = carried_outside(object, program, &evident);
    let certain = certain_among(object, program, asked, &evident, &carried);
    unconventional.maybe_returning = maybe_returning(object, program, &evident);
    if let Some(liveness) = usual.filter(|_| carried.is_empty()) {
        return (liveness, unconventional);
    }
    let is_open = |id: NodeId| program.sections[program.section_index_of(id)].is_open;
    // A jump that a shared object computes stays in its family, all of which is in sight.
    let is_computed = |id: NodeId| object.image.is_some() && is_open(id) && program[id].flow == Flow::IndirectJump;
    let through_pointers = carried.iter().filter(|&&(id, _)| !program[id].flow.is_direct() && !is_computed(id));
    // Nor need other libraries be slowed for a call that it computes, or for an `%r11` that it may not mean to keep.
    let is_meant = |id: NodeId| {
        reads_r11_next(program, id) && (!calls_own_function(object, program, id) || is_deliberate(program, id))
    };
    let concerns_others = |&&(id, registers): &&(NodeId, Registers)| {
        object.image.is_none()
            || program.computed_calls.binary_search(&id).is_err()
                && (registers.meets(Registers::FLAGS) || is_meant(id) || certain.contains(&id))
    };
    let (beyond, within): (Vec<_>, Vec<_>) = through_pointers.partition(concerns_others);
    let all = |calls: Vec<&(NodeId, Registers)>| calls.into_iter().fold(Registers::NONE, |all, it| all | it.1);
    let callee = |id: NodeId| program[id].replaceable_destination(object);
    let named = carried.iter().filter(concerns_others).filter_map(|&(id, registers)| Some((callee(id)?, registers)));
    unconventional.named.extend(named);
    unconventional.of_any = all(beyond);
    let leaving = certain.iter().filter(|&&id| !program[id].flow.is_direct() || callee(id).is_some());
    unconventional.certain.extend(leaving.map(|&id| callee(id)));
    if within.is_empty() {
        drop(evident);
        return (solve(Paths::Possible, &carried), unconventional);
    }
    let exposed = exposed(all(within));
    evident.spread(exposed.clone());
    let carried = carried_outside(object, program, &evident);
    drop(evident);
    (solve_for(Paths::Possible, &carried, &exposed), unconventional)
}

/// Whether a shared object calls through a constant pointer to a function of its own, as Rust's code does for want of
/// a linker that relaxes the call. That asks no more of other objects than a direct call would.
fn calls_own_function(object: &Object, program: &Program, call: NodeId) -> bool {
    let callee = || {
        let (image, operation) = (object.image.as_ref()?, &program[call].operation);
        let reference = operation.displacement.filter(|it| { it.r_type } == object::elf::R_X86_64_PC32)?;
        let slot = reference.place(object).filter(|it| it.section == image.section)?.offset as u64;
        let is_constant = operation.instruction.is_ip_rel_memory_operand() && image.relro.contains(&slot);
        let pointer = object[image.section].relocation_at(slot).filter(|_| is_constant)?;
        let symbol = &object[pointer.symbol];
        let is_fixed = pointer.r_type == object::elf::R_X86_64_64
            && symbol.is_local()
            && symbol.st_type != object::elf::STT_GNU_IFUNC;
        program.node_at(object.place(pointer.symbol, pointer.addend).filter(|_| is_fixed)?)
    };
    program[call].flow == Flow::IndirectCall && callee().is_some_and(|id| program[id].starts_function)
}

/// The branches that carry something on purpose, or do so for a caller that does.
fn certain_among(
    object: &Object,
    program: &Program,
    asked: &Needs,
    evident: &Liveness,
    carried: &[(NodeId, Registers)],
) -> BTreeSet<NodeId> {
    if carried.is_empty() {
        return BTreeSet::new();
    }
    let is_wanted = |id: NodeId| evident.after_call(id).meets(Registers::SCRATCH - Registers::ASSUMED);
    let calls = program.node_ids().filter(|&id| program[id].flow.is_call() && program[id].is_reached && is_wanted(id));
    let deliberate: BTreeSet<NodeId> = calls.filter(|&id| is_deliberate(program, id)).collect();
    let entries =
        object.symbols.iter().filter(|it| asked.is_certain_of(it)).filter_map(|it| program.node_at(it.place()?));
    let callees = deliberate.iter().filter_map(|&id| program[id].target()).chain(entries).collect();
    let mut certain = reached_from(program, callees, carried);
    certain.extend(carried.iter().map(|&(id, _)| id).filter(|id| deliberate.contains(id)));
    // Kept code makes pointers into itself in ways that are not followed.
    certain.retain(|&id| {
        program[id].flow.is_direct()
            || program.computed_calls.binary_search(&id).is_err()
                && !program.sections[program.section_index_of(id)].is_open
    });
    certain
}

/// The functions that a resolver may choose, each with what is needed of its IFUNC.
#[derive(Default)]
struct Choices {
    own: Vec<(NodeId, Registers)>,
    named: Vec<(SymbolId, Registers)>,
}

/// Those are taken to be all whose address the object takes.
fn choices_of_ifuncs(object: &Object, program: &Program, asked: &Needs) -> Choices {
    let ifuncs = object.symbols.iter().filter(|it| it.st_type == object::elf::STT_GNU_IFUNC);
    let wanted = ifuncs.fold(Registers::NONE, |all, it| all | asked.preserved_by(it));
    if wanted.is_empty() {
        return Choices::default();
    }
    let own = program.node_ids().filter(|&id| program[id].starts_function && program[id].is_address_taken);
    let references = program.node_ids().flat_map(|id| program.references(id)).filter(|&(_, usage)| usage == Use::Whole);
    let named = references.filter_map(|(reference, _)| match reference.target {
        Target::Symbol(symbol) if object[symbol].is_undefined() => Some((symbol, wanted)),
        _ => None,
    });
    Choices { own: own.map(|id| (id, wanted)).collect(), named: named.collect() }
}

/// The callees with a label after their call, after which `%r11` or the flags are used.
fn maybe_returning(object: &Object, program: &Program, evident: &Liveness) -> Vec<SymbolId> {
    let callee = |id: NodeId| {
        let node = &program[id];
        let next = node.next().filter(|_| node.flow.is_call() && node.is_reached && !node.is_dead_end)?;
        let is_read = evident.before(next).meets(Registers::SCRATCH - Registers::ASSUMED)
            && program.following(node).is_some_and(|it| it.is_label)
            && is_surely_used_after(program, id);
        node.replaceable_destination(object).filter(|_| is_read)
    };
    program.node_ids().filter_map(callee).collect()
}

/// Each branch that may leave the object, with what is read of `%r11` and the flags once it returns.
fn carried_outside(object: &Object, program: &Program, liveness: &Liveness) -> Vec<(NodeId, Registers)> {
    let leaves = |&id: &NodeId| {
        let node = &program[id];
        let is_unknown = match node.flow {
            Flow::IndirectJump => program.switch_tables(id).is_none(),
            flow => flow == Flow::IndirectCall,
        };
        node.is_reached && (is_unknown || node.calls_out || node.replaceable_destination(object).is_some())
    };
    let wanted = |id: NodeId| match program[id].flow.is_call() {
        true => liveness.after_call(id),
        false => liveness.after_return(id),
    };
    // Few carry anything, and that is much quicker to tell than where they lead.
    let branches = program.node_ids().filter(|&id| program[id].flow != Flow::Next);
    let branches = branches.map(|id| (id, wanted(id) & (Registers::SCRATCH - Registers::ASSUMED)));
    branches.filter(|(id, carried)| !carried.is_empty() && leaves(id)).collect()
}
