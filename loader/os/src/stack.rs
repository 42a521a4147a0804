//! A spare stack for work that takes far more than a call does: serving a system call, verifying a module, and reading
//! its symbols and DWARF. The host's own may be a small thread's or a coroutine's.

use std::arch::{asm, naked_asm};
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

const SIZE: usize = 512 << 10;
const GUARD: usize = 64 << 10;
/// The arbiter does not recurse, so it needs far less than a report may.
const FOR_SYSTEM_CALL: usize = 64 << 10;

thread_local! {
    /// The lowest address and the size of this thread's own stack. Zeros until [`learn_bounds`].
    static BOUNDS: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    /// Whoever runs on it takes it out, as a coroutine's work may be suspended there.
    static SPARE: Cell<Option<Stack>> = const { Cell::new(None) };
    /// While the thread is on a spare stack, the word that says where it left the host's.
    static LEFT_AT: Cell<*const *mut c_void> = const { Cell::new(ptr::null()) };
}

#[inline(always)]
pub fn pointer() -> usize {
    let rsp;
    // SAFETY: it reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) rsp, options(nomem, nostack, preserves_flags)) };
    rsp
}

/// Whether the processor checks this thread's returns against a shadow stack.
pub fn has_shadow() -> bool {
    let mut pointer = 0u64;
    // SAFETY: it reads a register. Where there is no shadow stack, on any processor, it does nothing.
    unsafe { asm!("rdsspq {}", inout(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer != 0
}

/// Returns the addresses of this thread's own stack, which are none if the C library cannot tell.
pub fn learn_bounds() -> Range<usize> {
    let (end, size) = find_bounds().unwrap_or_default();
    BOUNDS.set((end, size));
    end..end + size
}

/// The lowest address and the size of this thread's stack.
fn find_bounds() -> Option<(usize, usize)> {
    let (mut attributes, mut end, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once they are filled in, and then destroyed.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut end, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some((end as usize, size))
}

/// False wherever the stack's size is unknown.
#[inline]
fn has_room_for(bytes: usize) -> bool {
    let (end, size) = BOUNDS.get();
    (bytes..size).contains(&pointer().wrapping_sub(end))
}

/// Runs `body` with plenty of stack. It may run the host's code only through [`on_host_stack`], and no module's.
pub fn with_room<T>(body: impl FnOnce() -> T) -> T {
    if has_room_for(SIZE) { body() } else { on_spare_stack(body) }
}

/// The same, for the arbiter.
#[inline]
pub fn with_room_for_system_call<T>(body: impl FnOnce() -> T) -> T {
    if has_room_for(FOR_SYSTEM_CALL) { body() } else { on_spare_stack(body) }
}

/// If the process is out of mappings, the present stack has to do.
#[cold]
fn on_spare_stack<T>(body: impl FnOnce() -> T) -> T {
    let take = || SPARE.try_with(Cell::take).ok().flatten().or_else(Stack::new);
    let Some(stack) = LEFT_AT.get().is_null().then(take).flatten() else { return body() };
    let mut left_at = ptr::null_mut();
    let left_at = &raw mut left_at;
    LEFT_AT.set(left_at);
    // SAFETY: the stack is this call's alone.
    let outcome = unsafe { run_on(stack.0.byte_add(GUARD + SIZE), left_at, body) };
    LEFT_AT.set(ptr::null());
    let _ = SPARE.try_with(|spare| spare.set(Some(stack)));
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// Runs the host's code on the stack that the host called from. A runtime may check that it is there, or copy it.
pub fn on_host_stack<T>(body: impl FnOnce() -> T) -> T {
    let left_at = LEFT_AT.replace(ptr::null());
    if left_at.is_null() {
        return body();
    }
    // SAFETY: `on_spare_stack` is in progress, and nothing uses the host's stack below where it left that.
    let outcome = unsafe { run_on(*left_at, &mut ptr::null_mut(), body) };
    LEFT_AT.set(left_at);
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// # Safety
///
/// `top` must be aligned, with unused stack below it. `left_at` must be writable, and gets such a place on this stack.
unsafe fn run_on<T>(top: *mut c_void, left_at: *mut *mut c_void, body: impl FnOnce() -> T) -> std::thread::Result<T> {
    let (mut body, mut outcome) = (Some(body), None);
    let mut run = || outcome = body.take().map(|body| catch_unwind(AssertUnwindSafe(body)));
    // SAFETY: the caller vouches for both pointers, and `run` does not unwind.
    unsafe { call_on(&mut (&mut run as _), call, top, left_at) };
    outcome.expect("it has run")
}

struct Stack(*mut c_void);

impl Stack {
    fn new() -> Option<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
        // SAFETY: a new mapping, whose lowest pages become its guard.
        unsafe {
            let stack = Self(mm::mmap_anonymous(ptr::null_mut(), GUARD + SIZE, access, flags).ok()?);
            mm::mprotect(stack.0, GUARD, MprotectFlags::empty()).ok().map(|()| stack)
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing runs on it any more.
        let _ = unsafe { mm::munmap(self.0, GUARD + SIZE) };
    }
}

type Body<'a> = &'a mut dyn FnMut();

extern "sysv64" fn call(body: &mut Body) {
    body();
}

#[unsafe(naked)]
unsafe extern "sysv64" fn call_on(
    body: &mut Body,
    call: extern "sysv64" fn(&mut Body),
    top: *mut c_void,
    left_at: *mut *mut c_void,
) {
    naked_asm!(
        ".cfi_startproc",
        "push %rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset %rbp, -16",
        "mov %rsp, %rbp",
        ".cfi_def_cfa_register %rbp",
        "mov %rsp, (%rcx)",
        "mov %rdx, %rsp",
        "call *%rsi",
        "leave",
        ".cfi_def_cfa %rsp, 8",
        ".cfi_restore %rbp",
        "ret",
        ".cfi_endproc",
        options(att_syntax)
    )
}
