//! Moves the rows of one function's unwind table. The rules in them stay true, because no guard
//! changes `%rsp` or a preserved register other than as its instruction did, but for a [`Hop`].

use anyhow::{Context, Result, bail, ensure};
use gimli::{DwCfa, LittleEndian, Reader, X86_64};

use super::{Bytes, push_signed, push_unsigned};
use crate::offsets::{Hop, NewOffset, OffsetMap, OffsetMaps};

/// Of `mov %r11,%rsp`.
const SITE_LENGTH: u32 = 3;
/// Of `push %fs:TARGET; ret`.
const PUSH_AND_RETURN_LENGTH: u32 = 9;

/// A CIE's rules are read again for each entry that has a hop.
const LONGEST_INITIAL_RULES: usize = 1024;
/// An expression is copied to each return site.
const LONGEST_COPIED_EXPRESSION: usize = 32;

const HIGH_BITS: u8 = 0xc0;

const RAX: u8 = X86_64::RAX.0 as u8;
const R11: u8 = X86_64::R11.0 as u8;
pub const RSP: u8 = X86_64::RSP.0 as u8;
pub const RETURN_ADDRESS: u8 = X86_64::RA.0 as u8;

/// How the frame's address is found.
#[derive(Clone, Copy, Default)]
struct Rule<'a> {
    /// For an expression, the one that it starts from.
    register: Option<u64>,
    offset: Option<u64>,
    expression: Option<&'a [u8]>,
}

/// Writes call frame instructions in order of address, with rows of its own for each [`Hop`].
pub struct Rows<'a> {
    pub bytes: Vec<u8>,
    location: u32,
    hops: &'a [Hop],
    rule: Rule<'a>,
    remembered: Vec<Rule<'a>>,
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
        let mut rows = Self { bytes, location: start.0, hops, rule: Rule::default(), remembered: Vec::new() };
        let mut initial = Bytes::new(if hops.is_empty() { &[] } else { initial }, LittleEndian);
        ensure!(initial.len() <= LONGEST_INITIAL_RULES, "its CIE has over {LONGEST_INITIAL_RULES} bytes of rules");
        while !initial.is_empty() {
            let (opcode, _) = read_opcode(&mut initial)?;
            rows.follow(opcode, &mut initial)?;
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
            let is_from = |register: u8| self.rule.register == Some(register.into());
            match hop {
                Hop::Return(at, popped) if is_from(RSP) && self.rule.expression.is_none() => {
                    self.meanwhile(at, at.0 + PUSH_AND_RETURN_LENGTH, Some(sum(R11, -i64::from(popped))));
                }
                Hop::Site(at) if is_from(RSP) => match self.rule.expression {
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
                    let offset = self.rule.offset.filter(|_| self.rule.expression.is_none());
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

    /// Reads an instruction's operands, and notes what it does to the frame's address.
    #[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
    fn follow(&mut self, opcode: DwCfa, rest: &mut Bytes<'a>) -> Result<()> {
        use gimli::*;
        let (mut operands, rule) = (*rest, &mut self.rule);
        skip_operands(opcode, rest)?;
        if matches!(opcode, DW_CFA_def_cfa | DW_CFA_def_cfa_sf | DW_CFA_def_cfa_register) {
            (rule.register, rule.expression) = (Some(operands.read_uleb128()?), None);
        }
        match opcode {
            DW_CFA_def_cfa | DW_CFA_def_cfa_offset => rule.offset = Some(operands.read_uleb128()?),
            DW_CFA_def_cfa_sf | DW_CFA_def_cfa_offset_sf => rule.offset = None,
            DW_CFA_def_cfa_expression => {
                let size = operands.read_uleb128()?;
                let expression = operands.split(size as usize)?.slice();
                let first = expression.first().filter(|first| (DW_OP_breg0.0..=DW_OP_breg31.0).contains(first));
                (rule.register, rule.expression) =
                    (first.map(|first| (first - DW_OP_breg0.0).into()), Some(expression));
            }
            DW_CFA_remember_state => self.remembered.push(*rule),
            DW_CFA_restore_state => *rule = self.remembered.pop().unwrap_or_default(),
            _ => {}
        }
        Ok(())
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

/// One function's unwind entry, as it was.
pub struct Entry<'a> {
    pub start: i64,
    pub length: u64,
    /// Its CIE's instructions.
    pub initial: &'a [u8],
    pub instructions: &'a [u8],
    /// Of all that comes before its instructions.
    pub header_size: usize,
}

impl Entry<'_> {
    /// Whether only the return address is on the stack at its start, and the same at its end. None if that is not plain.
    pub fn is_frameless(&self) -> Option<(bool, bool)> {
        let mut rows =
            Rows { bytes: Vec::new(), location: 0, hops: &[], rule: Rule::default(), remembered: Vec::new() };
        let is_frameless =
            |rule: Rule| Some((rule.register?, rule.offset?) == (RSP.into(), 8)).filter(|_| rule.expression.is_none());
        let mut at_start = None;
        for rules in [Some(self.initial).filter(|it| it.len() <= LONGEST_INITIAL_RULES)?, self.instructions] {
            let mut rest = Bytes::new(rules, LittleEndian);
            while !rest.is_empty() {
                let (opcode, low_bits) = read_opcode(&mut rest).ok()?;
                match read_advance(opcode, low_bits, &mut rest).ok()? {
                    Some(_) => at_start = at_start.or(Some(rows.rule)),
                    None => rows.follow(opcode, &mut rest).ok()?,
                }
            }
        }
        Some((is_frameless(at_start.unwrap_or(rows.rule))?, is_frameless(rows.rule)?))
    }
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
                rows.follow(opcode, &mut rest)?;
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

/// The commonest have an operand in their low bits.
fn read_opcode(rest: &mut Bytes) -> Result<(DwCfa, u8)> {
    let byte = rest.read_u8()?;
    Ok((DwCfa(if byte & HIGH_BITS == 0 { byte } else { byte & HIGH_BITS }), byte & !HIGH_BITS))
}

/// None for any other instruction.
fn read_advance(opcode: DwCfa, low_bits: u8, rest: &mut Bytes) -> Result<Option<u32>> {
    Ok(match opcode {
        gimli::DW_CFA_advance_loc => Some(low_bits.into()),
        gimli::DW_CFA_advance_loc1 => Some(rest.read_u8()?.into()),
        gimli::DW_CFA_advance_loc2 => Some(rest.read_u16()?.into()),
        gimli::DW_CFA_advance_loc4 => Some(rest.read_u32()?),
        _ => None,
    })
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
        DW_CFA_nop | DW_CFA_restore | DW_CFA_remember_state | DW_CFA_restore_state => (0, false),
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
