//! Tells debuggers and fault reports where the rewriter has inlined functions, in DWARF units of its own.

use std::collections::HashMap;
use std::ops::Range;

use gimli::write::{AttributeValue, Unit, UnitEntryId};
use gimli::{Dwarf, read};

use super::new_unit::address;
use crate::elf::SectionId;
use crate::read::frames::Bytes;

/// The loader knows such a unit by this.
const PRODUCER: &[u8] = b"sfi";

pub struct InlinedCall<'a> {
    pub section: SectionId,
    /// Its name is empty if it has no symbol.
    pub caller: Named<'a>,
    pub callee: Named<'a>,
}

pub struct Named<'a> {
    pub name: &'a [u8],
    /// Offsets in the section.
    pub code: Range<u32>,
}

pub fn describe(unit: &mut Unit, calls: &[InlinedCall]) {
    let (mut callers, mut callees) = (HashMap::new(), HashMap::new());
    for InlinedCall { section, caller, callee } in calls {
        let parent = *callers.entry((*section, caller.code.start)).or_insert_with(|| {
            let entry = add_function(unit, caller.name);
            set_range(unit, entry, *section, &caller.code);
            entry
        });
        let origin = *callees.entry(callee.name).or_insert_with(|| {
            let entry = add_function(unit, callee.name);
            unit.get_mut(entry).set(gimli::DW_AT_inline, AttributeValue::Inline(gimli::DW_INL_inlined));
            entry
        });
        let entry = unit.add(parent, gimli::DW_TAG_inlined_subroutine);
        set_range(unit, entry, *section, &callee.code);
        let entry = unit.get_mut(entry);
        entry.set(gimli::DW_AT_abstract_origin, AttributeValue::UnitRef(origin));
        // Zero says that they are unknown. With none at all, gdb would show no frame.
        entry.set(gimli::DW_AT_call_file, AttributeValue::Udata(0));
        entry.set(gimli::DW_AT_call_line, AttributeValue::Udata(0));
    }
    // A debugger demangles names by their unit's language.
    let is_cxx = calls.iter().any(|call| is_mangled(call.caller.name) || is_mangled(call.callee.name));
    let language = if is_cxx { gimli::DW_LANG_C_plus_plus } else { gimli::DW_LANG_C };
    let root = unit.get_mut(unit.root());
    root.set(gimli::DW_AT_language, AttributeValue::Language(language));
    root.set(gimli::DW_AT_producer, AttributeValue::String(PRODUCER.into()));
}

/// The addresses and name of each inlined callee, if [`describe`] wrote this unit of a linked module.
pub fn read<'a>(dwarf: &Dwarf<Bytes<'a>>, unit: &read::Unit<Bytes<'a>>) -> Option<Vec<(Range<u64>, &'a [u8])>> {
    let text = |entry: &read::DebuggingInformationEntry<Bytes<'a>>, name| {
        Some(dwarf.attr_string(unit, entry.attr_value(name)?).ok()?.slice())
    };
    let (mut entries, mut callees) = (unit.entries(), Vec::new());
    text(entries.next_dfs().ok()??, gimli::DW_AT_producer).filter(|&producer| producer == PRODUCER)?;
    while let Some(entry) = entries.next_dfs().ok()? {
        if let Some(read::AttributeValue::UnitRef(origin)) = entry.attr_value(gimli::DW_AT_abstract_origin) {
            let name = text(&unit.entry(origin).ok()?, gimli::DW_AT_name)?;
            let range = dwarf.die_ranges(unit, entry).ok()?.next().ok()?;
            callees.extend(range.map(|range| (range.begin..range.end, name)));
        }
    }
    Some(callees)
}

fn is_mangled(name: &[u8]) -> bool {
    name.starts_with(b"_Z")
}

fn add_function(unit: &mut Unit, name: &[u8]) -> UnitEntryId {
    let id = unit.add(unit.root(), gimli::DW_TAG_subprogram);
    for (attribute, is_wanted) in [(gimli::DW_AT_name, !name.is_empty()), (gimli::DW_AT_linkage_name, is_mangled(name))]
    {
        if is_wanted {
            unit.get_mut(id).set(attribute, AttributeValue::String(name.into()));
        }
    }
    id
}

fn set_range(unit: &mut Unit, entry: UnitEntryId, section: SectionId, code: &Range<u32>) {
    let entry = unit.get_mut(entry);
    entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(address(section, code.start)));
    entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(code.len() as u64));
}
