//! Where guards keep what they borrow.

use iced_x86::{MemoryOperand, Register};
use sfi_verifier::layout::{
    BASE_SLOT, CPUID_SYSCALL, IN_USE_BELOW_STACK, MAP_DISTANCE, OTHER_STACKS_SYSCALL, RETURN_SITE, SPILL_PAGE,
    TARGET_SLOT, THREAD_POINTER, private,
};

use super::operation::{Reference, Target};
use super::runtime::Runtime;

/// A place in the spill page or, with threads, one that belongs to the thread.
/// Nothing stays there past one guarded instruction, but for what a return with threads leaves for its site.
#[derive(Clone, Copy, Debug)]
pub enum Slot {
    Register(Register),
    /// The flags, as `lahf; seto %al` leaves them in `%eax`.
    Flags,
    /// `%rax`, while it carries the flags.
    Accumulator,
    /// A checked branch target.
    Target,
    /// The result of [`Runtime::Translate`], whose return needs `%r11`.
    Translated,
    /// Without threads, a register that carries the address to come back to.
    BorrowedForCall,
    /// A vector of indexes, and then of masks: 64 bytes each.
    Vector(u32),
}

impl Slot {
    /// From the base slot.
    pub fn distance(self) -> i64 {
        let offset = match self {
            Self::Register(register) => register.number() as u32 * 8,
            Self::Flags => 128,
            Self::Accumulator => 136,
            Self::Translated => 144,
            Self::BorrowedForCall => 152,
            Self::Target => TARGET_SLOT - SPILL_PAGE,
            Self::Vector(offset) => 256 + offset,
        };
        i64::from(SPILL_PAGE + offset) - i64::from(BASE_SLOT)
    }

    /// Where it is, and the reference for that operand's displacement.
    pub fn operand(self, threads: bool) -> (MemoryOperand, Option<Reference>) {
        let word = match self {
            _ if !threads => {
                let reference = Reference::relative(Target::Runtime(Runtime::Base), self.distance());
                return (MemoryOperand::with_base(Register::RIP), Some(reference));
            }
            // Vectors would be slow to scrub from the private words.
            Self::Vector(offset) => {
                return (
                    MemoryOperand::with_base_displ(Register::RSP, i64::from(offset) - i64::from(IN_USE_BELOW_STACK)),
                    None,
                );
            }
            // No guard saves a register above %r11.
            Self::Register(register) => private::SPILL.start + register.number() as u32 * 8,
            Self::Translated | Self::BorrowedForCall => private::TARGET - 24,
            Self::Flags => private::TARGET - 16,
            Self::Accumulator => private::TARGET - 8,
            Self::Target => private::TARGET,
        };
        (private_word(word), None)
    }
}

pub fn private_word(offset: u32) -> MemoryOperand {
    MemoryOperand::with_base_displ_size_bcst_seg(Register::None, offset.into(), 8, false, Register::FS)
}

/// What `link/runtime.s` names. A slot is a displacement: from the base slot, or with threads as in its operand.
pub fn constants(threads: bool) -> impl Iterator<Item = (&'static str, i64)> {
    let numbers = [
        ("THREADS", threads.into()),
        ("MAP_DISTANCE", MAP_DISTANCE),
        ("CPUID_SYSCALL", CPUID_SYSCALL),
        ("OTHER_STACKS_SYSCALL", OTHER_STACKS_SYSCALL),
        ("RETURN_SITE", RETURN_SITE.into()),
        ("HOST_STACK", private::HOST_STACK),
        ("THREAD_POINTER", if threads { private::THREAD_POINTER } else { THREAD_POINTER - BASE_SLOT }),
    ];
    let slots = [
        ("R11_SLOT", Slot::Register(Register::R11)),
        ("FLAGS_SLOT", Slot::Flags),
        ("RAX_SLOT", Slot::Accumulator),
        ("TARGET_SLOT", Slot::Target),
        ("TRANSLATED_SLOT", Slot::Translated),
        ("BORROWED_SLOT", Slot::BorrowedForCall),
        ("OWN_SLOTS", Slot::Vector(0)),
    ];
    let place = |slot: Slot| if threads { slot.operand(true).0.displacement } else { slot.distance() };
    numbers.map(|(name, value)| (name, value.into())).into_iter().chain(slots.map(|(name, slot)| (name, place(slot))))
}
