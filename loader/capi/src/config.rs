//! `sfi_config`, with its hooks.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::time::Duration;

use sfi_loader::{Config, Description, Entries, Error, Grant, Memory, Module, Syscall, Verdict};

use crate::arguments::{Data, Text, duplicate};
use crate::handle::Handle;
use crate::last_error::attempt;
use crate::status::Status;
use crate::target::{CFunction, Destination, Target};
use crate::unwinding::{self, call_host};
use crate::wrapper::{CWrapper, entries};

#[derive(Clone, Default)]
pub struct CConfig {
    pub config: Config,
    /// These two are bound when there is a domain, because each is passed its domain's handle.
    pub imports: Vec<(String, Target)>,
    pub wrappers: Vec<(Entries, CWrapper, Data)>,
}

pub fn grant(writable: bool) -> Grant {
    if writable { Grant::Writable } else { Grant::ReadOnly }
}

type Hook = extern "C" fn(Data, &Syscall, &mut &mut Memory, &mut u64) -> c_int;

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_new() -> Box<CConfig> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_clone(this: &CConfig) -> Box<CConfig> {
    Box::new(this.clone())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_free(_: Option<Box<CConfig>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_memory_limit(this: &mut CConfig, bytes: u64) {
    this.config.memory_limit(bytes);
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_mapping_limit(this: &mut CConfig, count: usize) {
    this.config.mapping_limit(count);
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_thread_limit(this: &mut CConfig, count: usize) {
    this.config.thread_limit(count);
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_name(this: &mut CConfig, name: Text) {
    this.config.name(&name.name());
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_poll(this: &mut CConfig, poll: extern "C" fn(Data) -> Status, data: Data) {
    this.config.poll(move || match call_host!(poll(data)) {
        Status::OK => Ok(()),
        status => Err(status.into()),
    });
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_timeout(this: &mut CConfig, seconds: f64) -> Status {
    attempt(|| {
        let limit = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
        let wrong = || Error::Invalid("a time limit is a positive number of seconds".into());
        this.config.timeout(limit.ok_or_else(wrong)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_block_signals(this: &mut CConfig) {
    this.config.block_signals();
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_trust_signal_handlers(this: &mut CConfig) {
    this.config.trust_signal_handlers();
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_at_address_zero(this: &mut CConfig) {
    this.config.at_address_zero();
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_argument(this: &mut CConfig, argument: Text) {
    this.config.argument(argument.bytes());
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_env(this: &mut CConfig, name: Text, value: Text) -> Status {
    attempt(|| this.config.env(name.bytes(), value.bytes()).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_standard_streams(this: &mut CConfig) {
    this.config.standard_streams();
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_descriptor(this: &mut CConfig, number: c_uint, host: c_int) -> Status {
    attempt(|| this.config.descriptor(number, duplicate(host)?).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_directory(this: &mut CConfig, path: Text, writable: bool) -> Status {
    attempt(|| this.config.directory(path.path(), grant(writable)).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_file(this: &mut CConfig, path: Text, writable: bool) -> Status {
    attempt(|| this.config.file(path.path(), grant(writable)).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_directory_as(this: &mut CConfig, path: Text, name: Text, writable: bool) -> Status {
    attempt(|| this.config.directory_as(path.path(), name.path(), grant(writable)).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_file_as(this: &mut CConfig, path: Text, name: Text, writable: bool) -> Status {
    attempt(|| this.config.file_as(path.path(), name.path(), grant(writable)).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_system(this: &mut CConfig) -> Status {
    attempt(|| this.config.system().map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_import(this: &mut CConfig, name: Text, function: CFunction, data: Data) {
    this.imports.push((name.name().into(), Target::host(function, data)));
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_hook(this: &mut CConfig, hook: Hook, data: Data) {
    this.config.hook(move |call, mut memory| {
        let mut value = 0;
        match call_host!(hook(data, call, &mut memory, &mut value)).0 {
            0 => Verdict::Pass,
            1 => Verdict::Refuse(value as c_int),
            2 => Verdict::Answer(value),
            _ => Verdict::Stop("a hook stopped a system call".into()),
        }
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_memory_view(memory: &mut &mut Memory, address: u64, size: usize, writable: bool) -> *mut u8 {
    memory.raw_view(address, size, writable).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_trace(this: &mut CConfig, tracer: extern "C" fn(Data, *const c_char), data: Data) {
    this.config.trace(move |trace| {
        let line = CString::new(trace.to_string()).unwrap_or_default();
        call_host!(tracer(data, line.as_ptr()));
        if unwinding::is_stopped() { Err(Status::HOST_ERROR.into()) } else { Ok(()) }
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn sfi_config_bind(config: &mut CConfig, name: Text, target: &Target) {
    config.imports.push((name.name().into(), target.clone()));
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_description_link_all(
    description: &Description,
    callee: Handle,
    caller: &Module,
    config: &mut CConfig,
) -> Status {
    attempt(|| {
        for name in description.imports_of(caller) {
            let to = Destination::Described(description.clone(), callee.share(), name.into());
            config.imports.push((name.into(), *Target::checked(to, Vec::new())?));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn sfi_config_wrap(
    config: &mut CConfig,
    kind: c_uint,
    name: Text,
    function: CWrapper,
    data: Data,
) -> Status {
    attempt(|| entries(kind, name).map(|entries| config.wrappers.push((entries, function, data))))
}
