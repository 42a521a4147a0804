//! A host's function that is left by unwinding: by `pthread_cancel`, `pthread_exit` or a C++ exception.
//!
//! No unwinder can cross a domain. So the unwinding is stopped just outside that function, which then seems to have
//! failed. That ends the call in the usual way, and the unwinding goes on from the API function that made the call.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::status::Status;

const SEARCH_PHASE: c_int = 1;
const HANDLER_FOUND: c_int = 6;
const INSTALL_CONTEXT: c_int = 7;
const RAX: c_int = 0;

unsafe extern "C-unwind" {
    fn _Unwind_SetGR(context: *mut c_void, register: c_int, value: usize);
    fn _Unwind_Resume_or_Rethrow(exception: *mut c_void) -> c_int;
}

thread_local! {
    static STOPPED: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// Calls one of the host's functions. If it unwinds, the result is `SFI_HOST_ERROR`.
macro_rules! call_host {
    ($function:ident($($argument:expr),*)) => {{
        // This is never run. It has the compiler check the arguments' types.
        let _ = || $function($($argument),*);
        let given = [$($crate::unwinding::word($argument)),*];
        let [a, b, c, d, e] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(std::mem::MaybeUninit::uninit()));
        // SAFETY: the function takes just these arguments, and gets them in the same registers.
        unsafe { $crate::unwinding::call_stopping_unwinding(a, b, c, d, e, $function as *const ()) }
    }};
}
pub(crate) use call_host;

/// An argument's register.
type Word = MaybeUninit<*const c_void>;

/// For a pointer or an integer.
#[inline(always)]
pub fn word<T>(argument: T) -> Word {
    const { assert!(size_of::<T>() == size_of::<Word>()) };
    // SAFETY: it has that size, and any bytes are a `MaybeUninit`.
    unsafe { std::mem::transmute_copy(&argument) }
}

#[unsafe(naked)]
#[allow(named_asm_labels, reason = "the directive takes no other, and the function is emitted once")]
pub unsafe extern "C" fn call_stopping_unwinding(
    a: Word,
    b: Word,
    c: Word,
    d: Word,
    e: Word,
    function: *const (),
) -> Status {
    naked_asm!(
        ".cfi_startproc",
        // As an offset, to a local label, so that it needs no relocation in any kind of link.
        ".cfi_personality 0x1b, .Lsfi_personality",
        "push %rax",
        ".cfi_def_cfa_offset 16",
        "call *%r9",
        "pop %rcx",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".Lsfi_personality: jmp {personality}",
        ".cfi_endproc",
        personality = sym personality,
        options(att_syntax)
    )
}

/// The unwinder calls this for that frame. It has the call there return.
unsafe extern "C" fn personality(
    _: c_int,
    actions: c_int,
    _: u64,
    exception: *mut c_void,
    context: *mut c_void,
) -> c_int {
    if actions & SEARCH_PHASE != 0 {
        return HANDLER_FOUND;
    }
    STOPPED.set(exception);
    // SAFETY: the context is the unwinder's own, and the Itanium ABI lets a handler set this register.
    unsafe { _Unwind_SetGR(context, RAX, Status::HOST_ERROR.0 as usize) };
    INSTALL_CONTEXT
}

pub fn is_stopped() -> bool {
    !STOPPED.get().is_null()
}

/// Goes on with any unwinding that was stopped. The caller must hold nothing of the loader's.
pub fn resume() {
    let exception = STOPPED.replace(ptr::null_mut());
    if !exception.is_null() {
        // SAFETY: nobody has caught or freed the exception, and each function up to the host's may unwind.
        unsafe { _Unwind_Resume_or_Rethrow(exception) };
        eprintln!("sfi: a host function threw an exception that nothing catches");
        std::process::abort();
    }
}
