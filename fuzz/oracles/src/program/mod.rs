//! Short programs of right guards and arbitrary instructions, with a few details then made wrong.
//!
//! Every choice is read from a tape of bytes, which a fuzzer or a seeded generator supplies.

mod damage;
mod stacks;
mod tape;
mod threads;

use iced_x86::{Code::*, IcedError, Instruction, MemoryOperand, OpKind, Register, RepPrefixKind};
use sfi_verifier::Protect;
use sfi_verifier::layout::{
    BASE_SLOT, DOMAIN_SIZE, GUARD_ZONE, MAP_DISTANCE, RETURN_SITE, STACK_REACH, TARGET_SLOT, private,
};

use self::tape::Tape;
pub use self::threads::{NEAR_PRIVATE_WORDS, private_word};
use crate::forms::{SAMPLES, SHAPES, Safety, encode, general_register, has_memory};
use crate::module::{self, CODE, DATA, DATA_SIZE, JUMP_TABLE};

/// The middle of the data. Adding 4 GiB to it gives a pointer that works only if it is confined.
pub const DATA_MIDDLE: i64 = (DATA + DATA_SIZE / 2) as i64;

const SIZE: i64 = DOMAIN_SIZE as i64;
const GUARD: i64 = GUARD_ZONE as i64;
const REACH: i64 = STACK_REACH as i64;

/// What registers start with, relative to the domain's base.
const POINTERS: &[i64] = &[
    DATA_MIDDLE + SIZE,
    DATA_MIDDLE - SIZE,
    DATA_MIDDLE + SIZE,
    DATA_MIDDLE - SIZE,
    DATA_MIDDLE,
    -GUARD - 64,
    SIZE + GUARD,
    0,
    SIZE - 1,
    BASE_SLOT as i64,
    CODE as i64,
];

const CONSTANTS: &[i64] =
    &[0, 8, -8, 1, -64, 4096, REACH, -REACH, REACH + 1, -REACH - 1, 2 * GUARD, -2 * GUARD, i32::MIN as i64];

pub struct Program {
    pub protect: Protect,
    pub threads: bool,
    /// Whether the host is to have a live view of the data, in a module without threads.
    pub is_viewed: bool,
    pub code: Vec<u8>,
}

impl Program {
    pub fn from_seed(seed: u64) -> Self {
        let mut tape = [0; 256];
        fastrand::Rng::with_seed(seed).fill(&mut tape);
        Self::from_tape(&tape)
    }

    pub fn from_tape(tape: &[u8]) -> Self {
        let mut tape = Tape(tape);
        let policy = tape.below(6);
        let (protect, threads) = ([Protect::All, Protect::All, Protect::Writes][policy % 3], policy >= 3);
        let is_viewed = !threads && tape.below(4) == 3;
        let mut writer = Writer { tape, threads, is_viewed, lines: Vec::new() };
        let code = writer.write().expect("the pieces are well formed");
        Self { protect, threads, is_viewed, code }
    }

    /// Runs one form, with every register 4 GiB above the data, and its operand in the `%gs` shape.
    pub fn from_form(sample: Instruction) -> Self {
        let mut writer = Writer { tape: Tape(&[]), threads: false, is_viewed: false, lines: Vec::new() };
        let mut write = || {
            writer.begin(sample.is_vsib())?;
            if sample.op0_kind() == OpKind::NearBranch64 {
                writer.add_aimed(sample, 1);
            } else if has_memory(&sample) {
                let mut instances = SHAPES.iter().filter_map(|shape| shape.apply(sample));
                writer.add(instances.find(|instance| encode(instance, CODE).is_some()).unwrap_or(sample));
            } else {
                writer.add(sample);
            }
            writer.end()
        };
        Self {
            protect: Protect::All,
            threads: false,
            is_viewed: false,
            code: write().expect("the pieces are well formed"),
        }
    }

    pub fn module(&self) -> Vec<u8> {
        module::build(&self.code, self.protect, self.threads)
    }
}

#[derive(Clone, Default)]
struct Line {
    instruction: Instruction,
    /// Its branch target or `%rip`-relative operand is the line this far on.
    aims_at: Option<isize>,
    prefix: Option<u8>,
    flipped_bit: Option<usize>,
}

