//! Where a debugger finds a module's thread-local variables. Left to itself it asks the host's C library,
//! and shows the host's memory.
//!
//! Without threads each has a fixed address. With them, it depends on a private word that DWARF cannot name
//! to gdb, so the variable has no place at all.

use gimli::constants::*;
use object::read::elf::{ElfFile64, ProgramHeader, Sym};
use object::{LittleEndian as LE, Object, ObjectSection, elf};
use sfi_verifier::layout::{IMAGE_START, THREAD_POINTER};

use crate::elf::Section;

/// The thread pointer, where the variables end, as an address in the module's file.
const POINTER: u32 = THREAD_POINTER - IMAGE_START;

/// Far from any canonical address. A debugger could read even a guard zone.
const UNREADABLE: u64 = 1 << 62;

/// A constant of eight bytes, and the operation that looks it up.
const EXPRESSION_SIZE: usize = 10;

/// What `%rsp` held on entry, as a call would have recorded it. None does, so debuggers say "optimized out".
const NOWHERE: [u8; 3] = [DW_OP_entry_value.0, 1, DW_OP_reg7.0];

/// Replaces each such expression by another of its size. Only they have these relocations.
pub fn follow(section: &mut Section, threads: bool) {
    let data = &mut section.data;
    section.relocations.retain_mut(|relocation| {
        let start = (relocation.offset as usize).saturating_sub(1);
        let Some(&[first, .., last]) = data.get(start..start.saturating_add(EXPRESSION_SIZE)) else { return true };
        let new_type = match relocation.r_type {
            elf::R_X86_64_DTPOFF32 => elf::R_X86_64_TPOFF32,
            elf::R_X86_64_DTPOFF64 => elf::R_X86_64_TPOFF64,
            _ => return true,
        };
        if ![DW_OP_const8u.0, DW_OP_addr.0].contains(&first)
            || ![DW_OP_form_tls_address.0, DW_OP_GNU_push_tls_address.0].contains(&last)
        {
            return true;
        }
        let expression = &mut data.to_mut()[start..][..EXPRESSION_SIZE];
        if threads {
            expression.fill(DW_OP_nop.0);
            expression[..NOWHERE.len()].copy_from_slice(&NOWHERE);
            return false;
        }
        (expression[0], expression[EXPRESSION_SIZE - 1]) = (DW_OP_addr.0, DW_OP_nop.0);
        (relocation.r_type, relocation.addend) = (new_type, relocation.addend.wrapping_add(POINTER.into()));
        true
    });
}

/// The same for the variables that have only a symbol, in a linked module. Each edit is a file offset and its new bytes.
pub fn symbols(file: &ElfFile64<LE>, threads: bool) -> Vec<(usize, Vec<u8>)> {
    let segment = file.elf_program_headers().iter().find(|it| it.p_type(LE) == elf::PT_TLS);
    let (Some(segment), Some(home)) = (segment, file.section_by_name(".dynamic")) else { return Vec::new() };
    let end = if threads { UNREADABLE } else { POINTER.into() };
    let block = end.wrapping_sub(segment.p_memsz(LE).next_multiple_of(segment.p_align(LE).max(1)));
    let table = file.elf_symbol_table();
    let variables = table.iter().filter(|symbol| symbol.st_type() == elf::STT_TLS && !symbol.is_undefined(LE));
    let edits = variables.map(|old| {
        let mut new = *old;
        new.st_info = elf::SymbolInfo::new(old.st_bind(), elf::STT_OBJECT);
        // A debugger moves a symbol with its section, and any that is not thread-local will do.
        new.st_shndx.set(LE, elf::SymbolSection(home.index().0 as u16));
        new.st_value.set(LE, block.wrapping_add(old.st_value(LE)));
        (std::ptr::from_ref(old).addr() - file.data().as_ptr().addr(), object::bytes_of(&new).to_vec())
    });
    edits.collect()
}
