//! The functions that the rewriter has inlined, which it lists in DWARF units of their own.

use gimli::{AttributeValue, DebuggingInformationEntry, Dwarf, EndianSlice, LittleEndian, Unit};

use crate::symbols::{LONGEST_NAME, readable};

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const PRODUCER: &[u8] = b"sfi";

/// A function's name, and the offset in its inlined code.
pub type Inlined = Option<(String, u64)>;

/// Fills in those of `found` whose addresses the unit covers. It stops when `has_time` gives None.
pub fn search(
    dwarf: &Dwarf<Bytes>,
    unit: &Unit<Bytes>,
    addresses: &[u64],
    found: &mut [Inlined],
    has_time: impl Fn() -> Option<()>,
) -> Option<()> {
    let mut entries = unit.entries();
    let producer = entries.next_dfs().ok()??.attr_value(gimli::DW_AT_producer)?;
    dwarf.attr_string(unit, producer).ok().filter(|producer| producer.slice() == PRODUCER)?;
    while let Some(entry) = entries.next_dfs().ok()? {
        has_time()?;
        let Some((start, size)) = range(entry).filter(|_| entry.tag() == gimli::DW_TAG_inlined_subroutine) else {
            continue;
        };
        for (address, found) in addresses.iter().zip(&mut *found) {
            let offset = address.wrapping_sub(start);
            if found.is_none() && offset < size {
                *found = Some((name(dwarf, unit, entry)?, offset));
            }
        }
    }
    Some(())
}

fn range(entry: &DebuggingInformationEntry<Bytes>) -> Option<(u64, u64)> {
    let AttributeValue::Addr(start) = entry.attr_value(gimli::DW_AT_low_pc)? else { return None };
    Some((start, entry.attr_value(gimli::DW_AT_high_pc)?.udata_value()?))
}

fn name(dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>, entry: &DebuggingInformationEntry<Bytes>) -> Option<String> {
    let AttributeValue::UnitRef(origin) = entry.attr_value(gimli::DW_AT_abstract_origin)? else { return None };
    let name = dwarf.attr_string(unit, unit.entry(origin).ok()?.attr_value(gimli::DW_AT_name)?).ok()?.slice();
    Some(readable(&name[..name.len().min(LONGEST_NAME)]))
}
