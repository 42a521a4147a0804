//! The table that leads from an address in a shared object's original code to the rewritten instruction.
//!
//! A distance with no relocation may lead to any piece, so the table covers all the code, and must be small.
//! It starts with two words for each block of [`BLOCK_SIZE`] bytes: the distances from the first of them to a
//! *base* and to a *row*. A row has a word for each byte of the block: the distance from the base to the rewritten
//! instruction, or zero. Blocks whose instructions lie alike share a row.

use std::collections::HashMap;

use object::elf;

use crate::elf::{Object, Relocation, Section, SymbolId};
use crate::layout::OffsetMaps;
use crate::lift::Program;

const TABLE_SECTION: &str = ".sfi.image.blocks";
/// For each image, three 64-bit words: where its original code starts, how long that is, and where its table is.
pub const RANGES_SECTION: &str = ".sfi.ranges";

/// `link/runtime.s` has these built in.
const BLOCK_SIZE: u64 = 16;
const ENTRY_SIZE: u64 = 8;
const WORD_SIZE: u64 = 4;

type Row = [u32; BLOCK_SIZE as usize];

#[derive(Clone, Copy)]
struct Target {
    /// From the start of the first block.
    old: u64,
    section: SymbolId,
    new: u32,
}

pub fn add_table(object: &mut Object, program: &Program, maps: &OffsetMaps) {
    let Some(image) = &object.image else { return };
    let start = image.pieces.first().map_or(0, |piece| piece.addresses.start / BLOCK_SIZE * BLOCK_SIZE);
    let size = image.pieces.last().map_or(0, |piece| piece.addresses.end) - start;
    let mut targets = Vec::new();
    for code in &program.sections {
        let Some(piece) = image.piece(code.id) else { continue };
        // In a piece that is lifted exactly, guards may rely on the instructions before them, so only its
        // labels get entries. A branch to any other place is a fault.
        let instructions = program.nodes_of(code).iter().zip(&maps[&code.id].instructions);
        let labels = instructions.filter(|(node, _)| code.is_open || node.is_label || node.is_address_taken);
        targets.extend(labels.map(|(_, moved)| Target {
            old: piece.addresses.start - start + u64::from(moved.old),
            section: code.symbol,
            new: moved.entrance.0,
        }));
    }
    let image = image.symbol;
    let table = object.add_section(table(&targets, size.div_ceil(BLOCK_SIZE)));
    let address = |offset, symbol, addend| Relocation { offset, r_type: elf::R_X86_64_64, symbol, addend };
    let relocations = vec![address(0, image, start as i64), address(16, object.section_symbol(table), 0)];
    let record = [0, size, 0].into_iter().flat_map(u64::to_le_bytes).collect();
    object
        .add_section(Section { relocations, ..Section::new(RANGES_SECTION.as_bytes(), elf::SectionFlags(0), record) });
}

fn table(mut targets: &[Target], blocks: u64) -> Section<'static> {
    let mut bytes = vec![0; (blocks * ENTRY_SIZE) as usize];
    let mut relocations = Vec::new();
    let mut rows: HashMap<Row, u64> = HashMap::new();
    let append = |bytes: &mut Vec<u8>, row: Row| {
        bytes.extend(row.map(u32::to_le_bytes).as_flattened());
        (bytes.len() - size_of::<Row>()) as u64
    };
    for block in 0..blocks {
        let count = targets.iter().take_while(|it| it.old / BLOCK_SIZE == block).count();
        let own = targets.split_off(..count).unwrap_or_default();
        let entry = block * ENTRY_SIZE;
        let mut distance = |offset, to: &Target, more: i64| {
            let addend = i64::from(to.new) + more;
            relocations.push(Relocation { offset, r_type: elf::R_X86_64_PC32, symbol: to.section, addend });
        };
        let mut row = Row::default();
        let row_start = if own.iter().all(|it| it.section == own[0].section) {
            // The base lies a byte before the first instruction, since zero means none.
            own.first().inspect(|first| distance(entry, first, -1));
            own.iter().for_each(|it| row[(it.old % BLOCK_SIZE) as usize] = it.new - own[0].new + 1);
            *rows.entry(row).or_insert_with(|| append(&mut bytes, row))
        } else {
            // Only the linker knows how far apart two pieces are. The base is the entry itself.
            let row_start = append(&mut bytes, row);
            for target in own {
                let word = row_start + target.old % BLOCK_SIZE * WORD_SIZE;
                distance(word, target, (word - entry) as i64);
            }
            row_start
        };
        bytes[(entry + WORD_SIZE) as usize..][..4].copy_from_slice(&((row_start - entry) as u32).to_le_bytes());
    }
    relocations.sort_by_key(|it| it.offset);
    Section { sh_addralign: ENTRY_SIZE, relocations, ..Section::new(TABLE_SECTION.as_bytes(), elf::SHF_ALLOC, bytes) }
}

/// The rewritten instruction for the byte at `offset` in the code. `word` reads the linked module.
pub fn look_up(table: u64, offset: u64, word: impl Fn(u64) -> Option<i32>) -> Option<u64> {
    let entry = table + offset / BLOCK_SIZE * ENTRY_SIZE;
    let from_entry = |field| Some(entry.wrapping_add_signed(word(field)?.into()));
    let distance = word(from_entry(entry + WORD_SIZE)? + offset % BLOCK_SIZE * WORD_SIZE).filter(|&it| it != 0)?;
    Some(from_entry(entry)?.wrapping_add_signed(distance.into()))
}
