//! The two system calls that the gate answers without saving the whole of a domain's state.

use std::arch::global_asm;
use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use sfi_memory::STACK_BOTTOM;
use sfi_os::cpuid;
use sfi_verifier::layout::{BASE_SLOT, CPUID_SYSCALL, MAP_DISTANCE, RETURN_SITE};

use crate::arch::frames::Resume;
use crate::context::{Context, Flags, GateState};

/// The C library's own `clock_gettime`, or null.
static READ_CLOCK: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

global_asm!(
    include_str!("quick_syscalls.s"),
    CONTEXT_BASE = const offset_of!(Context, base),
    CONTEXT_FLAGS = const offset_of!(Context, flags),
    CONTEXT_CODE = const offset_of!(Context, code),
    CONTEXT_HAS_MET_HOST = const offset_of!(Context, has_met_host),
    CONTEXT_CLOCK_WRAPPERS = const offset_of!(Context, clock_wrappers),
    ATTENTION = const offset_of!(GateState, watch.attention),
    PAUSED = const Flags::PAUSED.bits(),
    RESUME_AT_RCX = const Resume::AtRcx as u32,
    RETURN_SITE = const RETURN_SITE,
    MAP_DISTANCE = const MAP_DISTANCE,
    BASE_SLOT = const BASE_SLOT,
    STACK_BOTTOM = const STACK_BOTTOM,
    CPUID_SYSCALL = const CPUID_SYSCALL,
    CPUID_LEAVES = const cpuid::LEAVES,
    CPUID_SUBLEAVES = const cpuid::SUBLEAVES,
    CPUID_ENTRY_SIZE = const size_of::<cpuid::Entry>(),
    CPUID_TABLE = sym cpuid::TABLE,
    CLOCK_SYSCALL = const libc::SYS_clock_gettime,
    LAST_CLOCK = const libc::CLOCK_BOOTTIME,
    READ_CLOCK = sym READ_CLOCK,
    options(att_syntax)
);

unsafe extern "sysv64" {
    pub fn sfi_quick_syscall();
}

/// The C library's function only calls the vDSO's, which has no use for wide vectors or the x87. Nothing is known
/// of one that stands in front of it, such as a sanitizer's or a fake clock's, so the arbiter is left to call that.
pub(super) fn find_clock() {
    let object_of = |function: *const c_void| {
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` only looks the address up, and fills `found` unless it gives zero.
        unsafe { (libc::dladdr(function, found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase) }
    };
    let clock = libc::clock_gettime as *mut c_void;
    if READ_CLOCK.load(Relaxed).is_null()
        && object_of(clock).is_some_and(|object| Some(object) == object_of(libc::gnu_get_libc_version as _))
        && object_of(clock) != object_of(find_clock as _)
    {
        READ_CLOCK.store(clock, Relaxed);
    }
}
