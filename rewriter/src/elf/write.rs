//! Writes an object: numbers what is left of it, and makes the tables that describe it.

use anyhow::{Context, Result};
use object::{I64, LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice, elf};

use super::{Object, Section, SectionId, text};

const HEADER_SIZE: usize = size_of::<elf::FileHeader64<LE>>();
const SYMTAB: u32 = 1;
const STRTAB: u32 = 2;
const SHSTRTAB: u32 = 3;

/// The file so far.
struct Writer {
    bytes: Vec<u8>,
    headers: Vec<elf::SectionHeader64<LE>>,
    names: Vec<u8>,
}

struct SymbolTable {
    /// The new index of each symbol, unless its section is gone.
    indexes: Vec<Option<u32>>,
    entries: Vec<elf::Sym64<LE>>,
    extended_sections: Vec<U32<LE>>,
    names: Vec<u8>,
    locals: u32,
}

impl Object<'_> {
    pub fn write(&self) -> Result<Vec<u8>> {
        // The ELF specification wants each group before its members.
        let mut order: Vec<SectionId> = self.section_ids().filter(|&id| !self[id].is_removed()).collect();
        order.sort_by_key(|&id| self[id].sh_type != elf::SHT_GROUP);
        let mut indexes = vec![0; self.sections.len()];
        let mut members = vec![Vec::new(); self.sections.len()];
        let mut count = SHSTRTAB + 1;
        for &id in &order {
            let headers = 1 + u32::from(!self[id].relocations.is_empty());
            indexes[id.0 as usize] = count;
            if let Some(group) = self[id].group {
                members[group.0 as usize].extend((count..count + headers).flat_map(u32::to_le_bytes));
            }
            count += headers;
        }
        let symbols = self.symbol_table(&indexes);
        let symbol_index = |id: super::SymbolId| {
            symbols.indexes[id.0 as usize]
                .with_context(|| format!("{} is used but its section is not kept", text(&self[id].name)))
        };

        let contents: usize = self.sections.iter().map(|it| it.data.len() + it.relocations.len() * 24 + 192).sum();
        let mut file = Writer::new(count, contents + symbols.entries.len() * 24 + symbols.names.len() + 512);
        for &id in &order {
            let section = &self[id];
            let index = indexes[id.0 as usize];
            let in_group = match section.group {
                Some(_) => elf::SHF_GROUP,
                None => elf::SectionFlags(0),
            };
            let (link, info) = match (section.signature, section.link) {
                (Some(signature), _) => (SYMTAB, symbol_index(signature)?),
                (None, Some(link)) => (indexes[link.0 as usize], 0),
                (None, None) => (0, 0),
            };
            file.add(index, section, &members[id.0 as usize], in_group, link, info);
            if !section.relocations.is_empty() {
                let mut entries = Vec::with_capacity(section.relocations.len());
                for relocation in &section.relocations {
                    let symbol = symbol_index(relocation.symbol)?;
                    entries.push(elf::Rela64 {
                        r_offset: U64::new(LE, relocation.offset),
                        r_info: elf::Rela64::r_info(LE, false, symbol, relocation.r_type),
                        r_addend: I64::new(LE, relocation.addend),
                    });
                }
                let name = [b".rela", &*section.name].concat();
                let table = table(&name, elf::SHT_RELA, &entries);
                file.add(index + 1, &table, &[], in_group | elf::SHF_INFO_LINK, SYMTAB, index);
            }
        }

        let plain = elf::SectionFlags(0);
        let symtab = table(b".symtab", elf::SHT_SYMTAB, &symbols.entries);
        file.add(SYMTAB, &symtab, &[], plain, STRTAB, symbols.locals);
        file.add(STRTAB, &table(b".strtab", elf::SHT_STRTAB, &symbols.names), &[], plain, 0, 0);
        if count >= u32::from(elf::SHN_LORESERVE) {
            file.headers.push(file.headers[0]);
            let extended = table(b".symtab_shndx", elf::SHT_SYMTAB_SHNDX, &symbols.extended_sections);
            file.add(count, &extended, &[], plain, SYMTAB, 0);
        }
        Ok(file.finish(self.os_abi))
    }

    fn symbol_table(&self, section_indexes: &[u32]) -> SymbolTable {
        let mut table = SymbolTable {
            indexes: vec![None; self.symbols.len()],
            entries: Vec::with_capacity(self.symbols.len()),
            extended_sections: Vec::with_capacity(self.symbols.len()),
            names: vec![0],
            locals: 0,
        };
        for local in [true, false] {
            table.locals = table.entries.len() as u32;
            for (id, symbol) in self.symbols.iter().enumerate() {
                let section = symbol.section.map(|section| section_indexes[section.0 as usize]);
                if symbol.is_local() != local || section == Some(0) {
                    continue;
                }
                let st_shndx = section.map_or(symbol.special, elf::SymbolSection::new);
                let extended = section.filter(|_| st_shndx == elf::SHN_XINDEX);
                table.indexes[id] = Some(table.entries.len() as u32);
                table.extended_sections.push(U32::new(LE, extended.unwrap_or(0)));
                table.entries.push(elf::Sym64 {
                    st_name: add_string(&mut table.names, &symbol.name),
                    st_info: elf::SymbolInfo::new(symbol.st_bind, symbol.st_type),
                    st_other: symbol.st_other,
                    st_shndx: U16::new(LE, st_shndx),
                    st_value: U64::new(LE, symbol.value),
                    st_size: U64::new(LE, symbol.size),
                });
            }
        }
        table
    }
}

