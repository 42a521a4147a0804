//! `sfi_pool` and `sfi_lease`.

use sfi_loader::{Lease, Module, Pool};

use crate::arguments::{Out, array};
use crate::config::CConfig;
use crate::domain::start;
use crate::handle::Handle;
use crate::last_error::produce;
use crate::status::Status;

pub struct CPool(Pool, CConfig);

#[unsafe(no_mangle)]
pub extern "C" fn sfi_pool_new(limit: usize, config: Option<&CConfig>) -> Box<CPool> {
    Box::new(CPool(Pool::new(limit), config.cloned().unwrap_or_default()))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_pool_new_exclusive(limit: usize, config: Option<&CConfig>) -> Box<CPool> {
    Box::new(CPool(Pool::exclusive(limit), config.cloned().unwrap_or_default()))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_pool_free(_: Option<Box<CPool>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sfi_pool_get(
    pool: &CPool,
    module: &Module,
    origin: *const u8,
    size: usize,
    lease: Out<Box<Lease>>,
) -> Status {
    // SAFETY: `sfi.h` has the caller give `size` bytes.
    let origin = unsafe { array(origin, size) };
    produce(lease, || pool.0.get_with(module, origin?, || start(module, &pool.1)).map(Box::new))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfi_pool_evict(pool: &CPool, module: &Module, origin: *const u8, size: usize) -> bool {
    // SAFETY: `sfi.h` has the caller give `size` bytes.
    unsafe { array(origin, size) }.is_ok_and(|origin| pool.0.evict(module, origin))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_pool_len(pool: &CPool) -> usize {
    pool.0.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_lease_domain(lease: &Lease) -> Handle {
    Handle::of(lease)
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_lease_free(_: Option<Box<Lease>>) {}
