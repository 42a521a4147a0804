//! Makes DWARF follow the code.
//!
//! Only the fields that hold a code address, or a distance from one, are edited. All else stays byte
//! for byte, so vendors' extensions survive and the cost is one quick pass. What cannot be understood
//! is an error, because it might hide such a field.

mod code;
mod cursor;
mod editor;
mod frames;
pub mod inlined;
mod lines;
mod lists;
pub mod new_unit;
mod thread_local;
mod units;

use anyhow::{Context, Result, anyhow, ensure};

use crate::elf::{Object, Section, text};
use crate::layout::OffsetMaps;
use crate::write::unwind::Mover;

use cursor::{Cursor, Record};
use editor::Editor;
pub use thread_local::symbols as thread_local_symbols;
use units::Units;

/// Runs while symbols still have their old values. Leaves each reference to an instruction as a
/// section's symbol plus a new offset.
pub fn rewrite(object: &mut Object, maps: &OffsetMaps, threads: bool) -> Result<()> {
    object.sections.iter_mut().filter(|section| is_out_of_reach(section)).for_each(Section::remove);
    if !object.sections.iter().any(Section::is_debug) {
        return Ok(());
    }
    object.sections.iter_mut().filter(|it| it.is_debug()).for_each(|it| thread_local::follow(it, threads));
    let edits = plan(object, maps).map(Editor::finish);
    edits
        .and_then(|edits| edits.apply(object, maps))
        .map_err(|cause| anyhow!("{cause:#}; `strip --strip-debug` leaves an object that can be rewritten"))
}

/// Stabs, and split DWARF that was left in the object, give code offsets with no relocation.
fn is_out_of_reach(section: &Section) -> bool {
    section.is_debug() && section.name.ends_with(b".dwo")
        || !section.is_loaded() && matches!(&*section.name, b".stab" | b".stabstr")
}

fn plan<'a>(object: &'a Object<'a>, maps: &'a OffsetMaps) -> Result<Editor<'a>> {
    ensure!(object.section_named(b".debug_line_end").is_none(), "--gdwarf-sections has split its line programs");
    let mut editor = Editor::new(object, maps);
    let mut units = Units::new(object)?;
    each_record(object, b".debug_info", |record| units.follow(&mut editor, record))?;
    each_record(object, b".debug_rnglists", |record| lists::follow_table(&mut editor, record))?;
    each_record(object, b".debug_loclists", |record| lists::follow_table(&mut editor, record))?;
    each_record(object, b".debug_aranges", |record| lists::follow_address_ranges(&mut editor, record))?;
    each_record(object, b".debug_line", |record| lines::follow(&mut editor, record))?;
    let mut mover = Mover::new(maps);
    each_record(object, b".debug_frame", |record| frames::follow(&mut editor, &mut mover, record))?;
    Ok(editor)
}

/// Visits the length-prefixed records of every section with this name.
fn each_record<'a>(object: &'a Object, name: &[u8], mut visit: impl FnMut(Record<'a>) -> Result<()>) -> Result<()> {
    for id in object.section_ids().filter(|&id| object[id].is_debug() && *object[id].name == *name) {
        let mut rest = Cursor::new(object, id);
        while !rest.is_empty() {
            let offset = rest.offset();
            let result = rest.record().and_then(|record| if record.body.is_empty() { Ok(()) } else { visit(record) });
            result.with_context(|| format!("{}+{offset:#x}", text(name)))?;
        }
    }
    Ok(())
}
