//! The fifth phase: gives each jump and padding its size, and so each instruction its new offset.

mod offsets;

use anyhow::Result;

use crate::guard::{Guarded, Tally};
use crate::x86::assembler::Fixup;

pub use offsets::{Moved, NewOffset, OffsetMap, OffsetMaps};

/// One rewritten section.
pub struct LaidOut {
    pub code: Vec<u8>,
    /// What the section must be aligned to, if that is more than it was.
    pub alignment: u32,
    pub fixups: Vec<Fixup<u32>>,
    /// In order, after the instructions.
    pub cold: Vec<ColdStub>,
    /// The entries of its dispatch table, by original offset, if it has one.
    pub dispatch_table: Option<Vec<(u32, NewOffset)>>,
    pub tally: Tally,
    pub uses_lazy_state: bool,
}

pub struct ColdStub {
    pub start: NewOffset,
    /// The start of the guard that the stub serves.
    pub site: NewOffset,
}

pub fn lay_out(guarded: Guarded) -> Result<(LaidOut, OffsetMap)> {
    let Guarded { code, alignment, instructions, end, hops, cold, dispatch_table, tally, uses_lazy_state } = guarded;
    let assembled = code.finish()?;
    let at = |position| NewOffset(assembled.offset(position));
    let at_label = |label| NewOffset(assembled.label_offset(label));

    let instructions = instructions.iter().map(|written| Moved {
        old: written.old,
        start: at_label(written.start),
        entrance: at_label(written.entrance),
        done: at(written.done),
        end: at(written.end),
    });
    let hops = hops.into_iter().map(|hop| hop.map(at));
    let map = OffsetMap { instructions: instructions.collect(), end: at_label(end), hops: hops.collect() };
    let cold = cold.iter().map(|&(start, site)| ColdStub { start: at_label(start), site: at_label(site) }).collect();
    let dispatch_table =
        dispatch_table.map(|entries| entries.iter().map(|&(old, label)| (old, at_label(label))).collect());
    let (code, fixups) = (assembled.code, assembled.fixups);
    Ok((LaidOut { code, alignment, fixups, cold, dispatch_table, tally, uses_lazy_state }, map))
}
