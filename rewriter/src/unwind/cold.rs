//! Unwind entries for cold stubs. Each stub looks like a function with no frame, called from its
//! guard, so the guard's own entry does the rest.

use object::elf;

use super::rows::Rows;
use crate::elf::{Object, Relocation, SectionId};
use crate::guard::ColdStub;
use crate::offsets::{NewOffset, OffsetMaps};

const RSP: u8 = gimli::X86_64::RSP.0 as u8;
const RETURN_ADDRESS: u8 = gimli::X86_64::RA.0 as u8;

#[rustfmt::skip]
const CIE: [u8; 16] = [
    0, 0, 0, 0, 1, b'z', b'R', 0, // identifier, version, augmentation
    1, 0x78, RETURN_ADDRESS, // code alignment 1, data alignment -8
    1, gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0,
    gimli::DW_CFA_def_cfa.0, RSP, 0,
];

pub fn describe(object: &mut Object, eh_frame: SectionId, cold: &[(SectionId, Vec<ColdStub>)], maps: &OffsetMaps) {
    let cie = object[eh_frame].data.len();
    push_record(object[eh_frame].data.to_mut(), CIE.to_vec());
    for (code, stubs) in cold {
        let first = stubs[0].start.0;
        let offset = object[eh_frame].data.len();
        let fields = [(offset + 4 - cie) as u32, 0, object[*code].data.len() as u32 - first];
        let header = fields.into_iter().flat_map(u32::to_le_bytes).chain([0]).collect();
        let mut fde = Rows::new(header, stubs[0].start, &maps[code]);
        for stub in stubs {
            fde.advance(stub.start);
            // An unwinder looks up the byte before a return address.
            fde.bytes.extend([gimli::DW_CFA_val_expression.0, RETURN_ADDRESS]);
            fde.sum(RETURN_ADDRESS, i64::from(stub.site.0) + 1 - i64::from(stub.start.0));
        }
        fde.describe_hops(NewOffset(u32::MAX));
        let symbol = object.section_symbol(*code);
        let section = &mut object[eh_frame];
        push_record(section.data.to_mut(), fde.bytes);
        section.relocations.push(Relocation {
            offset: offset as u64 + 8,
            r_type: elf::R_X86_64_PC32,
            symbol,
            addend: first.into(),
        });
    }
}

fn push_record(section: &mut Vec<u8>, mut body: Vec<u8>) {
    body.resize((body.len() + 4).next_multiple_of(8) - 4, gimli::DW_CFA_nop.0);
    section.extend((body.len() as u32).to_le_bytes());
    section.extend(body);
}
