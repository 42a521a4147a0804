//! Records what an object needs of functions in others. `read::needs` says what becomes of that.

use std::collections::BTreeSet;

use object::elf;

use crate::analyse::liveness::Unconventional;
use crate::elf::{Object, Section, SymbolId, is_got_entry};
use crate::lift::{NodeId, Program, Use};
use crate::read::needs::{
    ANY_FUNCTION, CERTAIN, FLAGS_EVERYWHERE, INSPECTED, INSPECTING, MAYBE_RETURNING, NEVER_RETURNING, Needs,
    PRESERVING, PRESERVING_R11, R11_EVERYWHERE, SECTION,
};
use crate::x86::operation::Target;
use crate::x86::registers::Registers;

pub fn find(object: &Object, program: &Program, callees: Unconventional) -> Needs {
    let mut inspected: BTreeSet<SymbolId> = BTreeSet::new();
    for id in program.node_ids().filter(|&id| program[id].operation.is_linked()) {
        for (reference, usage) in program.references(id) {
            let has_offset = reference.addend != 0 && !is_got_entry(reference.r_type);
            if let Target::Symbol(symbol) = reference.target
                && object[symbol].is_undefined()
                && (has_offset || usage == Use::Inspected || usage == Use::Whole && program.is_inspected_later(id))
            {
                inspected.insert(symbol);
            }
        }
    }
    let data = object.sections.iter().filter(|section| section.is_loaded());
    let pointers = data.flat_map(|section| &section.relocations).filter(|it| it.r_type == elf::R_X86_64_64);
    inspected.extend(pointers.filter(|it| it.addend != 0 && object[it.symbol].is_undefined()).map(|it| it.symbol));

    let name = |symbol: SymbolId| object[symbol].name.to_vec();
    let named = |with_flags: bool| {
        let chosen = callees.named.iter().filter(|(_, registers)| registers.meets(Registers::FLAGS) == with_flags);
        chosen.map(|&(symbol, _)| name(symbol)).collect()
    };
    let functions = |test: &dyn Fn(NodeId) -> bool| {
        let global = object.symbols.iter().filter(|it| it.is_entry() && !it.is_local());
        let chosen = global.filter(|it| it.place().and_then(|it| program.node_at(it)).is_some_and(test));
        chosen.map(|it| it.name.to_vec()).collect()
    };
    Needs {
        certain: callees.certain.iter().map(|it| it.map_or(ANY_FUNCTION.into(), name)).collect(),
        inspecting: functions(&|entry| program.return_addresses.inspecting.contains(&entry)),
        returning: callees.maybe_returning.iter().copied().map(name).collect(),
        never_returning: functions(&|entry| program.never_returns(entry)),
        preserving: named(true),
        preserving_r11: named(false),
        r11_everywhere: callees.of_any.meets(Registers::R11),
        flags_everywhere: callees.of_any.meets(Registers::FLAGS),
        inspected: inspected.into_iter().map(name).collect(),
    }
}

pub fn attach(object: &mut Object, needs: &Needs) {
    let mut records = Vec::new();
    for (kind, names) in [
        (PRESERVING, &needs.preserving),
        (PRESERVING_R11, &needs.preserving_r11),
        (INSPECTED, &needs.inspected),
        (CERTAIN, &needs.certain),
        (INSPECTING, &needs.inspecting),
        (MAYBE_RETURNING, &needs.returning),
        (NEVER_RETURNING, &needs.never_returning),
    ] {
        records.extend(names.iter().flat_map(|name| [&[kind], &name[..], &[0]].concat()));
    }
    for (kind, is_needed) in [(R11_EVERYWHERE, needs.r11_everywhere), (FLAGS_EVERYWHERE, needs.flags_everywhere)] {
        records.extend(is_needed.then_some([kind, 0]).into_iter().flatten());
    }
    if !records.is_empty() {
        object.add_section(Section::new(SECTION.as_bytes(), elf::SectionFlags(0), records));
    }
}
