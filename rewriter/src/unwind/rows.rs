//! Moves the rows of one function's unwind table. The rules in them stay true, because no guard
//! changes `%rsp` or a preserved register other than as its instruction did, but for a return with threads.

use anyhow::{Result, bail};
use gimli::{DwCfa, LittleEndian, Reader};

use super::Bytes;
use crate::offsets::{Hop, NewOffset, OffsetMap};

/// Of `mov %r11,%rsp`.
const SITE_LENGTH: u32 = 3;

const HIGH_BITS: u8 = 0xc0;

const RSP: u64 = gimli::X86_64::RSP.0 as u64;
const R11: u8 = gimli::X86_64::R11.0 as u8;

/// Writes call frame instructions in order of address, with rows of its own for each [`Hop`].
pub struct Rows<'a> {
    pub bytes: Vec<u8>,
    location: u32,
    hops: &'a [Hop],
    /// Whether the frame's address comes from `%rsp`, now and in each remembered state.
    from_rsp: Vec<bool>,
}

impl<'a> Rows<'a> {
    pub fn new(bytes: Vec<u8>, start: NewOffset, map: &'a OffsetMap) -> Self {
        let before = map.hops.partition_point(|&(Hop::Return(at, _) | Hop::Site(at))| at < start);
        Self { bytes, location: start.0, hops: &map.hops[before..], from_rsp: vec![true] }
    }

    pub fn advance(&mut self, to: NewOffset) {
        self.describe_hops(to);
        self.step(to.0);
    }

    pub fn describe_hops(&mut self, end: NewOffset) {
        while let [hop @ (Hop::Return(at, _) | Hop::Site(at)), rest @ ..] = self.hops
            && *at < end
        {
            self.hops = rest;
            if self.from_rsp.last() != Some(&true) {
                continue;
            }
            self.step(at.0);
            if let Hop::Return(_, popped) = *hop {
                self.bytes.extend([gimli::DW_CFA_remember_state.0, gimli::DW_CFA_def_cfa_expression.0]);
                self.sum(R11, -i64::from(popped));
                self.step(at.0 + 1);
                self.bytes.push(gimli::DW_CFA_restore_state.0);
            } else {
                self.bytes.extend([gimli::DW_CFA_def_cfa_register.0, R11]);
                self.step(at.0 + SITE_LENGTH);
                self.bytes.extend([gimli::DW_CFA_def_cfa_register.0, RSP as u8]);
            }
        }
    }

    /// An expression for a register plus a constant, after its length.
    pub fn sum(&mut self, register: u8, constant: i64) {
        let mut expression = vec![gimli::DW_OP_breg0.0 + register];
        gimli::leb128::write::signed(&mut expression, constant).expect("a vector takes any write");
        self.bytes.push(expression.len() as u8);
        self.bytes.extend(expression);
    }

    fn step(&mut self, to: u32) {
        push_advance(&mut self.bytes, to.saturating_sub(self.location));
        self.location = self.location.max(to);
    }

    fn follow(&mut self, opcode: DwCfa, mut operands: Bytes) -> Result<()> {
        let current = self.from_rsp.pop().unwrap_or(false);
        match opcode {
            gimli::DW_CFA_def_cfa | gimli::DW_CFA_def_cfa_sf | gimli::DW_CFA_def_cfa_register => {
                self.from_rsp.push(operands.read_uleb128()? == RSP);
            }
            gimli::DW_CFA_def_cfa_expression => self.from_rsp.push(false),
            gimli::DW_CFA_remember_state => self.from_rsp.extend([current; 2]),
            gimli::DW_CFA_restore_state => {}
            _ => self.from_rsp.push(current),
        }
        Ok(())
    }
}

/// Returns the call frame instructions of the function that was at `start`, with new advances and no padding.
pub fn move_rows(instructions: &[u8], start: i64, length: u64, map: &OffsetMap) -> Result<Vec<u8>> {
    let mut rows = Rows::new(Vec::with_capacity(instructions.len() + 8), map.start(start), map);
    let mut rest = Bytes::new(instructions, LittleEndian);
    let mut old = start;
    while !rest.is_empty() {
        let before = rest.slice();
        let byte = rest.read_u8()?;
        let opcode = DwCfa(if byte & HIGH_BITS == 0 { byte } else { byte & HIGH_BITS });
        old = old.saturating_add(match opcode {
            gimli::DW_CFA_nop => continue,
            gimli::DW_CFA_advance_loc => (byte & !HIGH_BITS).into(),
            gimli::DW_CFA_advance_loc1 => rest.read_u8()?.into(),
            gimli::DW_CFA_advance_loc2 => rest.read_u16()?.into(),
            gimli::DW_CFA_advance_loc4 => rest.read_u32()?.into(),
            _ => {
                rows.follow(opcode, rest)?;
                skip_operands(opcode, &mut rest)?;
                rows.bytes.extend_from_slice(&before[..before.len() - rest.len()]);
                continue;
            }
        });
        rows.advance(map.done(old));
    }
    if !map.hops.is_empty() {
        rows.describe_hops(map.end(start.saturating_add_unsigned(length)));
    }
    Ok(rows.bytes)
}

fn push_advance(bytes: &mut Vec<u8>, distance: u32) {
    let (opcode, size) = match distance {
        0 => return,
        1..0x40 => (gimli::DW_CFA_advance_loc.0 | distance as u8, 0),
        0x40..0x100 => (gimli::DW_CFA_advance_loc1.0, 1),
        0x100..0x1_0000 => (gimli::DW_CFA_advance_loc2.0, 2),
        _ => (gimli::DW_CFA_advance_loc4.0, 4),
    };
    bytes.push(opcode);
    bytes.extend_from_slice(&distance.to_le_bytes()[..size]);
}

fn skip_operands(opcode: DwCfa, rest: &mut Bytes) -> Result<()> {
    use gimli::*;
    #[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
    let (numbers, has_block) = match opcode {
        DW_CFA_restore | DW_CFA_remember_state | DW_CFA_restore_state => (0, false),
        DW_CFA_offset
        | DW_CFA_restore_extended
        | DW_CFA_undefined
        | DW_CFA_same_value
        | DW_CFA_def_cfa_register
        | DW_CFA_def_cfa_offset
        | DW_CFA_def_cfa_offset_sf
        | DW_CFA_GNU_args_size => (1, false),
        DW_CFA_offset_extended
        | DW_CFA_register
        | DW_CFA_def_cfa
        | DW_CFA_offset_extended_sf
        | DW_CFA_def_cfa_sf
        | DW_CFA_val_offset
        | DW_CFA_val_offset_sf
        | DW_CFA_GNU_negative_offset_extended => (2, false),
        DW_CFA_def_cfa_expression => (0, true),
        DW_CFA_expression | DW_CFA_val_expression => (1, true),
        _ => bail!("unsupported call frame instruction {opcode}"),
    };
    for _ in 0..numbers {
        rest.skip_leb128()?;
    }
    if has_block {
        let size = rest.read_uleb128()?;
        rest.skip(size as usize)?;
    }
    Ok(())
}
