//! Leads control from the original code into the copies. A function's address stays that of its original.

use std::collections::HashSet;

use anyhow::Result;

use super::blocks::Exit;
use super::emit::Copies;
use super::entrances::{Kind, Reference};
use super::functions::{Function, Functions};
use crate::link::image::{INT3, Image, JMP_REL32};

const JUMP_SIZE: u64 = 5;

pub fn redirect(image: &mut Image, functions: &Functions, copies: &Copies) -> Result<()> {
    let uncopied = functions.all.iter().flat_map(|it| &it.blocks).filter(|it| matches!(it.exit, Exit::Original));
    // A call there may give the original's address of a label, as its return address.
    let return_addresses: HashSet<u64> = uncopied.map(|block| block.next).collect();
    for &Reference { field, target, kind } in &functions.entrances.references {
        let Some(&copy) = copies.moved.get(&target) else { continue };
        match kind {
            Kind::Branch => image.aim(field, copy)?,
            Kind::Case { table } => image.write(field, (copy.wrapping_sub(table) as u32).to_le_bytes().into())?,
            // A label may move only if every address of it does, or two would no longer be equal.
            Kind::Pointer if functions.entrances.named.contains(&target) || return_addresses.contains(&target) => {}
            Kind::Pointer => image.write(field, copy.to_le_bytes().into())?,
        }
    }
    for function in &functions.all {
        let start = function.code.start;
        if let (Some(&copy), Some(end)) = (copies.moved.get(&start), room_for_jump(functions, function, copies)) {
            image.write(start, vec![INT3; (end - start) as usize])?;
            image.write(start, vec![JMP_REL32])?;
            image.aim(start + JUMP_SIZE, copy)?;
        }
    }
    Ok(())
}

/// The end of the instructions that a jump at the function's start would replace, if nothing else needs them.
fn room_for_jump(functions: &Functions, function: &Function, copies: &Copies) -> Option<u64> {
    let (text, start) = (&functions.text, function.code.start);
    let ends = text.instructions(function.code.clone()).map(|instruction| instruction.next_ip());
    let end = ends.into_iter().find(|&end| end >= start + JUMP_SIZE && text.is_target(end))?;
    let is_needed = functions.entrances.untouched.contains(&start)
        || functions.entrances.all.range(start + 1..end).next().is_some()
        || copies.exits.range(start..end).next().is_some();
    (!is_needed).then_some(end)
}
