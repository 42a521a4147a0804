//! Moves the rows of one function's unwind table. The rules in them stay true, because no guard
//! changes `%rsp` or a preserved register other than as its instruction did, but for a [`Hop`].

use anyhow::{Context, Result, ensure};
use gimli::{LittleEndian, X86_64};

use super::{push_signed, push_unsigned};
use crate::guard::Hop;
use crate::layout::{NewOffset, OffsetMap, OffsetMaps};
use crate::read::frames::Bytes;
use crate::read::frames::rules::{Entry, LONGEST_INITIAL_RULES, RSP, Rules, read_advance, read_opcode};

/// Of `mov %r11,%rsp`.
const SITE_LENGTH: u32 = 3;
/// Of `push %fs:TARGET; ret`.
const PUSH_AND_RETURN_LENGTH: u32 = 9;

/// An expression is copied to each return site.
const LONGEST_COPIED_EXPRESSION: usize = 32;

const RAX: u8 = X86_64::RAX.0 as u8;
const R11: u8 = X86_64::R11.0 as u8;
pub const RETURN_ADDRESS: u8 = X86_64::RA.0 as u8;

/// Writes call frame instructions in order of address, with rows of its own for each [`Hop`].
pub struct Rows<'a> {
    pub bytes: Vec<u8>,
    location: u32,
    hops: &'a [Hop<NewOffset>],
    rules: Rules<'a>,
}

impl<'a> Rows<'a> {
    /// `initial` is the CIE's instructions.
    pub fn new(
        bytes: Vec<u8>,
        initial: &'a [u8],
        start: NewOffset,
        end: NewOffset,
        map: &'a OffsetMap,
    ) -> Result<Self> {
        let hops = &map.hops[map.hops.partition_point(|hop| hop.start() < start)..];
        let hops = &hops[..hops.partition_point(|hop| hop.start() < end)];
        let mut rows = Self { bytes, location: start.0, hops, rules: Rules::default() };
        let mut initial = Bytes::new(if hops.is_empty() { &[] } else { initial }, LittleEndian);
        ensure!(initial.len() <= LONGEST_INITIAL_RULES, "its CIE has over {LONGEST_INITIAL_RULES} bytes of rules");
        while !initial.is_empty() {
            let (opcode, _) = read_opcode(&mut initial)?;
            rows.rules.follow(opcode, &mut initial)?;
        }
        Ok(rows)
    }

    pub fn advance(&mut self, to: NewOffset) {
        self.describe_hops(to);
        self.step(to.0);
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.describe_hops(NewOffset(u32::MAX));
        self.bytes
    }

    fn describe_hops(&mut self, end: NewOffset) {
        while let &[hop, ref rest @ ..] = self.hops
            && hop.start() < end
        {
            self.hops = rest;
            let is_from = |register: u8| self.rules.current.register == Some(register.into());
            match hop {
                Hop::Return(at, popped) if is_from(RSP) && self.rules.current.expression.is_none() => {
                    self.meanwhile(at, at.0 + PUSH_AND_RETURN_LENGTH, Some(sum(R11, -i64::from(popped))));
                }
                Hop::Site(at) if is_from(RSP) => match self.rules.current.expression {
                    None => {
                        self.step(at.0);
                        self.bytes.extend([gimli::DW_CFA_def_cfa_register.0, R11]);
                        self.step(at.0 + SITE_LENGTH);
                        self.bytes.extend([gimli::DW_CFA_def_cfa_register.0, RSP]);
                    }
                    Some(old) => {
                        let from_r11 = || [&[gimli::DW_OP_breg0.0 + R11], &old[1..]].concat();
                        self.meanwhile(at, at.0 + SITE_LENGTH, (old.len() <= LONGEST_COPIED_EXPRESSION).then(from_r11));
                    }
                },
                Hop::Flags(from, to, slot) if is_from(RAX) => {
                    let offset = self.rules.current.offset.filter(|_| self.rules.current.expression.is_none());
                    self.meanwhile(from, to.0, slot.zip(offset).map(|(slot, offset)| from_slot(slot, offset)));
                }
                _ => {}
            }
        }
    }

