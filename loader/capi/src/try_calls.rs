//! The `sfi_try_` functions. Each takes what its namesake takes, and returns the failure itself.
//!
//! A goroutine, or a task of Node's, may be on another thread by its next call into C. So the thread's last failure
//! is picked up here, before the call returns.

use std::ffi::{c_char, c_int, c_uint};

use sfi_loader::{
    Arguments, Canceller, Description, Function, Lease, Module, Pinned, Region, Results, SharedDomain, Wrapper,
};

use crate::arguments::{Data, Out, Release, Text};
use crate::config::CConfig;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::last_error::{outcome, set_last};
use crate::pool::CPool;
use crate::status::Status;
use crate::target::{CFunction, CSignature, Target};
use crate::wrapper::{CCrossing, CWrapper};

macro_rules! returning_errors {
    ($($name:ident = $module:ident::$namesake:ident($($parameter:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> Outcome {
            // SAFETY: `sfi.h` asks of this function's caller all that it asks of the namesake's.
            outcome(unsafe { crate::$module::$namesake($($parameter),*) })
        }
    )*};
}

returning_errors! {
    sfi_try_config_timeout = config::sfi_config_timeout(this: &mut CConfig, seconds: f64);
    sfi_try_config_env = config::sfi_config_env(this: &mut CConfig, name: Text, value: Text);
    sfi_try_config_descriptor = config::sfi_config_descriptor(this: &mut CConfig, number: c_uint, host: c_int);
    sfi_try_config_directory = config::sfi_config_directory(this: &mut CConfig, path: Text, writable: bool);
    sfi_try_config_file = config::sfi_config_file(this: &mut CConfig, path: Text, writable: bool);
    sfi_try_config_directory_as = config::sfi_config_directory_as(
        this: &mut CConfig, path: Text, name: Text, writable: bool
    );
    sfi_try_config_file_as = config::sfi_config_file_as(this: &mut CConfig, path: Text, name: Text, writable: bool);
    sfi_try_config_system = config::sfi_config_system(this: &mut CConfig);
    sfi_try_domain_new = domain::sfi_domain_new(module: &Module, config: Option<&CConfig>, domain: Out<Handle>);
    sfi_try_domain_free = domain::sfi_domain_free(domain: Handle);
    sfi_try_domain_close = domain::sfi_domain_close(domain: &SharedDomain);
    sfi_try_domain_reset = domain::sfi_domain_reset(domain: &SharedDomain);
    sfi_try_abandon = domain::sfi_abandon(domain: &SharedDomain);
    sfi_try_run = domain::sfi_run(module: &Module, config: Option<&CConfig>, exit_status: Out<c_int>);
    sfi_try_call = domain::sfi_call(
        domain: &SharedDomain, function: &Function, arguments: *const u64, count: usize, result: Option<Out<u64>>
    );
    sfi_try_call_with = domain::sfi_call_with(
        domain: &SharedDomain, function: &Function, arguments: &Arguments, stack: *const u8, stack_size: usize, x87_count: usize, results: Out<Results>
    );
    sfi_try_base = domain::sfi_base(domain: &SharedDomain, address: Out<u64>);
    sfi_try_thread_count = domain::sfi_thread_count(domain: &SharedDomain, count: Out<usize>);
    sfi_try_variable = domain::sfi_variable(domain: &SharedDomain, name: Text, address: Out<u64>);
    sfi_try_allocate = domain::sfi_allocate(domain: &SharedDomain, size: usize, address: Out<u64>);
    sfi_try_free = domain::sfi_free(domain: &SharedDomain, address: u64);
    sfi_try_set_deadline = domain::sfi_set_deadline(domain: &SharedDomain, seconds: f64);
    sfi_try_refusals = domain::sfi_refusals(domain: &SharedDomain, text: *mut u8, size: usize);
    sfi_try_add_file = domain::sfi_add_file(domain: &SharedDomain, name: Text, host: c_int, number: Option<Out<c_int>>);
    sfi_try_add_bytes = domain::sfi_add_bytes(
        domain: &SharedDomain, name: Text, bytes: *const u8, size: usize, number: Option<Out<c_int>>
    );
    sfi_try_remove_file = domain::sfi_remove_file(domain: &SharedDomain, name: Text);
    sfi_try_flush = domain::sfi_flush(domain: &SharedDomain);
    sfi_try_save_profile = domain::sfi_save_profile(domain: &SharedDomain, path: Text);
    sfi_try_canceller_new = domain::sfi_canceller_new(domain: &SharedDomain, canceller: Out<Box<Canceller>>);
    sfi_try_claim_signals = domain::sfi_claim_signals();
    sfi_try_read = memory::sfi_read(domain: &SharedDomain, address: u64, bytes: *mut u8, size: usize);
    sfi_try_write = memory::sfi_write(domain: &SharedDomain, address: u64, bytes: *const u8, size: usize);
    sfi_try_allocate_copy = memory::sfi_allocate_copy(
        domain: &SharedDomain, bytes: *const u8, size: usize, out: Out<u64>
    );
    sfi_try_view = memory::sfi_view(
        domain: &SharedDomain, address: u64, size: usize, writable: bool, out: Out<*mut u8>
    );
    sfi_try_view_string = memory::sfi_view_string(
        domain: &SharedDomain, address: u64, limit: usize, out: Out<*const c_char>
    );
    sfi_try_pin = memory::sfi_pin(
        domain: &SharedDomain, address: u64, size: usize, pin: Out<Box<Pinned>>, view: Out<*mut u8>
    );
    sfi_try_module_open = module::sfi_module_open(path: Text, weakest: c_uint, module: Out<Box<Module>>);
    sfi_try_module_from_bytes = module::sfi_module_from_bytes(
        name: Text, bytes: *const u8, size: usize, weakest: c_uint, module: Out<Box<Module>>
    );
    sfi_try_module_function = module::sfi_module_function(module: &Module, name: Text, function: Out<Function>);
    sfi_try_module_function_at = module::sfi_module_function_at(
        module: &Module, pointer: u64, function: Out<Function>
    );
    sfi_try_pool_get = pool::sfi_pool_get(
        pool: &CPool, module: &Module, origin: *const u8, size: usize, lease: Out<Box<Lease>>
    );
    sfi_try_region_new = region::sfi_region_new(size: usize, region: Out<Box<Region>>);
    sfi_try_region_at = region::sfi_region_at(offset: u32, size: usize, region: Out<Box<Region>>);
    sfi_try_region_locate = region::sfi_region_locate(region: &Region, pointer: u64, size: usize, index: Out<usize>);
    sfi_try_region_read = region::sfi_region_read(region: &Region, index: usize, bytes: *mut u8, size: usize);
    sfi_try_region_write = region::sfi_region_write(region: &Region, index: usize, bytes: *const u8, size: usize);
    sfi_try_share = region::sfi_share(domain: Handle, region: &Region, writable: bool, address: Option<Out<u64>>);
    sfi_try_unshare = region::sfi_unshare(domain: Handle, region: &Region);
    sfi_try_target_link = target::sfi_target_link(
        callee: Handle, function: &Function, signature: Option<&CSignature>, target: Out<Box<Target>>
    );
    sfi_try_target_with_constant = target::sfi_target_with_constant(target: &mut Target, value: u64);
    sfi_try_description_parse = target::sfi_description_parse(
        text: *const u8, size: usize, made: Out<Box<Description>>
    );
    sfi_try_description_link = target::sfi_description_link(
        description: &Description, callee: Handle, name: Text, target: Out<Box<Target>>
    );
    sfi_try_description_link_all = config::sfi_description_link_all(
        description: &Description, callee: Handle, caller: &Module, config: &mut CConfig
    );
    sfi_try_rebind = target::sfi_rebind(domain: Handle, name: Text, target: &Target);
    sfi_try_add_target = target::sfi_add_target(domain: Handle, target: &Target, pointer: Out<u64>);
    sfi_try_add_callback = target::sfi_add_callback(
        domain: Handle, function: CFunction, data: Data, pointer: Out<u64>
    );
    sfi_try_remove_callback = target::sfi_remove_callback(domain: Handle, pointer: u64);
    sfi_try_crossing_proceed = wrapper::sfi_crossing_proceed(crossing: &mut CCrossing);
    sfi_try_crossing_redirect = wrapper::sfi_crossing_redirect(crossing: &mut CCrossing, target: &Target);
    sfi_try_crossing_answer = wrapper::sfi_crossing_answer(crossing: &mut CCrossing, value: u64);
    sfi_try_crossing_refuse = wrapper::sfi_crossing_refuse(crossing: &mut CCrossing, errno: c_int);
    sfi_try_config_wrap = config::sfi_config_wrap(
        config: &mut CConfig, kind: c_uint, name: Text, function: CWrapper, data: Data
    );
    sfi_try_wrap = wrapper::sfi_wrap(
        domain: Handle, kind: c_uint, name: Text, function: CWrapper, data: Data, made: Option<Out<Box<Wrapper>>>
    );
    sfi_try_wrap_owning = wrapper::sfi_wrap_owning(
        domain: Handle, kind: c_uint, name: Text, function: CWrapper, data: Data, release: Release,
        made: Option<Out<Box<Wrapper>>>
    );
    sfi_try_unwrap = wrapper::sfi_unwrap(domain: Handle, wrapper: &Wrapper);
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_try_lend(
    domain: Handle,
    region: &Region,
    start: usize,
    size: usize,
    writable: bool,
    body: extern "C" fn(Handle, Data, u64) -> Status,
    data: Data,
) -> Outcome {
    // The status may be the body's own, which no failure from before this call explains.
    set_last(None);
    outcome(crate::region::sfi_lend(domain, region, start, size, writable, body, data))
}
