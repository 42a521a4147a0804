//! Adds a DWARF unit of our own to an object.

use std::collections::HashMap;

use anyhow::Result;
use gimli::LittleEndian;
use gimli::SectionId::{DebugAbbrev, DebugInfo, DebugLine};
use gimli::write::{Address, DwarfUnit, EndianVec, RelocateWriter, RelocationTarget, Sections};
use object::elf;

use crate::elf::{Object, Relocation, Section, SectionId};

pub const ENCODING: gimli::Encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };

pub struct NewUnit(Sections<Written>);

#[derive(Clone)]
struct Written {
    bytes: EndianVec<LittleEndian>,
    relocations: Vec<gimli::write::Relocation>,
}

impl RelocateWriter for Written {
    type Writer = EndianVec<LittleEndian>;

    fn writer(&self) -> &Self::Writer {
        &self.bytes
    }

    fn writer_mut(&mut self) -> &mut Self::Writer {
        &mut self.bytes
    }

    fn relocate(&mut self, relocation: gimli::write::Relocation) {
        self.relocations.push(relocation);
    }
}

pub fn address(section: SectionId, offset: u32) -> Address {
    Address::Symbol { symbol: section.0 as usize, addend: offset.into() }
}

/// The unit may have entries and lines, and no other tables.
pub fn write(mut unit: DwarfUnit) -> Result<NewUnit> {
    let mut sections = Sections::new(Written { bytes: EndianVec::new(LittleEndian), relocations: Vec::new() });
    unit.write(&mut sections)?;
    Ok(NewUnit(sections))
}

impl NewUnit {
    pub fn attach(self, object: &mut Object) {
        let mut added = HashMap::new();
        // Each refers only to those before it.
        for id in [DebugAbbrev, DebugLine, DebugInfo] {
            let Some(written) = self.0.get(id).filter(|it| !it.bytes.slice().is_empty()) else { continue };
            let mut section = Section::new(id.name().as_bytes(), elf::SectionFlags(0), written.bytes.slice().to_vec());
            section.relocations.extend(written.relocations.iter().map(|it| Relocation {
                offset: it.offset as u64,
                r_type: if it.size == 8 { elf::R_X86_64_64 } else { elf::R_X86_64_32 },
                symbol: object.section_symbol(match it.target {
                    RelocationTarget::Symbol(code) => SectionId(code as u32),
                    RelocationTarget::Section(other) => added[&other],
                }),
                addend: it.addend,
            }));
            added.insert(id, object.add_section(section));
        }
    }
}
