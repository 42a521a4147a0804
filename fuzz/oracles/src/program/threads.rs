//! The pieces that only a module with threads may have.

use iced_x86::{Code::*, Instruction, MemoryOperand, Register};
use sfi_verifier::layout::{RETURN_SITE, private};

use super::{CONSTANTS, Made, Writer, map_byte, r32, r64, rip, stack};
use crate::module::CODE;

/// The words that may be used in some way, and their neighbours.
pub const NEAR_PRIVATE_WORDS: [u32; 12] = [
    0,
    0x28,
    private::THREAD_POINTER - 8,
    private::THREAD_POINTER,
    private::THREAD_POINTER + 4,
    private::HOP_STACK,
    private::HOST_STACK,
    private::SPILL.start,
    private::TARGET - 4,
    private::TARGET,
    private::TARGET + 4,
    private::SPILL.end,
];

pub fn private_word(offset: u32) -> MemoryOperand {
    MemoryOperand::with_base_displ_size_bcst_seg(Register::None, offset.into(), 8, false, Register::FS)
}

impl Writer<'_> {
    pub(super) fn thread_piece(&mut self) -> Made {
        match self.tape.below(8) {
            0 | 1 => self.private_move(),
            2 | 3 => self.hop(),
            4 | 5 => self.call_and_return(),
            6 => self.return_to_next(),
            _ => self.branch_near_site(),
        }
    }

    pub(super) fn spill_word(&mut self) -> MemoryOperand {
        private_word(private::SPILL.start + 8 * self.tape.below(private::SPILL.len() / 8) as u32)
    }

    fn private_move(&mut self) -> Made {
        let (number, word) = (self.tape.register(), self.spill_word());
        let instruction = match self.tape.below(5) {
            0 => Instruction::with2(Mov_r64_rm64, r64(number), private_word(private::THREAD_POINTER))?,
            1 => Instruction::with2(Mov_r64_rm64, r64(number), word)?,
            2 => Instruction::with2(Mov_r32_rm32, r32(number), word)?,
            3 => Instruction::with2(Mov_rm64_r64, word, r64(number))?,
            _ => Instruction::with2(Mov_rm32_r32, word, r32(number))?,
        };
        self.add(instruction);
        Ok(())
    }

    /// A return guard. On its own, it ends the host's call.
    fn hop(&mut self) -> Made {
        let number = self.tape.register();
        let depth = self.tape.pick(&[0, 0, 0, 0, 8, CONSTANTS[7]]);
        self.add(Instruction::with2(Mov_r32_rm32, r32(number), stack(depth))?);
        self.add(Instruction::with2(Cmp_rm8_imm8, map_byte(number), u32::from(RETURN_SITE))?);
        let miss = self.lines.len();
        self.add(Instruction::with_branch(Jne_rel32_64, CODE)?);
        self.add_base(number)?;
        self.add(Instruction::with2(Mov_rm64_r64, private_word(private::TARGET), r64(number))?);
        self.restores()?;
        let popped = self.tape.pick(&[8, 8, 8, 24, CONSTANTS[6], CONSTANTS[7]]);
        self.add(Instruction::with2(Lea_r64_m, Register::R11, stack(popped))?);
        let word = self.tape.pick(&[private::HOST_STACK, private::HOST_STACK, private::HOP_STACK]);
        self.add(Instruction::with2(Mov_r64_rm64, Register::RSP, private_word(word))?);
        // Now and then it is a near miss: the other stack's ending, a load, or the wrong word.
        if (word == private::HOST_STACK) != (self.tape.below(8) == 0) {
            let instruction = match self.tape.below(8) {
                0 => Instruction::with2(Mov_r64_rm64, r64(number), private_word(private::TARGET))?,
                1 => Instruction::with1(Push_rm64, stack(0))?,
                _ => Instruction::with1(Push_rm64, private_word(private::TARGET))?,
            };
            self.add(instruction);
        }
        self.add(Instruction::with(Retnq));
        self.lines[miss].aims_at = Some((self.lines.len() - miss) as isize);
        Ok(())
    }

    fn site(&mut self) -> Made {
        let code = self.tape.pick(&[Mov_r64_rm64, Mov_rm64_r64]);
        self.add(Instruction::with2(code, Register::RSP, Register::R11)?);
        Ok(())
    }

    fn call_and_return(&mut self) -> Made {
        self.add_aimed(Instruction::with_branch(Call_rel32_64, CODE)?, 3);
        self.site()?;
        let over = self.lines.len();
        self.add(Instruction::with_branch(Jmp_rel32_64, CODE)?);
        self.hop()?;
        self.lines[over].aims_at = Some((self.lines.len() - over) as isize);
        Ok(())
    }

    /// Returns to what is no site, which its check should turn away.
    fn return_to_next(&mut self) -> Made {
        let (number, start) = (self.tape.register(), self.lines.len());
        self.add(Instruction::with2(Lea_r64_m, r64(number), rip(CODE))?);
        self.add(Instruction::with1(Push_r64, r64(number))?);
        self.hop()?;
        self.lines[start].aims_at = Some((self.lines.len() - start) as isize);
        Ok(())
    }

    /// Jumps, directly or not, to a site or next to one, with whatever `%r11` holds.
    fn branch_near_site(&mut self) -> Made {
        let start = self.lines.len();
        if self.tape.below(2) == 0 {
            self.add(Instruction::with_branch(Jmp_rel32_64, CODE)?);
        } else {
            let number = self.tape.register();
            self.add(Instruction::with2(Lea_r32_m, r32(number), rip(CODE))?);
            self.branch_through(number)?;
        }
        self.lines[start].aims_at = Some((self.lines.len() - start + self.tape.pick(&[1, 1, 0, 2])) as isize);
        self.add_aimed(Instruction::with_branch(Call_rel32_64, CODE)?, 2);
        self.site()?;
        self.add(Instruction::with1(Push_r64, Register::RAX)?);
        Ok(())
    }
}
