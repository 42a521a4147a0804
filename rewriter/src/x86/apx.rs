//! The lengths of APX instructions, which the decoder does not know. A domain may not run them, but the code around
//! one must still be found. Each is measured as an older instruction that has the same fields.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};

const REX2: u8 = 0xd5;
const EVEX: u8 = 0x62;
const OPERAND_SIZE: u8 = 0x66;
const LEGACY_PREFIXES: [u8; 11] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, OPERAND_SIZE, 0x67, 0xf0, 0xf2, 0xf3];
const LONGEST_INSTRUCTION: usize = 15;
/// The opcode of `mov r/m,r`, which takes any ModRM byte and has no immediate.
const LOAD: u8 = 0x8b;
/// After REX2, the opcode of a jump to a 64-bit address.
const JMPABS: u8 = 0xa1;

pub struct Extent {
    pub length: u8,
    pub falls_through: bool,
}

/// Of the instruction that the bytes start with, if it is of APX.
pub fn measure(bytes: &[u8]) -> Option<Extent> {
    let bytes = &bytes[..bytes.len().min(LONGEST_INSTRUCTION)];
    let (prefixes, rest) = bytes.split_at(bytes.iter().position(|byte| !LEGACY_PREFIXES.contains(byte))?);
    let (length, falls_through) = match *rest {
        [REX2, ..0x80, JMPABS, ..] => (prefixes.len() + 11, false),
        [REX2, payload, ref rest @ ..] => {
            let has_escape = payload & 0x80 != 0;
            let escape: &[u8] = if has_escape { &[0x0f] } else { &[] };
            let older = decode(&[prefixes, &[0x40 | payload & 0xf], escape, rest].concat())?;
            let leaves = matches!(older.flow_control(), FlowControl::IndirectBranch | FlowControl::Return);
            (older.len() + usize::from(!has_escape), !leaves)
        }
        [EVEX, first, second, _, opcode, ref rest @ ..] => {
            let operand = decode(&[&[LOAD], rest].concat())?.len() - 1;
            let is_16_bits = second & 0x83 == 1;
            (prefixes.len() + 5 + operand + immediate_size(first & 7, opcode, rest[0], is_16_bits)?, true)
        }
        _ => return None,
    };
    (length <= bytes.len()).then_some(Extent { length: length as u8, falls_through })
}

/// After an EVEX prefix. Map 4 has the general instructions, mostly with the opcodes that they always had.
fn immediate_size(map: u8, opcode: u8, modrm: u8, is_16_bits: bool) -> Option<usize> {
    let full = if is_16_bits { 2 } else { 4 };
    let is_test = modrm >> 3 & 7 < 2;
    Some(match (map, opcode) {
        (0, _) => return None,
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) => 1,
        (4, 0x24 | 0x2c | 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1) => 1,
        (4, 0x69 | 0x81) => full,
        (4, 0xf6) if is_test => 1,
        (4, 0xf7) if is_test => full,
        (7, _) => 4,
        _ => 0,
    })
}

fn decode(bytes: &[u8]) -> Option<Instruction> {
    Some(Decoder::new(64, bytes, DecoderOptions::NONE).decode()).filter(|it| !it.is_invalid())
}
