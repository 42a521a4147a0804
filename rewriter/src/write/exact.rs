//! Records which code was lifted exactly, and where its jump tables are. `sfi-link` may copy such code, since
//! every way into it is known. `docs/format.md` has the layout.

use std::collections::BTreeSet;
use std::ops::Range;

use object::elf;

use crate::analyse::liveness::Liveness;
use crate::elf::records::{self, Record};
use crate::elf::{Object, Place};
use crate::layout::OffsetMaps;
use crate::lift::{NodeId, Program};
use crate::x86::registers::Registers;

/// Linkers keep a section of this name out of the image, and let it refer to code that they drop.
pub const SECTION: &str = ".debug_sfi_exact";

const CODE: u32 = 0;
const TABLE: u32 = 1;
const USES_R11: u32 = 2;

/// What the linked objects say, each in order of address.
#[derive(Default)]
pub struct Exact {
    pub code: Vec<Range<u64>>,
    /// Each entry is an `i32`: the distance from the table's start to a case.
    pub tables: Vec<Range<u64>>,
    /// The functions in that code that may read what `%r11` holds when they start, or must leave it as it is.
    pub using_r11: BTreeSet<u64>,
}

impl Exact {
    pub fn read(section: &[u8]) -> Self {
        let mut exact = Self::default();
        for Record { at: address, size, kind } in records::read(section) {
            let range = address..address.saturating_add(size.into());
            match kind {
                CODE => exact.code.push(range),
                TABLE => exact.tables.push(range),
                USES_R11 => exact.using_r11.extend([address]),
                _ => {}
            }
        }
        for ranges in [&mut exact.code, &mut exact.tables] {
            ranges.sort_by_key(|range| range.start);
        }
        exact
    }

    pub fn covers(&self, code: &Range<u64>) -> bool {
        let before = &self.code[..self.code.partition_point(|range| range.start <= code.start)];
        before.last().is_some_and(|range| code.end <= range.end)
    }
}

pub fn attach(object: &mut Object, program: &Program, liveness: &Liveness, maps: &OffsetMaps) {
    // The large code model names a label by its distance from the GOT, which a module shows as a plain number.
    let mut immediates = program.nodes.iter().filter_map(|node| node.operation.immediate);
    if immediates.any(|it| { it.r_type } == elf::R_X86_64_GOTOFF64) {
        return;
    }
    let code = program.sections.iter().filter(|code| code.doubt.is_none() && !code.is_open);
    let using_r11 = code.clone().flat_map(|code| {
        let uses = |&id: &NodeId| program[id].starts_function && liveness.before(id).meets(Registers::R11);
        let start = move |id: NodeId| maps[&code.id].start(program[id].offset.into()).0.into();
        code.nodes.clone().filter(uses).map(move |id| (Place { section: code.id, offset: start(id) }, 1, USES_R11))
    });
    let code = code.map(|code| (Place { section: code.id, offset: 0 }, maps[&code.id].end.0, CODE));
    let tables = program.tables.iter().filter(|table| table.is_confirmed);
    let tables = tables.map(|table| (table.start, (table.entries.len() - table.below) as u32 * 4, TABLE));

    let all = code.chain(tables).chain(using_r11).filter(|&(_, size, _)| size != 0);
    records::attach(object, SECTION, all.map(|(at, size, kind)| Record { at, size, kind }).collect());
}
