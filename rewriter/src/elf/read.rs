//! Reads an object, and checks every index and offset once so that the passes need not.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{Crel, ElfFile64, FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ObjectSection, SectionIndex, elf};

use super::relocation::is_for_apx;
use super::{Object, Relocation, Section, SectionId, Symbol, SymbolId, field_size, text};
use crate::limits;

/// gcc marks an object that has no machine code with this symbol.
const ONLY_BITCODE: &[u8] = b"__gnu_lto_slim";

pub const BITCODE_ADVICE: &str = "LTO bitcode with no machine code; build it with -ffat-lto-objects or without -flto";

const FIXED_ADDRESS: &str = "an executable for a fixed address, which does not say which of its numbers are addresses; \
                             use one that was built with -pie or -static-pie";
pub const SHARED_MEMBER: &str = "a shared object, which cannot be a member of an archive";

const NO_ADDENDS: &str = "relocations with no addends, which x86-64 does not use";

type File<'data> = ElfFile64<'data, LE>;

impl<'data> Object<'data> {
    pub fn read(bytes: &'data [u8]) -> Result<Self> {
        check_identity(bytes)?;
        let file = File::parse(bytes).context("truncated or damaged ELF file")?;
        let mut object = Self {
            os_abi: file.elf_header().e_ident.os_abi,
            sections: read_sections(&file, bytes.len())?,
            symbols: read_symbols(&file, bytes.len())?,
            section_symbols: HashMap::new(),
            image: None,
        };
        for (index, symbol) in object.symbols.iter().enumerate() {
            ensure!(*symbol.name != *ONLY_BITCODE, BITCODE_ADVICE);
            if let (Some(section), elf::STT_SECTION) = (symbol.section, symbol.st_type) {
                ensure!(symbol.value == 0, "a section's symbol is not at its start");
                object.section_symbols.insert(section, SymbolId(index as u32));
            }
        }
        for (index, header) in file.elf_section_table().enumerate() {
            object.attach(SectionId(index.0 as u32), header, bytes).with_context(|| format!("section {}", index.0))?;
        }
        for section in &mut object.sections {
            section.relocations.sort_by_key(|relocation| relocation.offset);
        }
        Ok(object)
    }

    /// Gives a relocation or group section's contents to the sections that it describes.
    fn attach(&mut self, id: SectionId, header: &elf::SectionHeader64<LE>, bytes: &[u8]) -> Result<()> {
        if let Some((entries, _)) = header.rela(LE, bytes)? {
            let target = self.section_id(header.sh_info(LE))?;
            for entry in entries {
                self.add_relocation(target, Crel::from_rela(entry, LE, false))?;
            }
        } else if let Some((entries, _)) = header.crel(LE, bytes)? {
            ensure!(entries.is_rela(), NO_ADDENDS);
            let target = self.section_id(header.sh_info(LE))?;
            for entry in entries {
                self.add_relocation(target, entry?)?;
            }
        } else if let Some((_, members)) = header.group(LE, bytes)? {
            self[id].signature = Some(self.symbol_id(header.sh_info(LE))?);
            self[id].data = self[id].data[..4].to_vec().into();
            for member in members {
                let member = self.section_id(member.get(LE))?;
                self[member].group = Some(id);
            }
        } else if header.sh_flags(LE).contains(elf::SHF_LINK_ORDER) {
            self[id].link = Some(self.section_id(header.sh_link(LE))?);
        }
        Ok(())
    }

    fn add_relocation(&mut self, target: SectionId, entry: Crel) -> Result<()> {
        let Crel { r_offset: offset, r_sym, r_type, r_addend: addend } = entry;
        // An APX instruction becomes a trap, so its field needs no value. The linker may not know the type either.
        if r_type == elf::R_X86_64_NONE || is_for_apx(r_type) && self[target].is_code() {
            return Ok(());
        }
        let size = field_size(r_type).with_context(|| format!("unsupported relocation type {}", r_type.0))?;
        ensure!(
            offset.saturating_add(size.max(1)) <= self[target].data.len() as u64,
            "a relocation lies outside {}",
            text(&self[target].name)
        );
        let symbol = self.symbol_id(r_sym)?;
        self[target].relocations.push(Relocation { offset, r_type, symbol, addend });
        Ok(())
    }

    fn section_id(&self, index: u32) -> Result<SectionId> {
        ensure!((index as usize) < self.sections.len(), "no section {index}");
        Ok(SectionId(index))
    }

    fn symbol_id(&self, index: u32) -> Result<SymbolId> {
        ensure!((index as usize) < self.symbols.len(), "no symbol {index}");
        Ok(SymbolId(index))
    }
}

