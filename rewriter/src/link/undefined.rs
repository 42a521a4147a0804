//! Tells which undefined symbols can become imports.
//!
//! An import is a function. Code that read one as a variable would get the bytes of a jump, so a symbol counts only if
//! an input calls it, or says that it is a function.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use object::elf;

use super::Unit;
use super::summary::{Rank, Summary};
use crate::read::shared_object::{self, SharedObject};

/// Any other symbol is an error, unless it `may_stay` undefined.
pub fn functions(
    undefined: &BTreeSet<String>,
    units: &[Unit],
    summaries: &[(Summary, Rank)],
    may_stay: bool,
) -> Result<Vec<String>> {
    let mut called: HashSet<&[u8]> = HashSet::new();
    for (unit, (summary, _)) in units.iter().zip(summaries) {
        match shared_object::original(&unit.file.bytes) {
            Some(bytes) => called.extend(called_by_shared_object(bytes)?),
            None => called.extend(summary.calls.iter().map(Vec::as_slice)),
        }
    }
    let (functions, others): (Vec<String>, Vec<String>) =
        undefined.iter().cloned().partition(|name| called.contains(name.as_bytes()));
    ensure!(
        may_stay || others.is_empty(),
        "undefined, and not known to be a function: {}; a host cannot supply a variable, so define each, or name it \
         with --import if it is a function",
        others.join(", ")
    );
    Ok(functions)
}

fn called_by_shared_object(bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let file = SharedObject::parse(bytes)?;
    let slots = file.relocations()?.into_iter().filter(|it| it.r_type == elf::R_X86_64_JUMP_SLOT);
    let in_plt: HashSet<usize> = slots.map(|it| it.symbol).collect();
    let symbols = file.symbols()?.into_iter().enumerate();
    let functions = symbols.filter(|(index, it)| in_plt.contains(index) || it.entry.st_type() == elf::STT_FUNC);
    Ok(functions.map(|(_, symbol)| symbol.name).collect())
}
