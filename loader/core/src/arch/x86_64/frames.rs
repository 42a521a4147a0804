//! What the gates build on the host's stack, and what they read of a jump table entry.

use std::any::Any;
use std::sync::Arc;

use sfi_module::{DomainAddress, HostAddress};

use crate::arch::registers::{Arguments, Registers, Results};
use crate::context::Context;

/// What an import's gate builds below the `CallFrame`.
#[repr(C)]
pub struct ImportFrame {
    pub arguments: Arguments,
    /// The module's `%rsp`, where its return address should be.
    pub stack_pointer: u64,
    pub results: std::mem::MaybeUninit<Results>,
    /// Of the jump table entry.
    pub number: usize,
    _padding: u64,
}

/// What the system call gate builds below the `CallFrame`. From `rip` on, it is what `iretq` takes.
#[repr(C)]
pub struct SyscallFrame {
    pub registers: Registers,
    _cs: u64,
    pub flags: u64,
    _rsp_ss: [u64; 2],
}

/// What the system call gate does next.
#[repr(u32)]
pub enum Resume {
    Never = 0,
    AtRcx = 1,
    AtRip = 2,
}

/// Of the area below a [`SyscallFrame`] that holds the vector and x87 state.
pub const XSAVE_SIZE: u32 = 2688;

/// One entry, as the import gate reads it.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Slot {
    /// False means that the call is over.
    pub run: unsafe extern "sysv64" fn(*mut Context, &mut ImportFrame, HostAddress) -> bool,
    pub closure_address: HostAddress,
    /// Of a [`Stub`] with which the gate can usually do without `run`, or null.
    pub stub_address: HostAddress,
}

/// What of each register crosses.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Masks {
    pub vectors: [[u64; 2]; 8],
    pub vector_results: [[u64; 2]; 2],
    pub integers: [u64; 6],
    pub integer_results: [u64; 2],
    pub vector_count: u64,
}

/// Bits of [`Stub::extras`].
pub const PREPENDS: u8 = 1;
pub const HAS_VECTORS: u8 = 2;
pub const DECLINES: u8 = 4;

/// With this the import gate answers a call, or passes it to another domain, by itself.
#[derive(Default)]
#[repr(C)]
pub struct Stub {
    pub masks: Masks,
    /// The answer, or what goes ahead of the arguments.
    pub constant: u64,
    /// Of the callee's `BiasedLock`. Null for a constant answer.
    pub lock_address: HostAddress,
    pub context_address: HostAddress,
    /// In the callee, as in a `Destination`.
    pub entry_stub: DomainAddress,
    pub target: DomainAddress,
    pub r11: DomainAddress,
    pub extras: u8,
    /// What the gate's slow path needs of the link.
    pub link: Option<Arc<dyn Any + Send + Sync>>,
}
