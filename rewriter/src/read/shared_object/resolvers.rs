//! Makes a library's IFUNC resolvers wait for the C library.
//!
//! A static program runs resolvers before it has thread-local storage or a `strlen`, and those of a shared object
//! may count on both. So each gets a front that answers with zero until `link/dynamic/startup.c` asks again.
//! It takes the libraries one at a time, since a resolver may call the IFUNCs of those that its own needs.

use std::collections::HashMap;

use object::elf;

use crate::elf::{Object, Relocation, Section, SectionId, Symbol, SymbolId};

/// `cmpb $0,READY(%rip); jne RESOLVER; xor %eax,%eax; ret`
const FRONT: [u8; 16] = [0x80, 0x3d, 0, 0, 0, 0, 0, 0x0f, 0x85, 0, 0, 0, 0, 0x31, 0xc0, 0xc3];

pub fn defer(object: &mut Object, image: SectionId) {
    let is_resolver = |id: &SymbolId| object[*id].st_type == elf::STT_GNU_IFUNC && object[*id].section == Some(image);
    let resolvers: Vec<_> = (0..object.symbols.len() as u32).map(SymbolId).filter(is_resolver).collect();
    if resolvers.is_empty() {
        return;
    }
    let flag = Section::new(super::READY_SECTION.as_bytes(), elf::SHF_ALLOC | elf::SHF_WRITE, vec![0]);
    let flag = object.add_section(flag);
    let ready = object.section_symbol(flag);
    let section = object.add_section(Section {
        sh_addralign: FRONT.len() as u64,
        ..Section::new(b".text", elf::SHF_ALLOC | elf::SHF_EXECINSTR, Vec::new())
    });
    let mut fronts = HashMap::new();
    for id in resolvers {
        let value = *fronts.entry(object[id].value).or_insert_with(|| {
            let Symbol { value, size, .. } = object[id];
            let resolver = object.add_symbol(super::unnamed_function(image, value..value.saturating_add(size)));
            let start = object[section].data.len() as u64;
            let field =
                |at, symbol, addend| Relocation { offset: start + at, r_type: elf::R_X86_64_PC32, symbol, addend };
            object[section].data.to_mut().extend(FRONT);
            object[section].relocations.extend([field(2, ready, -5), field(9, resolver, -4)]);
            start
        });
        object[id] = Symbol { section: Some(section), value, size: FRONT.len() as u64, ..object[id].clone() };
    }
}
