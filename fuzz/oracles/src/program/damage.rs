//! Makes one detail of a program wrong.

use iced_x86::Code::{self, Nopd};
use iced_x86::{EncodingKind, Instruction, OpKind, Register};

use super::{CONSTANTS, Line, NEAR_PRIVATE_WORDS, Writer};
use crate::forms::{SHAPES, general_register, has_memory, registers};

const PREFIXES: &[u8] = &[0x66, 0x67, 0x65, 0x64, 0x2e, 0x3e, 0xf2, 0xf3, 0xf0, 0x40, 0x41, 0x44, 0x48];

impl Writer<'_> {
    pub(super) fn damage(&mut self, index: usize) {
        let line = &mut self.lines[index];
        let instruction = &mut line.instruction;
        let is_fixed = [instruction.memory_base(), instruction.memory_index()] == [Register::None; 2];
        match self.tape.below(13) {
            0 => *instruction = Instruction::with(Nopd),
            1 => self.lines.swap(index - 1, index),
            2 => {
                let instruction = self.arbitrary();
                self.lines.insert(index, Line { instruction, ..Line::default() });
            }
            3 => line.prefix = Some(self.tape.pick(PREFIXES)),
            4 => line.flipped_bit = Some(self.tape.byte().into()),
            5 => {
                let operands: Vec<_> = registers(instruction).filter(|(_, register)| register.is_gpr()).collect();
                if !operands.is_empty() {
                    let (operand, old) = self.tape.pick(&operands);
                    let any = self.tape.register();
                    instruction.set_op_register(operand, general_register(self.tape.pick(&[4, any]), old.size()));
                }
            }
            6 => *instruction = self.tape.pick(SHAPES).apply(*instruction).unwrap_or(*instruction),
            7 if has_memory(instruction) => {
                let displacement = instruction.memory_displacement64().wrapping_add_signed(self.tape.pick(CONSTANTS));
                instruction.set_memory_displacement64(displacement);
            }
            7 if instruction.op1_kind() == OpKind::Immediate32to64 => {
                instruction.set_immediate32to64(self.tape.pick(CONSTANTS))
            }
            8 => {
                // A neighbour in the decoder's numbering is the same operation at another size, or the next one.
                let neighbour = (instruction.code() as usize + self.tape.below(7)).saturating_sub(3);
                let neighbour = Code::try_from(neighbour).unwrap_or(Nopd);
                // The encoder refuses operands of the wrong kind, but for some VEX forms it panics.
                if neighbour.encoding() == EncodingKind::Legacy {
                    instruction.set_code(neighbour);
                }
            }
            9 | 10 if instruction.segment_prefix() == Register::FS => match self.tape.below(4) {
                0 if is_fixed => instruction.set_memory_base(general_register(self.tape.register(), 8)),
                1 if is_fixed => instruction.set_memory_index(general_register(self.tape.register(), 8)),
                _ => instruction.set_memory_displacement64(self.tape.pick(&NEAR_PRIVATE_WORDS).into()),
            },
            9 | 10 if instruction.code() == Code::Cmp_rm8_imm8 => {
                instruction.set_immediate8(self.tape.pick(&[0, 1, 2, 0xfe, 0xff]))
            }
            9 | 10 if instruction.is_jcc_near() => {
                let conditions = [Code::Jb_rel32_64, Code::Jbe_rel32_64, Code::Je_rel32_64, Code::Jne_rel32_64];
                instruction.set_code(self.tape.pick(&conditions));
                if self.tape.below(4) == 3 {
                    instruction.negate_condition_code();
                }
            }
            9 | 10 if instruction.code() == Code::Retnq => {
                *instruction = Instruction::with1(Code::Retnq_imm16, self.tape.pick(&[8, 0xffff])).unwrap_or_default()
            }
            // The same operation, on a register in place of its second operand.
            11 if instruction.op1_kind() == OpKind::Memory => {
                let size = instruction.op0_register().size();
                instruction.set_op1_kind(OpKind::Register);
                instruction.set_op1_register(general_register(self.tape.register(), size));
            }
            _ => line.aims_at = line.aims_at.map(|distance| distance - 1 - self.tape.below(6) as isize),
        }
    }
}
