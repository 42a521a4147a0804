//! Names the functions in each inlined call, for `debug::inlined`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use gimli::write::{AttributeValue, DwarfUnit};

use crate::elf::{Object, Place, Symbol, leading_underscores};
use crate::guard::{Shortcut, Shortcuts};
use crate::layout::OffsetMaps;
use crate::lift::{NodeId, Program};
use crate::write::debug::inlined::{self, InlinedCall, Named};
use crate::write::debug::new_unit::{self, ENCODING, NewUnit};
use crate::x86::operation::Target;

/// Runs while symbols still have their old values.
pub fn describe(
    object: &Object,
    program: &Program,
    shortcuts: &Shortcuts,
    maps: &OffsetMaps,
) -> Result<Option<NewUnit>> {
    let functions = functions(object);
    let call = |id: NodeId| {
        let (node, place) = (&program[id], program.place_of(id));
        let callee = match node.operation.displacement?.target {
            Target::Symbol(symbol) if object[symbol].is_entry() => &object[symbol],
            _ => functions.get(&program.place_of(node.target()?))?,
        };
        let moved = |start: i64, size: u64| {
            let (start, size) = maps[&place.section].range(start, size);
            start.0..start.0 + size
        };
        let code = Some(moved(place.offset, node.length.into())).filter(|code| !code.is_empty())?;
        let caller = match functions.range(..=place).next_back() {
            Some((start, symbol))
                if start.section == place.section && place.offset.abs_diff(start.offset) < symbol.size =>
            {
                Named { name: &symbol.name, code: moved(start.offset, symbol.size) }
            }
            _ => Named { name: b"", code: code.clone() },
        };
        Some(InlinedCall { section: place.section, caller, callee: Named { name: &callee.name, code } })
    };
    let inlined = shortcuts.iter().filter(|(_, shortcut)| matches!(shortcut, Shortcut::Inlined(_)));
    let calls: Vec<InlinedCall> = inlined.filter_map(|(&id, _)| call(id)).collect();
    if calls.is_empty() {
        return Ok(None);
    }
    let mut dwarf = DwarfUnit::new(ENCODING);
    dwarf.unit.get_mut(dwarf.unit.root()).set(gimli::DW_AT_name, AttributeValue::String(b"<sfi-inlined>".into()));
    inlined::describe(&mut dwarf.unit, &calls);
    new_unit::write(dwarf).map(Some)
}

/// By their starts.
fn functions<'a>(object: &'a Object) -> BTreeMap<Place, &'a Symbol<'a>> {
    let mut symbols: Vec<&Symbol> =
        object.symbols.iter().filter(|it| it.is_function() && !it.name.is_empty()).collect();
    symbols.sort_by_key(|symbol| Reverse(leading_underscores(&symbol.name)));
    symbols.into_iter().filter_map(|symbol| Some((symbol.place()?, symbol))).collect()
}
