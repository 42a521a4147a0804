//! Where things are in a fault domain. Every address here is an offset from the domain's base.
//!
//! Rewritten objects and modules have these numbers built in, so a change to one is a new
//! [`FORMAT_VERSION`]. `docs/format.md` draws the same layout.

/// The version of rewritten objects and of modules.
pub const FORMAT_VERSION: u32 = 2;

/// The oldest version that is still read.
pub const OLDEST_FORMAT_VERSION: u32 = 1;

pub const PAGE_SIZE: u32 = 4096;

/// A domain's size, and its alignment.
pub const DOMAIN_SIZE: u64 = 1 << 32;

/// Never mapped: this much at each end of a domain, and as much again outside each end.
pub const GUARD_ZONE: u32 = 4 << 20;

/// The bound on an unguarded displacement from `%rsp`, and on a constant change to it.
pub const STACK_REACH: u32 = 1 << 20;

/// The bytes below `%rsp` that a module may be using: the ABI's red zone, then as much again for guards with threads.
pub const IN_USE_BELOW_STACK: u32 = 256;

/// The stack grows down from here.
pub const STACK_TOP: u32 = SPILL_PAGE;

/// A writable page where guards keep the registers and flags that they borrow.
pub const SPILL_PAGE: u32 = BASE_SLOT - PAGE_SIZE;

/// Where a checked branch target may wait. It is the last word below a read-only page, so a signal
/// frame cannot cover it, wherever the module has put `%rsp`.
pub const TARGET_SLOT: u32 = BASE_SLOT - 8;

/// A read-only page that starts with the domain's base address, as eight bytes.
pub const BASE_SLOT: u32 = IMAGE_START - MAP_DISTANCE - PAGE_SIZE;

/// A `u32` in that page, with which a write to `%rsp` is compared. It is [`BASE_SLOT`], so that `%rsp` stays on
/// the domain's own stack, until the module asks for [other stacks](OTHER_STACKS_SYSCALL).
pub const STACK_LIMIT_SLOT: u32 = BASE_SLOT + 8;

/// The target map's byte for an address lies this far below it.
pub const MAP_DISTANCE: u32 = 256 << 20;

/// The target map's byte for a legal target. That of any other address is zero.
pub const LEGAL_TARGET: u8 = 0xff;

/// With threads, the byte for a place that a return may go to, and no other branch may.
pub const RETURN_SITE: u8 = 1;

/// Where a module's virtual address 0 is placed.
pub const IMAGE_START: u32 = 0x1100_0000;

/// The target map covers the image up to here, so the code must end by here.
pub const CODE_LIMIT: u32 = IMAGE_START + MAP_DISTANCE;

/// The whole image, zero-filled data included, must end by here.
pub const IMAGE_LIMIT: u32 = 0x5000_0000;

/// The first thread's thread pointer. Without threads, `%fs:X` in the original code is `%gs:THREAD_POINTER+X`.
pub const THREAD_POINTER: u32 = 0x5800_0000;

/// With threads, the words that no other thread can reach, as offsets from the *host's* `%fs`. They
/// lie in a field of glibc's `tcbhead_t`, from 0x80 to 0x280, that it keeps only for its size.
pub mod private {
    /// The thread pointer, as an address in the domain. A module may read it.
    pub const THREAD_POINTER: u32 = 0x1e8;
    /// The host address of [`TARGET`], which a return in format 1 takes for its stack.
    pub const HOP_STACK: u32 = 0x1f0;
    /// Where the host thread's own stack is free from. A return pushes its checked address there.
    pub const HOST_STACK: u32 = 0x1f8;
    /// What the spill page is without threads. A module may read and write it.
    pub const SPILL: std::ops::Range<u32> = 0x200..0x280;
    /// The word of those where a checked branch target or return address may wait.
    pub const TARGET: u32 = SPILL.end - 8;
}

/// The size of the gate area, which the loader fills and which ends where the module's code starts.
pub const GATE_AREA_SIZE: u32 = 64 << 10;

/// The jump table's offset in the gate area. The loader's code before it holds no legal target.
pub const JUMP_TABLE_OFFSET: u32 = PAGE_SIZE;

/// The size of a jump table entry. Only its first byte is a legal target.
pub const GATE_SIZE: u32 = 16;

pub const GATE_COUNT: u32 = (GATE_AREA_SIZE - JUMP_TABLE_OFFSET) / GATE_SIZE;

/// The jump table entry that ends a call from the host.
pub const RETURN_GATE: u32 = 0;

/// The jump table entry that stands in for `syscall`.
pub const SYSCALL_GATE: u32 = 1;

/// The entry of a module's first import. Entries after its last import are for callbacks.
pub const FIRST_IMPORT_GATE: u32 = 2;

/// The system call number with which a module asks what `cpuid` would answer.
pub const CPUID_SYSCALL: u32 = 0x5f1_0000;

/// The system call number with which a module without threads asks to have its stack limit lifted.
pub const OTHER_STACKS_SYSCALL: u32 = CPUID_SYSCALL + 1;

/// A module's file may end with this, and then the CRC-32 of all that comes before this. Only debuggers heed that.
pub const CHECKSUM_MARK: &[u8; 8] = b"SFI CRC\0";

/// The owner's name in a module's ELF notes.
pub const NOTE_OWNER: &[u8] = b"SFI";
pub const NOTE_MODULE: u32 = 1;
pub const NOTE_EXPORT: u32 = 2;
pub const NOTE_IMPORT: u32 = 3;
