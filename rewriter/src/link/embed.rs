//! Wraps a module in an ordinary object, for a host to carry inside its own executable.

use anyhow::Result;
use object::elf;

use crate::elf::{Object, Section, Symbol};

/// Defines `NAME_module_size` and `NAME_module_bytes`, in memory that is neither writable nor executable.
pub fn object(name: &str, module: &[u8]) -> Result<Vec<u8>> {
    let mut object = Object::empty();
    let length = module.len() as u64;
    let data = [&length.to_le_bytes(), module].concat();
    let section = object.add_section(Section { sh_addralign: 8, ..Section::new(b".rodata", elf::SHF_ALLOC, data) });
    for (suffix, value, size) in [("size", 0, 8), ("bytes", 8, length)] {
        object.add_symbol(Symbol {
            name: format!("{name}_module_{suffix}").into_bytes().into(),
            st_type: elf::STT_OBJECT,
            st_bind: elf::STB_GLOBAL,
            section: Some(section),
            value,
            size,
            ..Symbol::default()
        });
    }
    // Without it, the linker would make the host's stack executable.
    object.add_section(Section::new(b".note.GNU-stack", Default::default(), Vec::new()));
    object.write()
}

/// Declares what `object` defines, for C and C++.
pub fn header(name: &str) -> String {
    include_str!("embed.h").replace("NAME", name)
}
