//! Removes the sections that cannot be carried over.

use object::elf;

use crate::elf::Object;

const STALE_PREFIXES: [&[u8]; 10] = [
    // Compilers' own forms of the code, from which a linker would make unguarded code.
    b".gnu.lto_",
    b".gnu.debuglto_",
    b".llvm.lto",
    b".llvmbc",
    b".llvmcmd",
    // Tables of symbol indexes or code offsets that only optimisers and profilers read.
    b".llvm_addrsig",
    b".llvm.call-graph-profile",
    b".llvm_bb_addr_map",
    b".sframe",
    // It promises shadow-stack support, and makes the linker write another kind of PLT.
    b".note.gnu.property",
];

pub fn drop_stale_sections(object: &mut Object) {
    for section in &mut object.sections {
        if section.sh_type != elf::SHT_GROUP && STALE_PREFIXES.iter().any(|prefix| section.name.starts_with(prefix)) {
            section.remove();
        }
    }
    let mut has_members = vec![false; object.sections.len()];
    for group in object.sections.iter().filter_map(|section| section.group) {
        has_members[group.0 as usize] = true;
    }
    for (section, has_members) in object.sections.iter_mut().zip(has_members) {
        if section.sh_type == elf::SHT_GROUP && !has_members {
            section.remove();
        }
    }
}
