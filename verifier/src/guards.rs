//! Recognises guards, backwards from the instruction that needs one.
//!
//! A matcher gives the number of instructions that come before that one in its guard. It only ever
//! adds to the ordinary checks, which every one of them has already been through.

use iced_x86::{Code, Instruction, Register};

use crate::forms::is_register_arithmetic;
use crate::layout::{BASE_SLOT, MAP_DISTANCE, RETURN_SITE, STACK_LIMIT_SLOT, TARGET_SLOT, private};
use crate::operand::Shape;

/// How many instructions may give back borrowed registers and flags.
const MAX_RESTORES: usize = 6;

const WINDOW: usize = 16;

// The longest guard is a target check of four, a store, a hop of three, the restores and the return.
const _: () = assert!(4 + 4 + MAX_RESTORES < WINDOW);

#[derive(Clone, Copy, Default)]
pub(crate) struct Step {
    pub instruction: Instruction,
    pub shape: Shape,
}

/// What a target check must prove of the map's byte.
#[derive(Clone, Copy)]
enum Wanted {
    NotZero,
    AboveReturnSite,
    ReturnSite,
}

/// The last few instructions. Before the start of the code they are invalid, and match nothing.
#[derive(Default)]
pub(crate) struct Window {
    steps: [Step; WINDOW],
    newest: usize,
}

impl Window {
    /// Makes room for the next instruction.
    pub fn advance(&mut self) -> &mut Step {
        self.newest = self.newest.wrapping_add(1);
        &mut self.steps[self.newest % WINDOW]
    }

    /// The instruction `distance` before the newest.
    pub fn back(&self, distance: usize) -> &Step {
        &self.steps[self.newest.wrapping_sub(distance) % WINDOW]
    }

    /// For each of `registers` in turn, ending just before the newest instruction:
    ///
    /// ```text
    /// mov r/m32,R32   or   lea m,R32
    /// add BASE,R
    /// ```
    pub fn confinement(&self, registers: &[Register]) -> Option<usize> {
        let is_confined = |(nth, &register): (usize, &Register)| {
            self.back(2 * nth + 1).adds_base_to(register) && self.back(2 * nth + 2).truncates(register)
        };
        registers.iter().rev().enumerate().all(is_confined).then_some(2 * registers.len())
    }

    /// Ending just before the newest instruction:
    ///
    /// ```text
    /// mov r/m32,R32   or   lea m,R32
    /// cmp STACK_LIMIT,R32
    /// jae miss
    /// add BASE,R
    /// ```
    pub fn limited_confinement(&self, register: Register) -> Option<usize> {
        let compare = self.back(3);
        let matches = self.back(4).truncates(register)
            && compare.instruction.code() == Code::Cmp_r32_rm32
            && compare.instruction.op0_register().full_register() == register
            && compare.names(Shape::Rip, STACK_LIMIT_SLOT.into())
            && matches!(self.back(2).instruction.code(), Code::Jae_rel8_64 | Code::Jae_rel32_64)
            && self.back(1).adds_base_to(register);
        matches.then_some(4)
    }

    /// ```text
    /// lea m,S
    /// xor %rsp,S
    /// shr $32,S
    /// jnz miss
    /// op m
    /// ```
    ///
    /// `%rsp` is in the domain at every branch, so its upper half is the segment identifier.
    pub fn address_check(&self) -> Option<usize> {
        let [access, jump, shift, xor, lea] = [0, 1, 2, 3, 4].map(|distance| &self.back(distance).instruction);
        let scratch = lea.op0_register();
        let matches = lea.code() == Code::Lea_r64_m
            && matches!(xor.code(), Code::Xor_r64_rm64 | Code::Xor_rm64_r64)
            && (xor.op0_register(), xor.op1_register()) == (scratch, Register::RSP)
            && shift.code() == Code::Shr_rm64_imm8
            && (shift.op0_register(), shift.immediate8()) == (scratch, 32)
            && matches!(jump.code(), Code::Jne_rel8_64 | Code::Jne_rel32_64)
            && self.back(4).shape == Shape::Flat
            && self.back(0).shape == Shape::Flat
            && address(lea) == address(access)
            && ![lea.memory_base(), lea.memory_index()].contains(&scratch)
            // `pop` works out its address after it has moved `%rsp`.
            && access.code() != Code::Pop_rm64;
        matches.then_some(4)
    }

    /// ```text
    /// CHECK R;  jmp *R   or   call *R
    /// CHECK R;  arithmetic that writes neither R, %rsp nor memory;  jmp *R
    /// CHECK R;  mov R,TARGET;  RESTORE;  jmp *TARGET   or   call *TARGET
    /// ```
    pub fn branch_guard(&self, threads: bool) -> Option<usize> {
        let branch = self.back(0);
        let (shape, slot, wanted) = match threads {
            false => (Shape::Rip, TARGET_SLOT, Wanted::NotZero),
            true => (Shape::Private, private::TARGET, Wanted::AboveReturnSite),
        };
        match branch.shape {
            Shape::Absent => {
                let (register, before) = (branch.instruction.op0_register(), &self.back(1).instruction);
                let has_arithmetic = branch.instruction.code() == Code::Jmp_rm64
                    && is_register_arithmetic(before)
                    && before.op0_register().full_register() != register;
                self.target_check(1 + usize::from(has_arithmetic), register, wanted)
            }
            _ if branch.names(shape, slot.into()) => self.stored_target(1, shape, slot, wanted),
            _ => None,
        }
    }

