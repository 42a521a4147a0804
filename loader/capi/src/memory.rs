//! The host's access to a domain's memory.

use std::ffi::c_char;

use sfi_loader::{Pinned, SharedDomain};

use crate::arguments::{Out, array, array_mut};
use crate::last_error::{attempt, produce};
use crate::status::Status;

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_read(domain: &SharedDomain, address: u64, bytes: *mut u8, size: usize) -> Status {
    attempt(|| {
        let guest = domain.enter()?;
        refuse_huge(guest.memory(), address, size, false)?;
        // SAFETY: `sfi.h` has the caller give room for `size` bytes.
        guest.memory().read_into(address, unsafe { array_mut(bytes, size) }?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_write(
    domain: &SharedDomain,
    address: u64,
    bytes: *const u8,
    size: usize,
) -> Status {
    attempt(|| {
        let mut guest = domain.enter()?;
        refuse_huge(guest.memory(), address, size, true)?;
        // SAFETY: `sfi.h` has the caller give `size` bytes.
        guest.memory_mut().write(address, unsafe { array(bytes, size) }?)
    })
}

/// Such a size may have come from the domain, and cannot be a slice's.
#[inline]
fn refuse_huge(
    memory: &sfi_loader::Memory,
    address: u64,
    size: usize,
    writable: bool,
) -> Result<(), sfi_loader::Error> {
    if size > u32::MAX as usize { memory.check_range(address, size, writable) } else { Ok(()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_allocate_copy(
    domain: &SharedDomain,
    bytes: *const u8,
    size: usize,
    out: Out<u64>,
) -> Status {
    produce(out, || {
        let mut guest = domain.enter()?;
        let address = guest.allocate(size)?;
        // SAFETY: `sfi.h` has the caller give `size` bytes.
        guest.memory_mut().write(address, unsafe { array(bytes, size) }?).map(|()| address)
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_view(
    domain: &SharedDomain,
    address: u64,
    size: usize,
    writable: bool,
    out: Out<*mut u8>,
) -> Status {
    produce(out, || domain.enter()?.memory_mut().raw_view(address, size, writable))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_view_string(
    domain: &SharedDomain,
    address: u64,
    limit: usize,
    out: Out<*const c_char>,
) -> Status {
    produce(out, || Ok(domain.enter()?.memory().c_string(address, limit)?.as_ptr()))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_pin(
    domain: &SharedDomain,
    address: u64,
    size: usize,
    pin: Out<Box<Pinned>>,
    view: Out<*mut u8>,
) -> Status {
    produce(pin, || {
        let pinned = domain.enter()?.memory_mut().pin(address, size)?;
        view.write(pinned.as_ptr().cast());
        Ok(Box::new(pinned))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_unpin(_: Option<Box<Pinned>>) {}
