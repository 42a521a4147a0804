//! From a signal to its cause.

use iced_x86::{Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use sfi_memory::{Memory, STACK_BOTTOM};
use sfi_module::{Access, Cause, FaultKind, Offset};
use sfi_os::stack;
use sfi_verifier::layout::{MAP_DISTANCE, PAGE_SIZE, STACK_REACH, STACK_TOP};

use crate::arch::matching::{trapped_address, value_of};
use crate::arch::registers::{RSP, Registers};

const FPE_INTDIV: i32 = 1;
const LONGEST_INSTRUCTION: usize = 15;
const PAGE_ERROR_WRITE: u64 = 1 << 1;
const PAGE_ERROR_FETCH: u64 = 1 << 4;

/// What the signal handler saw.
#[derive(Clone, Copy)]
pub struct Trap {
    pub signal: i32,
    pub code: i32,
    pub address: u64,
    /// The processor's error code. For a page fault it is never zero, but gVisor leaves it so.
    pub page_error: u64,
    pub registers: Registers,
}

/// The instruction at an address in a domain, or an invalid one.
pub fn decode(memory: &Memory, address: u64) -> Instruction {
    Decoder::with_ip(64, memory.view_up_to(address, LONGEST_INSTRUCTION), address, DecoderOptions::NONE).decode()
}

impl Trap {
    pub fn is_fetch(&self) -> bool {
        let is_in_instruction = match self.address.wrapping_sub(self.registers.rip) as usize {
            0 => true,
            1..LONGEST_INSTRUCTION => self.address.is_multiple_of(PAGE_SIZE.into()),
            _ => false,
        };
        self.is_page_fault()
            && if self.page_error == 0 { is_in_instruction } else { self.page_error & PAGE_ERROR_FETCH != 0 }
    }

    pub fn is_data_access(&self) -> bool {
        self.is_page_fault() && !self.is_fetch()
    }

    fn is_write(&self, memory: &Memory, instruction: &Instruction) -> bool {
        if self.page_error != 0 {
            return self.page_error & PAGE_ERROR_WRITE != 0;
        }
        // An instruction that both reads one place and writes another is judged by the nearer.
        let mut factory = InstructionInfoFactory::new();
        let nearest = factory.info(instruction).used_memory().iter().min_by_key(|operand| {
            let address =
                operand.virtual_address(0, |register, _, _| Some(value_of(register, memory.base(), &self.registers)));
            address.map(|address| address.abs_diff(self.address))
        });
        nearest.is_some_and(|operand| !matches!(operand.access(), OpAccess::Read | OpAccess::CondRead))
    }

    fn is_page_fault(&self) -> bool {
        [libc::SIGSEGV, libc::SIGBUS].contains(&self.signal) && self.code != libc::SI_KERNEL
    }

    pub fn cause(&self, memory: &Memory, has_threads: bool) -> Cause {
        stack::with_room(|| self.find_cause(memory, has_threads))
    }

    fn find_cause(&self, memory: &Memory, has_threads: bool) -> Cause {
        let instruction = decode(memory, self.registers.rip);
        match self.signal {
            libc::SIGFPE if self.code == FPE_INTDIV => Cause::new(FaultKind::DivisionByZero),
            libc::SIGFPE => Cause::new(FaultKind::FloatingPoint),
            libc::SIGTRAP => Cause::new(FaultKind::Breakpoint),
            libc::SIGILL => {
                (self.planted_cause(memory, &instruction)).unwrap_or(Cause::new(FaultKind::IllegalInstruction))
            }
            _ if self.is_fetch() => Cause::at(FaultKind::WildBranch, self.address),
            _ if self.is_page_fault() => self.access_cause(memory, has_threads, &instruction),
            _ => Cause::new(FaultKind::Protection),
        }
    }

    fn access_cause(&self, memory: &Memory, has_threads: bool, instruction: &Instruction) -> Cause {
        if instruction.mnemonic() == Mnemonic::Cmp
            && instruction.segment_prefix() == Register::GS
            && instruction.memory_displacement32() == MAP_DISTANCE.wrapping_neg()
        {
            let target = (self.address as u32).wrapping_add(MAP_DISTANCE);
            return Cause::at(FaultKind::WildBranch, memory.address(Offset(target)).get());
        }
        let (rsp, bottom) = (self.registers.general[RSP], memory.address(Offset(STACK_BOTTOM)).get());
        // The stack of any other thread lies in the heap, above a guard page.
        let is_at_end = if has_threads && rsp > memory.address(Offset(STACK_TOP)).get() {
            !memory.is_writable(Offset::truncating(rsp.wrapping_sub(PAGE_SIZE.into())))
        } else {
            self.address < bottom && rsp < bottom + u64::from(PAGE_SIZE)
        };
        let overflowed = is_at_end && self.address.abs_diff(rsp) <= STACK_REACH.into();
        let kind = if overflowed { FaultKind::StackOverflow } else { FaultKind::WildAccess };
        let wrote = self.is_write(memory, instruction);
        Cause::at(kind, self.address).by(if wrote { Access::Write } else { Access::Read })
    }

    /// What a guard's `ud1` says.
    fn planted_cause(&self, memory: &Memory, instruction: &Instruction) -> Option<Cause> {
        if instruction.mnemonic() != Mnemonic::Ud1 {
            return None;
        }
        if instruction.op0_register() == Register::R11D {
            return Some(Cause::new(FaultKind::ForbiddenInstruction));
        }
        let address = trapped_address(instruction, memory.base(), &self.registers)?;
        Some(match instruction.op0_register() {
            Register::R8D | Register::R13D => Cause::at(FaultKind::OutsideDomain, address).by(Access::Read),
            Register::R9D | Register::R14D => Cause::at(FaultKind::OutsideDomain, address).by(Access::Write),
            Register::R10D => Cause::at(FaultKind::WildBranch, address),
            Register::R12D => Cause::at(FaultKind::WildStackPointer, address),
            _ => return None,
        })
    }
}