    /// ```text
    /// CHECK R;  mov R,(%rsp);  RESTORE;  ret   or   ret $n
    /// ```
    pub fn return_guard(&self) -> Option<usize> {
        self.stored_target(1, Shape::Stack, 0, Wanted::NotZero)
    }

    /// With threads. The check starts with a touch, so the `lea` gives an address in the domain.
    ///
    /// ```text
    /// CHECK R, which loads from disp(%rsp);  mov R,TARGET;  RESTORE
    /// lea c(%rsp),%r11
    /// mov HOST_STACK,%rsp;  push TARGET      or   mov HOP_STACK,%rsp
    /// ret
    /// ```
    pub fn hop_guard(&self) -> Option<usize> {
        let (hop_at, stack) = if self.pushes_target() { (2, private::HOST_STACK) } else { (1, private::HOP_STACK) };
        let start = self.stored_target(hop_at + 2, Shape::Private, private::TARGET, Wanted::ReturnSite)?;
        let (load, lea, hop) = (self.back(start), self.back(hop_at + 1), self.back(hop_at));
        let matches = (load.instruction.code(), load.shape) == (Code::Mov_r32_rm32, Shape::Stack)
            && (lea.instruction.code(), lea.shape) == (Code::Lea_r64_m, Shape::Stack)
            && lea.instruction.op0_register() == Register::R11
            && hop.hops_to(stack)
            && self.back(0).instruction.code() == Code::Retnq;
        matches.then_some(start)
    }

    /// Whether `push TARGET` comes just before the newest instruction.
    pub fn pushes_target(&self) -> bool {
        let push = self.back(1);
        push.instruction.code() == Code::Push_rm64 && push.names(Shape::Private, private::TARGET.into())
    }

    /// `CHECK R;  mov R,slot;  RESTORE`, whose last instruction is `end` back.
    ///
    /// No restore writes memory or, having passed the ordinary checks, `%rsp`.
    fn stored_target(&self, end: usize, shape: Shape, slot: u32, wanted: Wanted) -> Option<usize> {
        let at = end + (end..end + MAX_RESTORES).take_while(|&distance| self.back(distance).restores()).count();
        let store = self.back(at);
        if store.instruction.code() != Code::Mov_rm64_r64 || !store.names(shape, slot.into()) {
            return None;
        }
        self.target_check(at + 1, store.instruction.op1_register(), wanted)
    }

    /// `CHECK R`, whose last instruction is `end` back:
    ///
    /// ```text
    /// mov r/m32,R32   or   lea m,R32
    /// cmp X,%gs:-MAP_DISTANCE(R32)       with threads, X is $RETURN_SITE
    /// jbe miss                           or jne, for a return site
    /// add BASE,R
    /// ```
    fn target_check(&self, end: usize, register: Register, wanted: Wanted) -> Option<usize> {
        let start = end + 3;
        let (compare, jump) = (&self.back(end + 2).instruction, self.back(end + 1).instruction.code());
        let names_site = (compare.code(), compare.immediate8()) == (Code::Cmp_rm8_imm8, RETURN_SITE);
        let passes_above = matches!(jump, Code::Jbe_rel8_64 | Code::Jbe_rel32_64);
        let rejects_others = match wanted {
            Wanted::NotZero => passes_above,
            Wanted::AboveReturnSite => names_site && passes_above,
            Wanted::ReturnSite => names_site && matches!(jump, Code::Jne_rel8_64 | Code::Jne_rel32_64),
        };
        let matches = self.back(start).truncates(register)
            && self.back(end + 2).compares_map_byte_of(register)
            && rejects_others
            && self.back(end).adds_base_to(register);
        matches.then_some(start)
    }
}

fn address(instruction: &Instruction) -> (Register, Register, u32, u64) {
    let index = instruction.memory_index();
    let scale = if index == Register::None { 1 } else { instruction.memory_index_scale() };
    (instruction.memory_base(), index, scale, instruction.memory_displacement64())
}

impl Step {
    pub fn names(&self, shape: Shape, displacement: u64) -> bool {
        self.shape == shape && self.instruction.memory_displacement64() == displacement
    }

    /// These forms always write their destination, so always clear its upper half.
    fn truncates(&self, register: Register) -> bool {
        matches!(self.instruction.code(), Code::Mov_r32_rm32 | Code::Mov_rm32_r32 | Code::Lea_r32_m)
            && self.instruction.op0_register().full_register() == register
    }

    fn adds_base_to(&self, register: Register) -> bool {
        self.instruction.code() == Code::Add_r64_rm64
            && self.instruction.op0_register() == register
            && self.names(Shape::Rip, BASE_SLOT.into())
    }

    /// The map's byte must be the minuend: only then does "above" mean that it is not zero.
    fn compares_map_byte_of(&self, register: Register) -> bool {
        let instruction = &self.instruction;
        matches!(instruction.code(), Code::Cmp_rm8_imm8 | Code::Cmp_rm8_r8)
            && self.shape == Shape::Gs
            && instruction.memory_base().full_register() == register
            && instruction.memory_index() == Register::None
            && instruction.memory_displacement32() == MAP_DISTANCE.wrapping_neg()
    }

    fn restores(&self) -> bool {
        match self.instruction.code() {
            Code::Mov_r64_rm64 | Code::Mov_r32_rm32 | Code::Mov_r16_rm16 | Code::Mov_r8_rm8 => {
                self.shape == Shape::Rip || self.names_private_spill()
            }
            Code::Add_AL_imm8 | Code::Add_rm8_imm8 => self.instruction.op0_register() == Register::AL,
            Code::Sahf => true,
            _ => false,
        }
    }
}