fn check_identity(bytes: &[u8]) -> Result<()> {
    let (ident, _) = object::from_bytes::<elf::FileHeader32<LE>>(bytes).ok().context("truncated ELF file")?;
    ensure!(ident.e_ident.magic == elf::ELFMAG, "not an ELF file");
    ensure!(ident.e_ident.class != elf::ELFCLASS32, "a 32-bit object; only x86-64 is supported");
    ensure!(
        ident.e_ident.data == elf::ELFDATA2LSB && ident.e_machine(LE) == elf::EM_X86_64,
        "an object for another architecture; only x86-64 is supported"
    );
    match ident.e_type(LE) {
        elf::ET_REL => Ok(()),
        elf::ET_DYN => bail!(SHARED_MEMBER),
        elf::ET_EXEC => bail!(FIXED_ADDRESS),
        _ => bail!("not a relocatable object"),
    }
}

fn read_sections<'data>(file: &File<'data>, file_size: usize) -> Result<Vec<Section<'data>>> {
    let table = file.elf_section_table();
    ensure!(!table.is_empty(), "an ELF file with no sections");
    ensure!(table.len() <= limits::SECTIONS, "more than {} sections", limits::SECTIONS);
    let mut sections = vec![Section::default()];
    let mut stored = limits::Budget::for_sections(file_size);
    let mut unpacked = limits::Budget::for_expansion(file_size);
    for (SectionIndex(index), header) in table.enumerate().skip(1) {
        let mut read = || -> Result<Section<'data>> {
            let name = table.section_name(LE, header)?;
            let sh_type = header.sh_type(LE);
            stored.spend(header.data(LE, file.data())?.len() as u64)?;
            unpacked.spend(name.len() as u64)?;
            match sh_type {
                elf::SHT_REL => bail!(NO_ADDENDS),
                elf::SHT_NULL | elf::SHT_RELA | elf::SHT_CREL | elf::SHT_SYMTAB | elf::SHT_SYMTAB_SHNDX => {
                    return Ok(Section::default());
                }
                elf::SHT_STRTAB if !name.starts_with(b".stab") => return Ok(Section::default()),
                _ => {}
            }
            let packed = object::Object::section_by_index(file, SectionIndex(index))?;
            let contents = packed.compressed_data()?;
            unpacked.spend(contents.uncompressed_size)?;
            let sh_addralign = match header.compression(LE, file.data())? {
                Some((compression, ..)) => compression.ch_addralign.get(LE),
                None => header.sh_addralign(LE),
            }
            .max(1);
            ensure!(
                sh_addralign.is_power_of_two() && sh_addralign <= limits::ALIGNMENT,
                "unsupported alignment {sh_addralign}"
            );
            Ok(Section {
                name: match name.strip_prefix(b".zdebug") {
                    Some(rest) => [b".debug", rest].concat().into(),
                    None => name.into(),
                },
                sh_type,
                sh_flags: header.sh_flags(LE).without(elf::SHF_COMPRESSED | elf::SHF_GROUP),
                sh_addralign,
                sh_entsize: header.sh_entsize(LE),
                data: contents.decompress()?,
                zero_fill: if sh_type == elf::SHT_NOBITS { header.sh_size(LE) } else { 0 },
                ..Section::default()
            })
        };
        sections.push(read().with_context(|| format!("truncated or damaged section {index}"))?);
    }
    Ok(sections)
}

fn read_symbols<'data>(file: &File<'data>, file_size: usize) -> Result<Vec<Symbol<'data>>> {
    let table = file.elf_symbol_table();
    ensure!(table.len() <= limits::SYMBOLS, "more than {} symbols", limits::SYMBOLS);
    let mut symbols = vec![Symbol::default()];
    let mut names = limits::Budget::for_expansion(file_size);
    for (index, symbol) in table.enumerate().skip(1) {
        let name = table.symbol_name(LE, symbol)?;
        names.spend(name.len() as u64)?;
        let section = table.symbol_section(LE, symbol, index)?;
        ensure!(
            section.is_none_or(|section| section.0 < file.elf_section_table().len()),
            "symbol {} is in a section that does not exist",
            text(name)
        );
        symbols.push(Symbol {
            name: name.into(),
            st_type: symbol.st_type(),
            st_bind: symbol.st_bind(),
            st_other: symbol.st_other(),
            section: section.map(|section| SectionId(section.0 as u32)),
            special: match symbol.st_shndx(LE) {
                elf::SHN_XINDEX => elf::SHN_UNDEF,
                special => special,
            },
            value: symbol.st_value(LE),
            size: symbol.st_size(LE),
        });
    }
    Ok(symbols)
}
