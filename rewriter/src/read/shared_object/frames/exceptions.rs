//! Finds the extent of a linked exception table, and the pointers in it.

use std::collections::HashSet;

use anyhow::{Context, Result};
use gimli::{DwEhPe, LittleEndian, Reader};

use super::{Bytes, Pointer, Table, field_size};
use crate::read::frames::exceptions::read_offset;
use crate::read::shared_object::SharedObject;

/// Returns its bytes and the pointers in its type table. Only its actions tell how many there are, and where it ends.
pub(super) fn read<'data>(file: &SharedObject<'data>, address: u64) -> Result<(&'data [u8], Vec<Pointer>)> {
    let table = Table { address, whole: Bytes::new(file.from(address)?, LittleEndian) };
    let mut rest = table.whole;
    if !DwEhPe(rest.read_u8()?).is_absent() {
        // The reader of exception tables refuses this kind, and says why.
        return Ok((&table.whole.slice()[..1], Vec::new()));
    }
    let type_encoding = DwEhPe(rest.read_u8()?);
    let types = match type_encoding.is_absent() {
        true => None,
        false => Some((rest.read_uleb128()? as usize).saturating_add(rest.offset_from(table.whole))),
    };
    let site_encoding = DwEhPe(rest.read_u8()?);
    let size = rest.read_uleb128()?;
    let mut sites = rest.split(size as usize)?;
    let first_action = rest.offset_from(table.whole);
    let mut actions = Vec::new();
    while !sites.is_empty() {
        for _ in 0..3 {
            read_offset(&mut sites, site_encoding)?;
        }
        actions.extend((sites.read_uleb128()? as usize).checked_sub(1).map(|it| it.saturating_add(first_action)));
    }

    let (mut end, mut type_count) = (types.unwrap_or(first_action), 0);
    let (mut seen_actions, mut seen_in_lists) = (HashSet::new(), HashSet::new());
    while let Some(action) = actions.pop() {
        if !seen_actions.insert(action) {
            continue;
        }
        let mut record = table.at(action)?;
        let filter = record.read_sleb128()?;
        let link = record.offset_from(table.whole);
        actions.extend(Some(record.read_sleb128()?).filter(|&it| it != 0).map(|it| link.wrapping_add(it as usize)));
        end = end.max(record.offset_from(table.whole));
        type_count = type_count.max(filter.max(0) as u64);
        // A negative filter names a list of types, as in `throw(A, B)`.
        if let (..0, Some(types)) = (filter, types) {
            let mut list = table.at(types.saturating_add(!filter as usize))?;
            while seen_in_lists.insert(list.offset_from(table.whole))
                && let number @ 1.. = list.read_uleb128()?
            {
                type_count = type_count.max(number);
            }
            end = end.max(list.offset_from(table.whole));
        }
    }
    let mut pointers = Vec::new();
    if let Some(types) = types {
        let size = type_count.saturating_mul(field_size(type_encoding)?.into()) as usize;
        let first = types.checked_sub(size).filter(|&first| first >= first_action);
        let mut entries = table.at(first.context("its type table is out of place")?)?;
        for _ in 0..type_count {
            pointers.extend(Some(table.pointer(&mut entries, type_encoding)?).filter(|it| it.target != 0));
        }
    }
    Ok((table.whole.slice().get(..end).context("it runs out of its segment")?, pointers))
}
