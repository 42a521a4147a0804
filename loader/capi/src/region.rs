//! `sfi_region`.

use sfi_loader::{Error, Guest, Region, SharedDomain};

use crate::arguments::{Data, Out, array, array_mut};
use crate::config::{CConfig, grant};
use crate::handle::Handle;
use crate::last_error::{attempt, produce};
use crate::status::Status;
use crate::unwinding::{self, call_host};

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_region_new(size: usize, region: Out<Box<Region>>) -> Status {
    produce(region, || Region::new(size).map(Box::new))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_region_at(offset: u32, size: usize, region: Out<Box<Region>>) -> Status {
    produce(region, || Region::at(offset, size).map(Box::new))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_region_free(_: Option<Box<Region>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_region_offset(region: &Region) -> u32 {
    region.offset()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_region_size(region: &Region) -> usize {
    region.size()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_region_view(region: &Region) -> *mut u8 {
    region.as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_region_locate(region: &Region, pointer: u64, size: usize, index: Out<usize>) -> Status {
    let found = region.locate(pointer).filter(|index| size <= region.size() - index);
    produce(index, || found.ok_or(Error::BadRange { address: pointer, length: size, wanted: "shared", about: "" }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_region_read(region: &Region, index: usize, bytes: *mut u8, size: usize) -> Status {
    // SAFETY: `sfi.h` has the caller give room for `size` bytes. A size past the region's is refused before it is used.
    attempt(|| region.read(index, unsafe { array_mut(bytes, size.min(region.size() + 1)) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_region_write(
    region: &Region,
    index: usize,
    bytes: *const u8,
    size: usize,
) -> Status {
    // SAFETY: `sfi.h` has the caller give `size` bytes. A size past the region's is refused before it is used.
    attempt(|| region.write(index, unsafe { array(bytes, size.min(region.size() + 1)) }?))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_share(config: &mut CConfig, region: &Region, writable: bool) {
    config.config.share(region, grant(writable));
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_share(
    domain: Handle,
    region: &Region,
    writable: bool,
    address: Option<Out<u64>>,
) -> Status {
    attempt(|| {
        let mapped = domain.enter()?.share(region, grant(writable))?;
        address.map(|address| address.write(mapped));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_unshare(domain: Handle, region: &Region) -> Status {
    attempt(|| domain.enter()?.unshare(region))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_lend(
    domain: Handle,
    region: &Region,
    start: usize,
    size: usize,
    writable: bool,
    body: extern "C" fn(Handle, Data, u64) -> Status,
    data: Data,
) -> Status {
    let (mut status, bytes) = (Status::OK, start..start.saturating_add(size));
    let call =
        |guest: &mut Guest, address| status = SharedDomain::lend(guest, || call_host!(body(domain, data, address)));
    match attempt(|| domain.enter()?.lend(region, bytes, grant(writable), call)) {
        Status::OK => {
            unwinding::resume();
            status
        }
        failure => failure,
    }
}
