//! From a signal to its cause.

use iced_x86::{Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use sfi_verifier::layout::{MAP_DISTANCE, PAGE_SIZE, STACK_REACH, STACK_TOP};

use super::{Access, Cause, FaultKind};
use crate::host::stack;
use crate::memory::STACK_BOTTOM;
use crate::x86::matching::{trapped_address, value_of};
use crate::x86::registers::{RSP, Registers};
use crate::{Guest, Memory};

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

    fn is_write(&self, guest: &Guest, instruction: &Instruction) -> bool {
        if self.page_error != 0 {
            return self.page_error & PAGE_ERROR_WRITE != 0;
        }
        // An instruction that both reads one place and writes another is judged by the nearer.
        let mut factory = InstructionInfoFactory::new();
        let nearest = factory.info(instruction).used_memory().iter().min_by_key(|operand| {
            let address =
                operand.virtual_address(0, |register, _, _| Some(value_of(register, guest.base, &self.registers)));
            address.map(|address| address.abs_diff(self.address))
        });
        nearest.is_some_and(|operand| !matches!(operand.access(), OpAccess::Read | OpAccess::CondRead))
    }

    fn is_page_fault(&self) -> bool {
        [libc::SIGSEGV, libc::SIGBUS].contains(&self.signal) && self.code != libc::SI_KERNEL
    }

    pub fn cause(&self, guest: &Guest) -> Cause {
        stack::with_room(|| self.find_cause(guest))
    }

    fn find_cause(&self, guest: &Guest) -> Cause {
        let instruction = decode(&guest.memory, self.registers.rip);
        match self.signal {
            libc::SIGFPE if self.code == FPE_INTDIV => Cause::new(FaultKind::DivisionByZero),
            libc::SIGFPE => Cause::new(FaultKind::FloatingPoint),
            libc::SIGTRAP => Cause::new(FaultKind::Breakpoint),
            libc::SIGILL => {
                (self.planted_cause(guest, &instruction)).unwrap_or(Cause::new(FaultKind::IllegalInstruction))
            }
            _ if self.is_fetch() => Cause::at(FaultKind::WildBranch, self.address),
            _ if self.is_page_fault() => self.access_cause(guest, &instruction),
            _ => Cause::new(FaultKind::Protection),
        }
    }

    fn access_cause(&self, guest: &Guest, instruction: &Instruction) -> Cause {
        if instruction.mnemonic() == Mnemonic::Cmp
            && instruction.segment_prefix() == Register::GS
            && instruction.memory_displacement32() == MAP_DISTANCE.wrapping_neg()
        {
            let target = (self.address as u32).wrapping_add(MAP_DISTANCE);
            return Cause::at(FaultKind::WildBranch, guest.memory.address(target));
        }
        let (rsp, bottom) = (self.registers.general[RSP], guest.memory.address(STACK_BOTTOM));
        // The stack of any other thread lies in the heap, above a guard page.
        let is_at_end = match guest.member {
            Some(_) if rsp > guest.memory.address(STACK_TOP) => {
                !guest.memory.is_writable((rsp as u32).wrapping_sub(PAGE_SIZE))
            }
            _ => self.address < bottom && rsp < bottom + u64::from(PAGE_SIZE),
        };
        let overflowed = is_at_end && self.address.abs_diff(rsp) <= STACK_REACH.into();
        let kind = if overflowed { FaultKind::StackOverflow } else { FaultKind::WildAccess };
        let wrote = self.is_write(guest, instruction);
        Cause::at(kind, self.address).by(if wrote { Access::Write } else { Access::Read })
    }

    /// What a guard's `ud1` says.
    fn planted_cause(&self, guest: &Guest, instruction: &Instruction) -> Option<Cause> {
        if instruction.mnemonic() != Mnemonic::Ud1 {
            return None;
        }
        if instruction.op0_register() == Register::R11D {
            return Some(Cause::new(FaultKind::ForbiddenInstruction));
        }
        let address = trapped_address(instruction, guest.base, &self.registers)?;
        Some(match instruction.op0_register() {
            Register::R8D | Register::R13D => Cause::at(FaultKind::OutsideDomain, address).by(Access::Read),
            Register::R9D | Register::R14D => Cause::at(FaultKind::OutsideDomain, address).by(Access::Write),
            Register::R10D => Cause::at(FaultKind::WildBranch, address),
            Register::R12D => Cause::at(FaultKind::WildStackPointer, address),
            _ => return None,
        })
    }
}
