//! What the linker is given so that the copies have a place, with their symbols and source lines.

use anyhow::Result;
use object::elf;
use sfi_verifier::layout::PAGE_SIZE;

use super::emit::{Copies, Fragment};
use super::frame_tables::{INDEX_ENTRY_SIZE, Tables};
use super::functions::Functions;
use super::lines;
use crate::elf::{Object, Section, Symbol};
use crate::link::image::{INT3, Image};
use crate::link::interface::{add_export, no_notes};

pub const CODE_SECTION: &str = ".sfi.copies";
/// The loader looks for an export of this name.
pub const COUNTERS_SYMBOL: &str = "__sfi_profile";

const CODE_ALIGNMENT: u64 = 64;

#[derive(Default, PartialEq)]
pub struct Room {
    /// To be linked. Its sections have the right sizes, and no contents yet.
    pub object: Option<Vec<u8>>,
    /// The bytes to leave after `.eh_frame_hdr`, after `.eh_frame` and before `.gcc_except_table`.
    pub frame_index: u32,
    pub frames: u32,
    pub exception_tables: u32,
    /// An address far outside an array may fall in the code by chance, and cut a block there. So if the first
    /// attempt does not fit, each later one moves the data by another page.
    pub attempt: u32,
}

impl Room {
    pub(super) fn new(
        image: &Image,
        functions: &Functions,
        copies: &Copies,
        tables: &Tables,
        counters: Option<&[u8]>,
        attempt: u32,
    ) -> Result<Self> {
        let mut object = Object::empty();
        object.add_symbol(Symbol {
            name: b"sfi-copies".into(),
            st_type: elf::STT_FILE,
            special: elf::SHN_ABS,
            ..Symbol::default()
        });
        let size = copies.code.len() + (attempt.saturating_sub(1) * PAGE_SIZE) as usize;
        let code = object.add_section(Section {
            sh_addralign: CODE_ALIGNMENT,
            ..Section::new(CODE_SECTION.as_bytes(), elf::SHF_ALLOC | elf::SHF_EXECINSTR, vec![INT3; size])
        });
        // A debugger that is told to stop in a function then stops once for each call.
        let name = |fragment: &Fragment| match functions.all[fragment.function].name {
            [] => b"__sfi_copy".to_vec(),
            name if fragment.is_entry => name.to_vec(),
            name => [name, b".part"].concat(),
        };
        let names: Vec<Vec<u8>> = copies.fragments.iter().map(name).collect();
        for (fragment, name) in copies.fragments.iter().zip(&names) {
            object.add_symbol(Symbol {
                name: name.clone().into(),
                st_type: elf::STT_FUNC,
                section: Some(code),
                value: fragment.offsets.start.into(),
                size: fragment.offsets.len() as u64,
                ..Symbol::default()
            });
        }
        lines::describe(&mut object, code, image, copies, &names)?;
        if let Some(counters) = counters {
            export_counters(&mut object, counters.len());
        }
        crate::write::roots::attach(&mut object);
        Ok(Self {
            attempt,
            object: Some(object.write()?),
            frame_index: copies.fragments.len() as u32 * INDEX_ENTRY_SIZE,
            frames: tables.frames.len() as u32,
            exception_tables: tables.exception_tables.len() as u32,
        })
    }
}

fn export_counters(object: &mut Object, size: usize) {
    let section = Section::new(b".data", elf::SHF_ALLOC | elf::SHF_WRITE, vec![0; size]);
    let section = Some(object.add_section(Section { sh_addralign: 8, ..section }));
    let name = COUNTERS_SYMBOL.as_bytes();
    let symbol =
        Symbol { name: name.into(), st_type: elf::STT_OBJECT, section, size: size as u64, ..Symbol::default() };
    let symbol = object.add_symbol(symbol);
    let mut notes = no_notes();
    add_export(&mut notes, COUNTERS_SYMBOL, symbol);
    object.add_section(notes);
}
