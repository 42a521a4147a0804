//! ELF files that have sections and nothing else.

use object::elf::{self, FileHeader64, SectionFlags, SectionHeader64, SectionType, Sym64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};

/// What debuggers and profilers call the gate area.
pub const GATE_NAME: &str = "sfi_gate";

const HEADER_SIZE: usize = size_of::<FileHeader64<LE>>();

/// A file with nothing but a header: 64-bit, little-endian, version 1, `ET_EXEC` and `EM_X86_64`.
pub static EMPTY: [u8; HEADER_SIZE] = {
    let (start, mut bytes) = (b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01", [0; _]);
    bytes.split_at_mut(start.len()).0.copy_from_slice(start);
    bytes
};

pub struct Section<'a> {
    pub name: &'a [u8],
    pub kind: SectionType,
    pub flags: SectionFlags,
    pub address: u64,
    pub size: u64,
    pub data: &'a [u8],
}

impl<'a> Section<'a> {
    pub fn holding(name: &'a [u8], data: &'a [u8]) -> Self {
        let (kind, flags) = (elf::SHT_PROGBITS, SectionFlags(0));
        Self { name, kind, flags, address: 0, size: data.len() as u64, data }
    }
}

/// The last section holds the names of all.
fn header(entry: u64, table_offset: u64, section_count: u16) -> FileHeader64<LE> {
    FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; _],
        },
        e_type: U16::new(LE, elf::ET_EXEC),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::new(LE, entry),
        e_phoff: U64::default(),
        e_shoff: U64::new(LE, table_offset),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, HEADER_SIZE as u16),
        e_phentsize: U16::default(),
        e_phnum: U16::default(),
        e_shentsize: U16::new(LE, size_of::<SectionHeader64<LE>>() as u16),
        e_shnum: U16::new(LE, section_count),
        e_shstrndx: U16::new(LE, elf::SymbolSection(section_count - 1)),
    }
}

/// The sections are numbered from 1. A symbol table's strings must be the next section.
pub fn file(entry: u64, sections: Vec<Section>) -> Vec<u8> {
    const NAMES: &[u8] = b".shstrtab";
    let mut names = vec![0];
    for name in sections.iter().map(|section| section.name).chain([NAMES]) {
        names.extend([name, &[0]].concat());
    }
    let last = Section { kind: elf::SHT_STRTAB, ..Section::holding(NAMES, &names) };

    let mut bytes = vec![0; HEADER_SIZE];
    let mut table = vec![0; size_of::<SectionHeader64<LE>>()];
    let mut name = 1;
    for (index, section) in (1..).zip(sections.iter().chain([&last])) {
        let is_symbols = section.kind == elf::SHT_SYMTAB;
        table.extend(bytes_of(&SectionHeader64 {
            sh_name: U32::new(LE, name),
            sh_type: U32::new(LE, section.kind),
            sh_flags: U64::new(LE, section.flags),
            sh_addr: U64::new(LE, section.address),
            sh_offset: U64::new(LE, bytes.len() as u64),
            sh_size: U64::new(LE, section.size),
            sh_link: U32::new(LE, if is_symbols { index + 1 } else { 0 }),
            sh_info: U32::new(LE, is_symbols.into()),
            sh_addralign: U64::new(LE, 1),
            sh_entsize: U64::new(LE, if is_symbols { size_of::<Sym64<LE>>() as u64 } else { 0 }),
        }));
        name += section.name.len() as u32 + 1;
        bytes.extend(section.data);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    let header = header(entry, bytes.len() as u64, sections.len() as u16 + 2);
    bytes[..HEADER_SIZE].copy_from_slice(bytes_of(&header));
    bytes.extend(table);
    bytes
}

/// Makes the first section of what [`file`] gave lie at another offset.
pub fn move_first_section(file: &mut [u8], offset: usize) -> Option<()> {
    let table = object::from_bytes::<FileHeader64<LE>>(file).ok()?.0.e_shoff.get(LE) as usize;
    let (sections, _) = object::slice_from_bytes_mut::<SectionHeader64<LE>>(&mut file[table..], 2).ok()?;
    sections[1].sh_offset.set(LE, offset as u64);
    Some(())
}

/// The symbol table entry of a global function.
pub fn function(name: u32, section: u16, address: u64, size: u64) -> Sym64<LE> {
    Sym64 {
        st_name: U32::new(LE, name),
        st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
        st_shndx: U16::new(LE, elf::SymbolSection(section)),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, size),
        ..Sym64::default()
    }
}
