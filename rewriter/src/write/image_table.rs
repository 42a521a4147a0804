//! The table that leads from an address in a shared object's original code to the rewritten instruction.
//!
//! A distance with no relocation may lead to any piece, so the table covers all the code, and must be small.
//! It starts with a word for each block of [`BLOCK_SIZE`] bytes: the distance from there to the block's first *group*.
//! A group is a word, the distance from there to a *base*, and then entries. An entry has 16 bits, the distance from the
//! base to a rewritten instruction, and then the original's offset in the block. In place of the 16 bits, [`END`] ends
//! the block's groups, and [`MORE`] says that another follows.

use std::ops::Range;

use anyhow::{Context, Result};
use object::elf;

use super::join;
use crate::elf::{Object, Relocation, Section, SectionId, SymbolId};
use crate::layout::OffsetMaps;
use crate::lift::Program;

const TABLE_SECTION: &str = ".sfi.image.table";
/// For each image, three 64-bit words: where its original code starts, how long that is, and where its table is.
pub const RANGES_SECTION: &str = ".sfi.ranges";

/// `link/runtime.s` has these built in.
const BLOCK_SIZE: u64 = 256;
const WORD_SIZE: u64 = 4;
const ENTRY_SIZE: u64 = 3;
const END: u16 = 0;
const MORE: u16 = 1;

/// A group's base lies this far before its first instruction, so that no entry looks like one of those two.
const BIAS: u32 = 2;

/// An original instruction that has an entry.
#[derive(Clone, Copy)]
pub struct Target {
    /// In the image.
    old: u32,
    section: SectionId,
    new: u32,
    /// It goes early in its group, as a search takes the entries in turn.
    is_likely: bool,
}

/// In order of address.
pub fn targets(object: &Object, program: &Program, maps: &OffsetMaps) -> Vec<Target> {
    let mut targets = Vec::new();
    for code in &program.sections {
        let Some(piece) = code.piece(object) else { continue };
        // In a piece that is lifted exactly, guards may rely on the instructions before them, so only its
        // labels get entries. A branch to any other place is a fault.
        let instructions = program.nodes_of(code).iter().zip(&maps[&code.id].instructions);
        let labels = instructions.filter(|(node, _)| code.is_open || node.is_label || node.is_address_taken);
        targets.extend(labels.map(|(node, moved)| Target {
            old: piece.addresses.start as u32 + moved.old,
            section: code.id,
            new: moved.entrance.0,
            is_likely: node.is_root || node.is_address_taken,
        }));
    }
    targets
}

pub fn add_table(object: &mut Object, mut targets: Vec<Target>, joined: &join::Plan) {
    let Some(image) = &object.image else { return };
    for target in &mut targets {
        let (section, start) = joined.place(target.section);
        (target.section, target.new) = (section, start + target.new);
    }
    let start = image.pieces.first().map_or(0, |piece| piece.addresses.start);
    let end = image.pieces.last().map_or(0, |piece| piece.addresses.end);
    let ranges = attach(object, image.symbol, start..end, &targets);
    object.add_section(ranges);
}

