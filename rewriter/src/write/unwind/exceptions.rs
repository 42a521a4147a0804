//! Makes a function's exception table name the new call sites and landing pads.

use anyhow::{Result, ensure};
use gimli::DwEhPe;

use super::{make_encoding_relative, make_relocations_relative, push_unsigned};
use crate::elf::{Object, Splice};
use crate::layout::OffsetMaps;
use crate::read::frames::exceptions::ExceptionTable;

pub fn rewrite(object: &mut Object, old: &ExceptionTable, maps: &OffsetMaps) -> Result<Splice> {
    let map = &maps[&old.function.section];
    let function = map.start(old.function.offset).0;
    let mut sites = Vec::new();
    for site in &old.header.call_sites {
        let (start, length) = map.range(old.old_offset(site.start), site.length);
        let landing_pad = match site.landing_pad {
            0 => 0,
            distance => map.entrance(old.old_offset(distance)).0 - function,
        };
        ensure!((landing_pad == 0) == (site.landing_pad == 0), "a landing pad has moved to its function's start");
        for value in [(start.0 - function).into(), length.into(), landing_pad.into(), site.action] {
            push_unsigned(&mut sites, value);
        }
    }
    let mut table = vec![gimli::DW_EH_PE_uleb128.0];
    push_unsigned(&mut table, sites.len() as u64);
    table.extend(sites);

    let mut bytes = vec![gimli::DW_EH_PE_omit.0, old.header.type_encoding];
    if !DwEhPe(old.header.type_encoding).is_absent() {
        make_encoding_relative(&mut bytes[1]);
        let relocations = &mut object[old.place.section].relocations;
        let [first, last] = [0, old.header.types_distance]
            .map(|distance| relocations.partition_point(|it| it.offset < old.header.end as u64 + distance));
        make_relocations_relative(&mut relocations[first..last]);
        push_unsigned(&mut bytes, table.len() as u64 + old.header.types_distance);
    }
    bytes.extend(table);
    Ok(Splice { range: old.place.offset as usize..old.header.end, bytes })
}