    /// For a while the frame's address is this expression. With none a backtrace ends, and does not go astray.
    fn meanwhile(&mut self, from: NewOffset, to: u32, expression: Option<Vec<u8>>) {
        self.step(from.0);
        self.bytes.push(gimli::DW_CFA_remember_state.0);
        match expression {
            Some(expression) => self.put(&[gimli::DW_CFA_def_cfa_expression.0], &expression),
            None => self.bytes.extend([gimli::DW_CFA_undefined.0, RETURN_ADDRESS]),
        }
        self.step(to);
        self.bytes.push(gimli::DW_CFA_restore_state.0);
    }

    /// An instruction that ends with an expression.
    pub fn put(&mut self, instruction: &[u8], expression: &[u8]) {
        self.bytes.extend(instruction);
        push_unsigned(&mut self.bytes, expression.len() as u64);
        self.bytes.extend(expression);
    }

    fn step(&mut self, to: u32) {
        push_advance(&mut self.bytes, to.saturating_sub(self.location));
        self.location = self.location.max(to);
    }
}

/// A register plus a constant.
pub fn sum(register: u8, constant: i64) -> Vec<u8> {
    let mut expression = vec![gimli::DW_OP_breg0.0 + register];
    push_signed(&mut expression, constant);
    expression
}

/// The word at an offset in the domain, plus a constant. The domain's base is the upper half of `%rip`.
fn from_slot(slot: u32, constant: u64) -> Vec<u8> {
    let mut expression = sum(RETURN_ADDRESS, 0);
    expression.push(gimli::DW_OP_const8u.0);
    expression.extend((u64::MAX << 32).to_le_bytes());
    expression.extend([gimli::DW_OP_and.0, gimli::DW_OP_plus_uconst.0]);
    push_unsigned(&mut expression, slot.into());
    expression.extend([gimli::DW_OP_deref.0, gimli::DW_OP_plus_uconst.0]);
    push_unsigned(&mut expression, constant);
    expression
}

/// Moves the entries of one table. Each describes every hop that it covers, so they must not be piled on each other.
pub struct Mover {
    hops_left: usize,
}

impl Mover {
    pub fn new(maps: &OffsetMaps) -> Self {
        Self { hops_left: 4 * maps.values().map(|map| map.hops.len()).sum::<usize>() }
    }

    /// Returns the entry's instructions with new advances, padded so that it is a whole number of words.
    pub fn move_rows(&mut self, entry: &Entry, map: &OffsetMap) -> Result<Vec<u8>> {
        let (start, length) = map.range(entry.start, entry.length);
        let bytes = Vec::with_capacity(entry.instructions.len() + 8);
        let mut rows = Rows::new(bytes, entry.initial, start, NewOffset(start.0 + length), map)?;
        self.hops_left = self.hops_left.checked_sub(rows.hops.len()).context("too many entries cover the same code")?;
        let mut rest = Bytes::new(entry.instructions, LittleEndian);
        let mut old = entry.start;
        while !rest.is_empty() {
            let before = rest.slice();
            let (opcode, low_bits) = read_opcode(&mut rest)?;
            if let Some(distance) = read_advance(opcode, low_bits, &mut rest)? {
                old = old.saturating_add(distance.into());
                rows.advance(map.done(old));
            } else if opcode != gimli::DW_CFA_nop {
                rows.rules.follow(opcode, &mut rest)?;
                rows.bytes.extend_from_slice(&before[..before.len() - rest.len()]);
            }
        }
        Ok(padded(rows.finish(), entry.header_size))
    }
}

/// The end of a record, made to fill it to a whole number of words.
pub fn padded(mut bytes: Vec<u8>, header_size: usize) -> Vec<u8> {
    bytes.resize((header_size + bytes.len()).next_multiple_of(8) - header_size, gimli::DW_CFA_nop.0);
    bytes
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