/// Returns the section of ranges that names the table.
fn attach(object: &mut Object, image: SymbolId, code: Range<u64>, mut targets: &[Target]) -> Section<'static> {
    let blocks = code.start / BLOCK_SIZE..code.end.div_ceil(BLOCK_SIZE);
    // Blocks with no entry share the group that follows the words.
    let empty = (blocks.end - blocks.start) * WORD_SIZE;
    let mut bytes = vec![0; (empty + WORD_SIZE) as usize + size_of_val(&END)];
    let mut relocations = Vec::new();
    for (block, word) in blocks.clone().zip((0..).step_by(WORD_SIZE as usize)) {
        let count = targets.iter().take_while(|it| u64::from(it.old) / BLOCK_SIZE == block).count();
        let mut own = targets.split_off(..count).unwrap_or_default();
        let first_group = if own.is_empty() { empty } else { bytes.len() as u64 };
        bytes[word as usize..][..WORD_SIZE as usize].copy_from_slice(&((first_group - word) as u32).to_le_bytes());
        while let Some(&first) = own.first() {
            let distance = |it: &Target| {
                let distance = it.new.checked_sub(first.new).filter(|_| it.section == first.section)?;
                u16::try_from(distance + BIAS).ok()
            };
            let group = own.split_off(..own.iter().map_while(distance).count()).unwrap_or_default();
            relocations.push(Relocation {
                offset: bytes.len() as u64,
                r_type: elf::R_X86_64_PC32,
                symbol: object.section_symbol(first.section),
                addend: i64::from(first.new) - i64::from(BIAS),
            });
            bytes.extend([0; WORD_SIZE as usize]);
            for target in
                [true, false].into_iter().flat_map(|early| group.iter().filter(move |it| it.is_likely == early))
            {
                bytes.extend(distance(target).into_iter().flat_map(u16::to_le_bytes).chain([target.old as u8]));
            }
            bytes.extend(if own.is_empty() { END } else { MORE }.to_le_bytes());
        }
    }
    let table = Section::new(TABLE_SECTION.as_bytes(), elf::SHF_ALLOC, bytes);
    let table = object.add_section(Section { sh_addralign: WORD_SIZE, relocations, ..table });
    let start = blocks.start * BLOCK_SIZE;
    let address = |offset, symbol, addend| Relocation { offset, r_type: elf::R_X86_64_64, symbol, addend };
    let relocations = vec![address(0, image, start as i64), address(16, object.section_symbol(table), 0)];
    let record = [0, code.end - start, 0].into_iter().flat_map(u64::to_le_bytes).collect();
    Section { relocations, ..Section::new(RANGES_SECTION.as_bytes(), elf::SectionFlags(0), record) }
}

/// The rewritten instruction for the byte at `offset` in the code. `word` reads the linked module.
pub fn look_up(table: u64, offset: u64, word: impl Fn(u64) -> Option<i32>) -> Option<u64> {
    let follow = |at: u64| Some(at.wrapping_add_signed(word(at)?.into()));
    let mut group = follow(table + offset / BLOCK_SIZE * WORD_SIZE)?;
    let mut entry = group + WORD_SIZE;
    loop {
        let [low, high, old, _] = word(entry)?.to_le_bytes();
        match u16::from_le_bytes([low, high]) {
            END => return None,
            MORE => (group, entry) = (entry + 2, entry + 2 + WORD_SIZE),
            distance if old == offset as u8 => return Some(follow(group)?.wrapping_add(distance.into())),
            _ => entry += ENTRY_SIZE,
        }
    }
}

/// Gives an object of format 1 a table in place of its own. That has two words for each 16 bytes of code: the distances
/// from the first to a base and to a row, which has a word for each byte, with a relocation or from the base.
pub fn upgrade(object: &mut Object) -> Result<()> {
    let Some(id) = object.section_named(b".sfi.image.blocks") else { return Ok(()) };
    let ranges = object.section_named(RANGES_SECTION.as_bytes()).context("it lacks its ranges")?;
    let read = || {
        let (old, ranges) = (&object[id], &object[ranges]);
        let word = |at: u64| Some(u32::from_le_bytes(*old.data.get(at as usize..)?.first_chunk()?));
        let (image, size) = (*ranges.relocation_at(0)?, u32::from_le_bytes(*ranges.data.get(8..)?.first_chunk()?));
        let start = u32::try_from(image.addend).ok().filter(|start| start.checked_add(size).is_some())?;
        let mut targets = Vec::new();
        for offset in 0..size {
            let entry = u64::from(offset / 16) * 8;
            let field = entry + u64::from(word(entry + 4)?) + u64::from(offset % 16) * 4;
            let (base, distance) = match (old.relocation_at(field), word(field)?) {
                (Some(own), _) => (own, entry as i64 - field as i64),
                (None, 0) => continue,
                (None, distance) => (old.relocation_at(entry)?, distance.into()),
            };
            let place = object.place(base.symbol, base.addend.wrapping_add(distance))?;
            let new = place.offset.try_into().ok().filter(|&new| u64::from(new) <= crate::limits::CODE_SIZE)?;
            targets.push(Target { old: start + offset, section: place.section, new, is_likely: false });
        }
        Some((image.symbol, start.into()..u64::from(start + size), targets))
    };
    let (image, code, targets) = read().context("its table of original code is damaged")?;
    // A list of roots may name the old sections, so they keep their places.
    object[id] = Section::new(b".rodata", elf::SHF_ALLOC, Vec::new());
    object[ranges] = attach(object, image, code, &targets);
    Ok(())
}
