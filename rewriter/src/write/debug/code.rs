//! Where a code address in DWARF goes.

use crate::elf::{Object, Place};
use crate::layout::{NewOffset, OffsetMap, OffsetMaps};

/// An address in a section that was rewritten.
#[derive(Clone, Copy)]
pub struct CodeAddress<'a> {
    pub map: &'a OffsetMap,
    pub old: i64,
    old_section_size: i64,
}

impl<'a> CodeAddress<'a> {
    pub fn of(object: &Object, maps: &'a OffsetMaps, place: Place) -> Option<Self> {
        let map = maps.get(&place.section)?;
        Some(Self { map, old: place.offset, old_section_size: object[place.section].data.len() as i64 })
    }

    pub fn plus(self, distance: u64) -> Self {
        Self { old: self.old.saturating_add_unsigned(distance), ..self }
    }

    /// One monotonic function serves starts and ends alike, so ranges that touched or nested still do.
    ///
    /// An address inside an instruction keeps its distance from the end. That is for gcc, which ends a
    /// location one byte before a return address to say that it holds at a call but not during it.
    pub fn moved(self) -> NewOffset {
        let instructions = &self.map.instructions;
        let (before, after) = instructions.split_at(instructions.partition_point(|it| i64::from(it.old) < self.old));
        let (boundary, next) =
            after.first().map_or((self.old_section_size, self.map.end), |it| (it.old.into(), it.start));
        match before.last() {
            Some(around) if self.old < boundary => {
                let from_end = around.done.0.saturating_sub((boundary - self.old) as u32);
                NewOffset(from_end.max(around.start.0 + 1).min(around.done.0))
            }
            _ => next,
        }
    }

    /// What a distance from here becomes.
    pub fn moved_distance(self, distance: u64) -> u64 {
        self.plus(distance).moved().0.saturating_sub(self.moved().0).into()
    }
}
