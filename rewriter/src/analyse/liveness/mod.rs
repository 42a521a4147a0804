//! Which registers and flags a guard may change.
//!
//! No calling convention is assumed but this: code in other objects passes nothing in `%r11` or the
//! flags. Within the object even that is not assumed, since gcc keeps values in any register that it
//! knows a callee leaves alone, and assembly returns results in the flags. Where a caller does break
//! the assumption, `needs` carries that to the callee's object.

mod graph;
mod solve;

use crate::elf::{Object, Symbol, SymbolId};
use crate::lift::{Flow, NodeId, Program};
use crate::read::needs::Needs;
use crate::x86::registers::Registers;

use graph::{Graph, NEARBY, Paths};
pub use solve::Liveness;

/// The callees in other objects that are trusted with `%r11` or the flags.
#[derive(Default)]
pub struct Unconventional {
    pub named: Vec<(SymbolId, Registers)>,
    /// What is trusted to callees that are reached through a pointer, and so could be any function.
    pub of_any: Registers,
}

pub fn analyse(object: &Object, program: &Program, asked: &Needs) -> (Liveness, Unconventional) {
    let exposed = |of_all: Registers| -> Vec<_> {
        let wanted =
            |symbol: &Symbol| asked.preserved_by(symbol) | if symbol.is_entry() { of_all } else { Registers::NONE };
        let symbols = object.symbols.iter().map(|symbol| (symbol, wanted(symbol))).filter(|(_, it)| !it.is_empty());
        symbols.filter_map(|(symbol, preserved)| Some((program.node_at(symbol.place()?)?, preserved))).collect()
    };
    let solve_for =
        |paths, carried: &[_], exposed: &[_]| Liveness::solve(Graph::new(object, program, paths, carried), exposed);
    let by_others = exposed(Registers::NONE);
    let solve = |paths, carried: &[_]| solve_for(paths, carried, &by_others);

    // Compiled code only seems to break the convention, on paths that are never taken. Acting on
    // that would slow down half the C library, so look again without the doubtful paths.
    let mut usual = object.image.is_none().then(|| solve(Paths::Possible, &[]));
    if let Some(liveness) = usual.take_if(|liveness| carried_outside(object, program, liveness).is_empty()) {
        return (liveness, Unconventional::default());
    }
    let carried = carried_outside(object, program, &solve(Paths::Evident, &[]));
    if let Some(liveness) = usual.filter(|_| carried.is_empty()) {
        return (liveness, Unconventional::default());
    }
    // A jump that a shared object computes stays in its family, all of which is in sight.
    let is_computed = |id: NodeId| {
        let is_open = program.sections[program.section_index_of(id)].is_open;
        object.image.is_some() && is_open && program[id].flow == Flow::IndirectJump
    };
    let through_pointers = carried.iter().filter(|&&(id, _)| !program[id].flow.is_direct() && !is_computed(id));
    // Nor need other libraries be slowed for a call that it computes, or for an `%r11` that is read only far on:
    // compilers copy registers that hold nothing, and the dynamic linker may change that one between libraries.
    let concerns_others = |&&(id, registers): &&(NodeId, Registers)| {
        object.image.is_none()
            || program.computed_calls.binary_search(&id).is_err()
                && (registers.meets(Registers::FLAGS) || reads_r11_next(program, id))
    };
    let (beyond, within): (Vec<_>, Vec<_>) = through_pointers.partition(concerns_others);
    let all = |calls: Vec<&(NodeId, Registers)>| calls.into_iter().fold(Registers::NONE, |all, it| all | it.1);
    let unconventional = Unconventional {
        named: carried
            .iter()
            .filter(concerns_others)
            .filter_map(|&(id, registers)| Some((program[id].replaceable_destination(object)?, registers)))
            .collect(),
        of_any: all(beyond),
    };
    if within.is_empty() {
        return (solve(Paths::Possible, &carried), unconventional);
    }
    let exposed = exposed(all(within));
    let carried = carried_outside(object, program, &solve_for(Paths::Evident, &[], &exposed));
    (solve_for(Paths::Possible, &carried, &exposed), unconventional)
}

/// Whether the code straight after a call reads `%r11`.
fn reads_r11_next(program: &Program, call: NodeId) -> bool {
    let after = std::iter::successors(program[call].next, |&id| program[id].next).map(|id| &program[id]);
    let first = after.take(NEARBY).find(|node| node.flow.is_call() || node.effects.mentions().meets(Registers::R11));
    first.is_some_and(|node| node.effects.reads.meets(Registers::R11))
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
    let branches = program.node_ids().filter(leaves);
    let branches = branches.map(|id| (id, wanted(id) & (Registers::SCRATCH - Registers::ASSUMED)));
    branches.filter(|(_, carried)| !carried.is_empty()).collect()
}