impl Writer {
    fn new(sections: u32, likely_size: usize) -> Self {
        let zeros = [0; size_of::<elf::SectionHeader64<LE>>()];
        let (&null, _) = object::from_bytes(&zeros).expect("the sizes agree");
        let mut bytes = Vec::with_capacity(likely_size);
        bytes.resize(HEADER_SIZE, 0);
        Self { bytes, headers: vec![null; sections as usize], names: vec![0] }
    }

    fn add(&mut self, index: u32, section: &Section, tail: &[u8], flags: elf::SectionFlags, link: u32, info: u32) {
        // No reader needs more than this of a file offset, and a page for each section would be waste.
        let offset = self.bytes.len().next_multiple_of(section.sh_addralign.min(16) as usize);
        self.bytes.resize(offset, 0);
        self.bytes.extend_from_slice(&section.data);
        self.bytes.extend_from_slice(tail);
        self.headers[index as usize] = elf::SectionHeader64 {
            sh_name: add_string(&mut self.names, &section.name),
            sh_type: U32::new(LE, section.sh_type),
            sh_flags: U64::new(LE, section.sh_flags | flags),
            sh_addr: U64::new(LE, 0),
            sh_offset: U64::new(LE, offset as u64),
            sh_size: U64::new(LE, section.zero_fill.max((self.bytes.len() - offset) as u64)),
            sh_link: U32::new(LE, link),
            sh_info: U32::new(LE, info),
            sh_addralign: U64::new(LE, section.sh_addralign),
            sh_entsize: U64::new(LE, section.sh_entsize),
        };
    }

    fn finish(mut self, os_abi: elf::OsAbi) -> Vec<u8> {
        // `add` is about to append this name, and the table must hold it.
        let names = [&self.names[..], b".shstrtab\0"].concat();
        self.add(SHSTRTAB, &table(b".shstrtab", elf::SHT_STRTAB, &names), &[], elf::SectionFlags(0), 0, 0);

        let mut count = self.headers.len();
        if count >= usize::from(elf::SHN_LORESERVE) {
            self.headers[0].sh_size = U64::new(LE, std::mem::take(&mut count) as u64);
        }
        let offset = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(offset, 0);
        self.bytes.extend_from_slice(bytes_of_slice(&self.headers));
        let header = elf::FileHeader64 {
            e_ident: elf::Ident {
                magic: elf::ELFMAG,
                class: elf::ELFCLASS64,
                data: elf::ELFDATA2LSB,
                version: elf::EV_CURRENT,
                os_abi,
                abi_version: 0,
                padding: [0; 7],
            },
            e_type: U16::new(LE, elf::ET_REL),
            e_machine: U16::new(LE, elf::EM_X86_64),
            e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
            e_entry: U64::new(LE, 0),
            e_phoff: U64::new(LE, 0),
            e_shoff: U64::new(LE, offset as u64),
            e_flags: U32::new(LE, elf::FileFlags(0)),
            e_ehsize: U16::new(LE, HEADER_SIZE as u16),
            e_phentsize: U16::new(LE, 0),
            e_phnum: U16::new(LE, 0),
            e_shentsize: U16::new(LE, size_of::<elf::SectionHeader64<LE>>() as u16),
            e_shnum: U16::new(LE, count as u16),
            e_shstrndx: U16::new(LE, elf::SymbolSection::new(SHSTRTAB)),
        };
        self.bytes[..HEADER_SIZE].copy_from_slice(bytes_of(&header));
        self.bytes
    }
}

fn table<'a, T: object::Pod>(name: &'a [u8], sh_type: elf::SectionType, entries: &'a [T]) -> Section<'a> {
    let size = size_of::<T>() as u64;
    Section {
        name: name.into(),
        sh_type,
        sh_addralign: size.min(8),
        sh_entsize: if size == 1 { 0 } else { size },
        data: bytes_of_slice(entries).into(),
        ..Section::default()
    }
}

fn add_string(table: &mut Vec<u8>, string: &[u8]) -> U32<LE> {
    if string.is_empty() {
        return U32::new(LE, 0);
    }
    let offset = table.len() as u32;
    table.extend_from_slice(string);
    table.push(0);
    U32::new(LE, offset)
}
