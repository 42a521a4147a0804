//! The program's memory, and its C library.
//!
//! These functions take addresses as numbers and are not marked unsafe, although they trust them as C would. Each address
//! and size has come from the program by way of the description, or from `allocate`, and never from the library. That is
//! `sfi-marshal`'s invariant. A program that passes a wrong one crashes as it would have natively.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

use sfi_loader::{Arguments, Error, Results};

use crate::frame::MOST_STACK_WORDS;

fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn address<T>(pointer: *mut T) -> u64 {
    pointer.expose_provenance() as u64
}

pub fn with_bytes<T>(address: u64, size: usize, body: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: the program has said that it can read them. They are only ever copied.
    body(if size == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer(address), size) } })
}

pub fn with_bytes_mut<T>(address: u64, size: usize, body: impl FnOnce(&mut [u8]) -> T) -> T {
    // SAFETY: the program has given them to the library to write, and does not use them meanwhile.
    body(if size == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(pointer(address), size) } })
}

pub fn word_at(address: u64) -> u64 {
    // SAFETY: the program has said that it is part of a struct.
    unsafe { pointer::<u64>(address).read_unaligned() }
}

pub fn with_string<T>(address: u64, body: impl FnOnce(&CStr) -> T) -> T {
    // SAFETY: the program has said that it is a string.
    body(unsafe { CStr::from_ptr(pointer(address)) })
}

/// As `realloc`, or with `is_zeroed` as `calloc`. It gives null for a failure.
pub fn reallocate(block: u64, size: usize, is_zeroed: bool) -> u64 {
    // SAFETY: the block is null, or is one that the program or a call has had from here.
    address(unsafe {
        if is_zeroed && block == 0 { libc::calloc(1, size) } else { libc::realloc(pointer(block), size) }
    })
}

pub fn allocate(size: usize, is_zeroed: bool) -> Result<u64, Error> {
    match reallocate(0, size, is_zeroed) {
        0 => Err(Error::Invalid(format!("the program has no room for {size} more bytes"))),
        block => Ok(block),
    }
}

pub fn free(block: u64) {
    // SAFETY: it is null, or has come from `reallocate` and is freed once.
    unsafe { libc::free(pointer(block)) }
}

pub fn errno() -> c_int {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() = value }
}

/// A `va_list` of System V's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct List {
    pub integer_offset: u32,
    pub vector_offset: u32,
    pub stack: u64,
    pub registers: u64,
}

impl List {
    pub fn at(address: u64) -> Self {
        // SAFETY: the program has said that it is one.
        unsafe { *pointer(address) }
    }
}

unsafe extern "C" {
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, list: *mut List) -> c_int;
}

pub fn formatted(format: u64, mut list: List) -> Result<Vec<u8>, Error> {
    let mut text = ptr::null_mut();
    // SAFETY: the format and the values are the program's own, which it meant for `printf`.
    let length = unsafe { vasprintf(&mut text, pointer(format), &mut list) };
    let length =
        usize::try_from(length).map_err(|_| Error::system("format the text")(std::io::Error::last_os_error()))?;
    let bytes = with_bytes(address(text), length, <[u8]>::to_vec);
    free(address(text));
    Ok(bytes)
}

/// Calls a function of the program's from here and not from a stub, so it must return. It can give one integer or `double`.
pub fn call(function: u64, registers: &Arguments, stack_words: &[u64]) -> Results {
    #[repr(C)]
    struct Returned(u64, f64);
    /// It is too large for registers, so it lies on the stack as the words would.
    #[repr(C)]
    struct Stack([u64; MOST_STACK_WORDS]);
    type General =
        unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, f64, f64, f64, f64, f64, f64, f64, f64, Stack) -> Returned;

    let mut stack = Stack([0; _]);
    stack.0.iter_mut().zip(stack_words).for_each(|(place, &word)| *place = word);
    let ([a, b, c, d, e, f], [s, t, u, v, w, x, y, z]) =
        (registers.integer, registers.sse.map(|it| f64::from_bits(it[0])));
    // SAFETY: the program has given it as a callback, and the registers are as its description says. The rest it ignores.
    let Returned(integer, real) = unsafe {
        std::mem::transmute::<*mut c_void, General>(pointer(function))(a, b, c, d, e, f, s, t, u, v, w, x, y, z, stack)
    };
    Results { integer: [integer, 0], sse: [[real.to_bits(), 0], [0; 2]], ..Results::default() }
}
