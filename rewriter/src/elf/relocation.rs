//! What each type of relocation means.

use object::elf;

/// The size of the field that a relocation fills, for the types that objects may have.
pub fn field_size(r_type: elf::RelocationType) -> Option<u64> {
    use elf::*;
    Some(match r_type {
        R_X86_64_TLSDESC_CALL => 0,
        R_X86_64_8 | R_X86_64_PC8 => 1,
        R_X86_64_16 | R_X86_64_PC16 => 2,
        R_X86_64_PC32
        | R_X86_64_GOT32
        | R_X86_64_PLT32
        | R_X86_64_GOTPCREL
        | R_X86_64_32
        | R_X86_64_32S
        | R_X86_64_TLSGD
        | R_X86_64_TLSLD
        | R_X86_64_DTPOFF32
        | R_X86_64_GOTTPOFF
        | R_X86_64_TPOFF32
        | R_X86_64_GOTPC32
        | R_X86_64_SIZE32
        | R_X86_64_GOTPC32_TLSDESC
        | R_X86_64_GOTPCRELX
        | R_X86_64_REX_GOTPCRELX => 4,
        R_X86_64_64 | R_X86_64_DTPMOD64 | R_X86_64_DTPOFF64 | R_X86_64_TPOFF64 | R_X86_64_PC64 | R_X86_64_GOTOFF64
        | R_X86_64_GOT64 | R_X86_64_GOTPCREL64 | R_X86_64_GOTPC64 | R_X86_64_GOTPLT64 | R_X86_64_PLTOFF64
        | R_X86_64_SIZE64 => 8,
        _ => return None,
    })
}

/// Whether only an instruction with a REX2 or an extended EVEX prefix has it.
pub fn is_for_apx(r_type: elf::RelocationType) -> bool {
    (elf::R_X86_64_CODE_4_GOTPCRELX.0..=elf::R_X86_64_CODE_6_GOTPC32_TLSDESC.0).contains(&r_type.0)
}

/// Whether the linker subtracts the field's own address.
pub fn is_pc_relative(r_type: elf::RelocationType) -> bool {
    use elf::*;
    is_got_entry(r_type) && !matches!(r_type, R_X86_64_GOT32 | R_X86_64_GOT64 | R_X86_64_GOTPLT64)
        || matches!(
            r_type,
            R_X86_64_PC8
                | R_X86_64_PC16
                | R_X86_64_PC32
                | R_X86_64_PC64
                | R_X86_64_PLT32
                | R_X86_64_GOTPC32
                | R_X86_64_GOTPC64
        )
}

/// Whether the field locates the symbol's entry in the GOT, so the addend is no offset from the symbol.
pub fn is_got_entry(r_type: elf::RelocationType) -> bool {
    use elf::*;
    matches!(
        r_type,
        R_X86_64_GOT32
            | R_X86_64_GOT64
            | R_X86_64_GOTPLT64
            | R_X86_64_GOTPCREL
            | R_X86_64_GOTPCREL64
            | R_X86_64_GOTPCRELX
            | R_X86_64_REX_GOTPCRELX
            | R_X86_64_GOTTPOFF
            | R_X86_64_TLSGD
            | R_X86_64_TLSLD
            | R_X86_64_GOTPC32_TLSDESC
    )
}

/// Whether the field holds the symbol's own address, which a position-independent module learns late.
pub fn is_absolute(r_type: elf::RelocationType) -> bool {
    matches!(r_type, elf::R_X86_64_32 | elf::R_X86_64_32S | elf::R_X86_64_64)
}
