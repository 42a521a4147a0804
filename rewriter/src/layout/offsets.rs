//! Where each instruction went.

use std::collections::BTreeMap;

use crate::elf::SectionId;
use crate::guard::Hop;

/// An offset in a rewritten code section. Offsets in the original are plain numbers, from [`crate::elf::Place`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NewOffset(pub u32);

/// The new code of one original instruction.
#[derive(Clone, Copy, Debug)]
pub struct Moved {
    pub old: u32,
    /// Where its guard begins.
    pub start: NewOffset,
    /// Where a branch goes. That may be past a first instruction that serves a return or the dispatch table.
    pub entrance: NewOffset,
    /// Just after it has had its effect. Probes and restored registers come later.
    pub done: NewOffset,
    /// Before any padding for the next instruction.
    pub end: NewOffset,
}

/// The three views of an offset between two instructions differ by what was inserted between them.
/// Each is monotonic, and takes an offset inside an instruction or outside the section to the next
/// boundary that there is.
#[derive(Default)]
pub struct OffsetMap {
    /// Sorted.
    pub instructions: Vec<Moved>,
    /// The end of the rewritten instructions.
    pub end: NewOffset,
    /// Sorted, and in the cold stubs too.
    pub hops: Vec<Hop<NewOffset>>,
}

pub type OffsetMaps = BTreeMap<SectionId, OffsetMap>;

impl OffsetMap {
    /// For a label, or the start of a range.
    pub fn start(&self, old: i64) -> NewOffset {
        self.instructions.get(self.count_before(old)).map_or(self.end, |next| next.start)
    }

    /// For a branch.
    pub fn entrance(&self, old: i64) -> NewOffset {
        self.instructions.get(self.count_before(old)).map_or(self.end, |next| next.entrance)
    }

    /// For the end of a range that is not empty.
    pub fn end(&self, old: i64) -> NewOffset {
        self.previous(old).map_or(NewOffset(0), |previous| previous.end)
    }

    /// For a fact that holds once the instruction before has run, such as a row of the unwind table.
    pub fn done(&self, old: i64) -> NewOffset {
        self.previous(old).map_or(NewOffset(0), |previous| previous.done)
    }

    /// The new start and length of a range.
    pub fn range(&self, start: i64, length: u64) -> (NewOffset, u32) {
        let new_start = self.start(start);
        (new_start, self.end(start.saturating_add_unsigned(length)).0.saturating_sub(new_start.0))
    }

    fn previous(&self, old: i64) -> Option<&Moved> {
        self.instructions[..self.count_before(old)].last()
    }

    fn count_before(&self, old: i64) -> usize {
        self.instructions.partition_point(|moved| i64::from(moved.old) < old)
    }
}