struct Writer<'a> {
    tape: Tape<'a>,
    threads: bool,
    is_viewed: bool,
    lines: Vec<Line>,
}

type Made<T = ()> = Result<T, IcedError>;

fn rip(offset: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, offset as i64)
}

fn stack(displacement: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, displacement)
}

fn map_byte(number: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ_size_bcst_seg(r32(number), -i64::from(MAP_DISTANCE), 4, false, Register::GS)
}

fn r64(number: usize) -> Register {
    general_register(number, 8)
}

fn r32(number: usize) -> Register {
    general_register(number, 4)
}

impl Writer<'_> {
    fn add(&mut self, instruction: Instruction) {
        self.lines.push(Line { instruction, ..Line::default() });
    }

    fn add_aimed(&mut self, instruction: Instruction, distance: isize) {
        self.lines.push(Line { instruction, aims_at: Some(distance), ..Line::default() });
    }

    fn write(&mut self) -> Made<Vec<u8>> {
        let has_vectors = self.tape.below(8) == 7;
        self.begin(has_vectors)?;
        if self.threads || self.is_viewed {
            // The referee watches every step from here. The `nop` keeps damage away from it.
            self.add(Instruction::with(Int3));
            self.add(Instruction::with(Nopd));
        }
        let body = self.lines.len();
        for _ in 0..=self.tape.below(4) {
            self.piece()?;
        }
        for _ in 0..self.tape.pick(&[0, 1, 1, 2]) {
            let line = body + self.tape.below(self.lines.len() - body);
            self.damage(line);
        }
        self.end()
    }

    fn begin(&mut self, has_vectors: bool) -> Made {
        // Gathers and scatters get every lane, and a first index that is 4 GiB once scaled.
        if has_vectors {
            self.add(Instruction::with2(Mov_r64_imm64, Register::RAX, SIZE / 4)?);
            self.add(Instruction::with2(Movq_xmm_rm64, Register::XMM6, Register::RAX)?);
            for register in [Register::XMM0, Register::XMM1] {
                self.add(Instruction::with2(Pcmpeqb_xmm_xmmm128, register, register)?);
            }
            if is_x86_feature_detected!("avx512f") {
                self.add(Instruction::with3(VEX_Kxnorw_kr_kr_kr, Register::K1, Register::K1, Register::K1)?);
            }
        }
        (0..16).filter(|&number| number != 4).try_for_each(|number| self.point(number))
    }

    fn end(&mut self) -> Made<Vec<u8>> {
        self.add(Instruction::with1(Push_r64, Register::RAX)?);
        self.add(Instruction::with_branch(Jmp_rel32_64, JUMP_TABLE)?);
        Ok(self.assemble())
    }

    fn point(&mut self, number: usize) -> Made {
        let pointer = self.tape.pick(POINTERS);
        self.add(Instruction::with2(Mov_r64_imm64, r64(number), pointer)?);
        // A small number serves as an index or a count.
        if self.tape.below(4) == 3 {
            self.add(Instruction::with2(And_rm32_imm8, r32(number), 0x70)?);
            return Ok(());
        }
        self.add_base(number)
    }

    /// Now and then, a part that is right for the other kind of module.
    fn follows_thread_rules(&mut self) -> bool {
        self.threads != (self.tape.below(12) == 11)
    }

    fn piece(&mut self) -> Made {
        if self.follows_thread_rules() && self.tape.below(2) == 1 {
            return self.thread_piece();
        }
        if self.is_viewed && self.tape.below(2) == 1 {
            return self.return_on_viewed_stack();
        }
        match self.tape.below(9) {
            0 => self.indirect_branch()?,
            1 => self.string()?,
            2 => {
                let number = self.tape.register();
                self.set_stack_pointer(number)?;
            }
            3 => {
                let (code, constant) = (
                    self.tape.pick(&[Add_rm64_imm32, Sub_rm64_imm32, And_rm64_imm32, Lea_r64_m]),
                    self.tape.pick(&CONSTANTS[..8]),
                );
                self.add(match code {
                    Lea_r64_m => Instruction::with2(code, Register::RSP, stack(constant))?,
                    _ => Instruction::with2(code, Register::RSP, constant as i32)?,
                });
                let touch = stack(self.tape.pick(&CONSTANTS[..8]));
                self.add(Instruction::with2(Test_rm8_r8, touch, Register::AL)?);
            }
            4 => {
                let (code, distance) =
                    (self.tape.pick(&[Jmp_rel32_64, Jne_rel32_64, Call_rel32_64]), self.tape.below(8));
                self.add_aimed(Instruction::with_branch(code, CODE)?, 1 + distance as isize);
            }
            5 => self.checked_access()?,
            _ => {
                let instruction = self.arbitrary();
                self.add(instruction);
            }
        }
        Ok(())
    }

    fn arbitrary(&mut self) -> Instruction {
        // The decoder numbers the general-purpose forms first. They are few, and matter most.
        let bound = self.tape.pick(&[1000, SAMPLES.len()]);
        let mut instruction = self.tape.pick(&SAMPLES[..bound]);
        if has_memory(&instruction) {
            let safe = SHAPES.partition_point(|shape| shape.safety == Safety::Always);
            let bound = self.tape.pick(&[safe, safe, safe, SHAPES.len()]);
            instruction = self.tape.pick(&SHAPES[..bound]).apply(instruction).unwrap_or(instruction);
        }
        instruction
    }

    fn truncate(&mut self, number: usize) -> Made {
        let instruction = match self.tape.below(3) {
            0 => Instruction::with2(Mov_r32_rm32, r32(number), r32(number))?,
            1 => Instruction::with2(Mov_rm32_r32, r32(number), r32(number))?,
            _ => Instruction::with2(Lea_r32_m, r32(number), MemoryOperand::with_base(r64(number)))?,
        };
        self.add(instruction);
        Ok(())
    }

    fn add_base(&mut self, number: usize) -> Made {
        self.add(Instruction::with2(Add_r64_rm64, r64(number), rip(BASE_SLOT.into()))?);
        Ok(())
    }

    fn checked_access(&mut self) -> Made {
        let (scratch, base, index) = (r64(self.tape.register()), r64(self.tape.below(16)), r64(self.tape.register()));
        let index = self.tape.pick(&[Register::None, Register::None, index]);
        let operand = MemoryOperand::with_base_index_scale_displ_size(base, index, 1, self.tape.pick(CONSTANTS), 8);
        let mut access = self.arbitrary();
        if !has_memory(&access) {
            access = Instruction::with2(Add_rm64_r64, operand, Register::RAX)?;
        }
        access.set_segment_prefix(Register::None);
        access.set_memory_base(base);
        access.set_memory_index(index);
        access.set_memory_index_scale(1);
        access.set_memory_displacement64(operand.displacement as u64);
        access.set_memory_displ_size(1);
        self.add(Instruction::with2(Lea_r64_m, scratch, operand)?);
        self.add(Instruction::with2(Xor_rm64_r64, scratch, Register::RSP)?);
        self.add(Instruction::with2(Shr_rm64_imm8, scratch, 32)?);
        self.add_aimed(Instruction::with_branch(Jne_rel32_64, CODE)?, 2);
        self.add(access);
        Ok(())
    }

    fn string(&mut self) -> Made {
        let (instruction, pointers): (_, &[usize]) = match self.tape.below(6) {
            0 => (Instruction::with_movsq(64, Register::None, RepPrefixKind::None)?, &[6, 7]),
            1 => (Instruction::with_rep_stosb(64)?, &[7]),
            2 => (Instruction::with_repe_cmpsb(64)?, &[6, 7]),
            3 => (Instruction::with_lodsd(64, Register::None, RepPrefixKind::None)?, &[6]),
            4 => (Instruction::with_repne_scasw(64)?, &[7]),
            _ => (Instruction::with_maskmovdqu(64, Register::XMM0, Register::XMM1, Register::None)?, &[7]),
        };
        for &number in pointers {
            self.truncate(number)?;
            self.add_base(number)?;
        }
        self.add(instruction);
        Ok(())
    }

    fn indirect_branch(&mut self) -> Made {
        let number = self.tape.register();
        if self.tape.below(2) == 0 {
            let distance = 1 + self.tape.below(14) as isize;
            self.add_aimed(Instruction::with2(Lea_r32_m, r32(number), rip(CODE))?, distance);
        }
        self.branch_through(number)
    }

    fn branch_through(&mut self, number: usize) -> Made {
        let is_private = self.follows_thread_rules();
        let codes: &[_] = if is_private { &[Jmp_rm64, Call_rm64] } else { &[Jmp_rm64, Call_rm64, Retnq] };
        let code = self.tape.pick(codes);
        self.guarded_branch(number, code, is_private)
    }

    fn guarded_branch(&mut self, number: usize, code: iced_x86::Code, is_private: bool) -> Made {
        self.truncate(number)?;
        let map = map_byte(number);
        let compare = match self.tape.below(2) {
            _ if self.follows_thread_rules() => Instruction::with2(Cmp_rm8_imm8, map, u32::from(RETURN_SITE))?,
            0 => Instruction::with2(Cmp_rm8_imm8, map, 0)?,
            _ => Instruction::with2(Cmp_rm8_r8, map, general_register(self.tape.below(16), 1))?,
        };
        self.add(compare);
        let miss = self.lines.len();
        self.add(Instruction::with_branch(Jbe_rel32_64, CODE)?);
        self.add_base(number)?;

        let is_direct = self.tape.below(2) == 0;
        if code != Retnq && is_direct {
            let other = r64(self.tape.below(16));
            match self.tape.below(10) {
                0 => self.add(Instruction::with2(Add_rm64_imm8, other, 8)?),
                1 => self.add(Instruction::with2(Add_rm64_r64, r64(number), other)?),
                2 => self.add(Instruction::with2(Xchg_rm64_r64, other, r64(number))?),
                _ => {}
            }
            self.add(Instruction::with1(code, r64(number))?);
        } else {
            let slot = match code {
                Retnq => stack(0),
                _ if is_private => private_word(private::TARGET),
                _ => rip(TARGET_SLOT.into()),
            };
            self.add(Instruction::with2(Mov_rm64_r64, slot, r64(number))?);
            self.restores()?;
            let popped = self.tape.pick(&[0, 0, 8, 0xffff]);
            self.add(match code {
                Retnq if popped == 0 => Instruction::with(code),
                Retnq => Instruction::with1(Retnq_imm16, popped)?,
                _ => Instruction::with1(code, slot)?,
            });
        }
        self.lines[miss].aims_at = Some((self.lines.len() - miss) as isize);
        Ok(())
    }

    fn restores(&mut self) -> Made {
        for _ in 0..self.tape.pick(&[0, 0, 1, 2, 6, 7]) {
            let restore = match self.tape.below(if self.threads { 4 } else { 3 }) {
                0 => Instruction::with2(Mov_r64_rm64, r64(self.tape.register()), rip(DATA))?,
                1 => Instruction::with2(Add_AL_imm8, Register::AL, 0x7f)?,
                2 => Instruction::with(Sahf),
                _ => Instruction::with2(Mov_r64_rm64, r64(self.tape.register()), self.spill_word())?,
            };
            self.add(restore);
        }
        Ok(())
    }

    /// No length depends on an address, so the first pass finds every line's.
    fn assemble(&self) -> Vec<u8> {
        let mut starts = vec![CODE; self.lines.len()];
        let mut code = Vec::new();
        for is_placed in [false, true] {
            code.clear();
            for (index, line) in self.lines.iter().enumerate() {
                starts[index] = CODE + code.len() as u64;
                let mut instruction = line.instruction;
                if let Some(distance) = line.aims_at {
                    let aim = index.saturating_add_signed(distance).min(starts.len() - 1);
                    let target = starts[if is_placed { aim } else { index }];
                    // The decoder keeps a branch's target and a displacement in one field.
                    instruction.set_memory_displacement64(target);
                }
                code.extend(line.prefix);
                let mut bytes = encode(&instruction, CODE + code.len() as u64).unwrap_or_default();
                if let Some(bit) = line.flipped_bit.and_then(|bit| bit.checked_rem(8 * bytes.len())) {
                    bytes[bit / 8] ^= 1 << (bit % 8);
                }
                code.extend(bytes);
            }
        }
        code
    }
}
