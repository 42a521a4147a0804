//! Call frame instructions, and what they say of the frame's address.

use anyhow::{Result, bail};
use gimli::{DwCfa, LittleEndian, Reader, X86_64};

use super::Bytes;

/// A CIE's rules are read again for each entry that has a hop.
pub const LONGEST_INITIAL_RULES: usize = 1024;

const HIGH_BITS: u8 = 0xc0;

pub const RSP: u8 = X86_64::RSP.0 as u8;

/// How the frame's address is found.
#[derive(Clone, Copy, Default)]
pub struct Rule<'a> {
    /// For an expression, the one that it starts from.
    pub register: Option<u64>,
    pub offset: Option<u64>,
    pub expression: Option<&'a [u8]>,
}

/// The rule in force, and those that have been put aside.
#[derive(Default)]
pub struct Rules<'a> {
    pub current: Rule<'a>,
    remembered: Vec<Rule<'a>>,
}

impl<'a> Rules<'a> {
    /// Reads an instruction's operands, and notes what it does to the frame's address.
    #[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
    pub fn follow(&mut self, opcode: DwCfa, rest: &mut Bytes<'a>) -> Result<()> {
        use gimli::*;
        let (mut operands, rule) = (*rest, &mut self.current);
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
        let mut rules = Rules::default();
        let is_frameless =
            |rule: Rule| Some((rule.register?, rule.offset?) == (RSP.into(), 8)).filter(|_| rule.expression.is_none());
        let mut at_start = None;
        for instructions in [Some(self.initial).filter(|it| it.len() <= LONGEST_INITIAL_RULES)?, self.instructions] {
            let mut rest = Bytes::new(instructions, LittleEndian);
            while !rest.is_empty() {
                let (opcode, low_bits) = read_opcode(&mut rest).ok()?;
                match read_advance(opcode, low_bits, &mut rest).ok()? {
                    Some(_) => at_start = at_start.or(Some(rules.current)),
                    None => rules.follow(opcode, &mut rest).ok()?,
                }
            }
        }
        Some((is_frameless(at_start.unwrap_or(rules.current))?, is_frameless(rules.current)?))
    }
}

/// The commonest have an operand in their low bits.
pub fn read_opcode(rest: &mut Bytes) -> Result<(DwCfa, u8)> {
    let byte = rest.read_u8()?;
    Ok((DwCfa(if byte & HIGH_BITS == 0 { byte } else { byte & HIGH_BITS }), byte & !HIGH_BITS))
}

/// None for any other instruction.
pub fn read_advance(opcode: DwCfa, low_bits: u8, rest: &mut Bytes) -> Result<Option<u32>> {
    Ok(match opcode {
        gimli::DW_CFA_advance_loc => Some(low_bits.into()),
        gimli::DW_CFA_advance_loc1 => Some(rest.read_u8()?.into()),
        gimli::DW_CFA_advance_loc2 => Some(rest.read_u16()?.into()),
        gimli::DW_CFA_advance_loc4 => Some(rest.read_u32()?),
        _ => None,
    })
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
