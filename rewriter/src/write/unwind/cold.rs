//! Unwind entries for cold stubs. Each stub looks like a function with no frame, called from its
//! guard, so the guard's own entry does the rest.

use anyhow::Result;
use object::elf;

use super::rows::{RETURN_ADDRESS, Rows, padded, sum};
use crate::elf::{Object, Relocation, SectionId};
use crate::layout::{ColdStub, NewOffset, OffsetMaps};
use crate::read::frames::rules::RSP;

const INITIAL_RULES: [u8; 3] = [gimli::DW_CFA_def_cfa.0, RSP, 0];

#[rustfmt::skip]
const CIE: [u8; 13] = [
    0, 0, 0, 0, 1, b'z', b'R', 0, // identifier, version, augmentation
    1, 0x78, RETURN_ADDRESS, // code alignment 1, data alignment -8
    1, gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0,
];

pub fn describe(
    object: &mut Object,
    eh_frame: SectionId,
    cold: &[(SectionId, Vec<ColdStub>)],
    maps: &OffsetMaps,
) -> Result<()> {
    let cie = object[eh_frame].data.len();
    push_record(object[eh_frame].data.to_mut(), [&CIE[..], &INITIAL_RULES].concat());
    for (code, stubs) in cold {
        let first = stubs[0].start.0;
        let offset = object[eh_frame].data.len();
        let fields = [(offset + 4 - cie) as u32, 0, object[*code].data.len() as u32 - first];
        let header = fields.into_iter().flat_map(u32::to_le_bytes).chain([0]).collect();
        let mut fde = Rows::new(header, &INITIAL_RULES, stubs[0].start, NewOffset(u32::MAX), &maps[code])?;
        for stub in stubs {
            fde.advance(stub.start);
            // An unwinder looks up the byte before a return address.
            let site = sum(RETURN_ADDRESS, i64::from(stub.site.0) + 1 - i64::from(stub.start.0));
            fde.put(&[gimli::DW_CFA_val_expression.0, RETURN_ADDRESS], &site);
        }
        let symbol = object.section_symbol(*code);
        let section = &mut object[eh_frame];
        push_record(section.data.to_mut(), fde.finish());
        section.relocations.push(Relocation {
            offset: offset as u64 + 8,
            r_type: elf::R_X86_64_PC32,
            symbol,
            addend: first.into(),
        });
    }
    Ok(())
}

fn push_record(section: &mut Vec<u8>, body: Vec<u8>) {
    let body = padded(body, size_of::<u32>());
    section.extend((body.len() as u32).to_le_bytes());
    section.extend(body);
}
