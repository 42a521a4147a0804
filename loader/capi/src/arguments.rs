//! What C passes: strings, arrays, places for results, and the host's own data.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use sfi_loader::Error;

/// Where a result goes.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(pub *const c_char);

impl Text {
    /// For one that may be null.
    pub fn given(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: only C makes one, and promises a string.
        unsafe { CStr::from_ptr(self.0) }.to_bytes()
    }

    pub fn path(&self) -> &std::path::Path {
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(self.bytes()).as_ref()
    }

    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.bytes())
    }
}

/// The host's pointer for one of its functions, which the host makes safe for any thread.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Data(pub *mut c_void);

// SAFETY: it is only handed back.
unsafe impl Send for Data {}
// SAFETY: the loader only hands it back to the host's code, which `sfi.h` says may run on any thread.
unsafe impl Sync for Data {}

pub type Release = extern "C" fn(Data);

/// Releases the host's data when it is dropped.
pub struct Owner(pub Data, pub Release);

impl Drop for Owner {
    fn drop(&mut self) {
        self.1(self.0);
    }
}

pub fn duplicate(descriptor: c_int) -> Result<OwnedFd, Error> {
    // SAFETY: it is only duplicated, which fails if it is not open. -1 may not be borrowed.
    let file = unsafe { BorrowedFd::borrow_raw(if descriptor == -1 { -2 } else { descriptor }) };
    file.try_clone_to_owned().map_err(|source| Error::System { action: "duplicate a descriptor", source })
}

#[cold]
fn null_array() -> Error {
    Error::invalid("the host passed a null pointer, with a size that is not zero")
}

/// C may pass null for an empty array.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T], Error> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(null_array()),
        // SAFETY: the caller vouches for `count` values there.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

#[inline]
pub unsafe fn array_mut<'a, T>(start: *mut T, count: usize) -> Result<&'a mut [T], Error> {
    match count {
        0 => Ok(&mut []),
        _ if start.is_null() => Err(null_array()),
        // SAFETY: the caller vouches for `count` values there, which nothing else is using.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start, count) }),
    }
}
