//! The keyword arguments of `sfi.Domain`, once `sfi._domain` has put them in order.

use std::collections::HashMap;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_loader::{Config, Entries};

use crate::errors::raise;
use crate::host::{Described, Held};
use crate::region::{Region, grant};
use crate::{gil, syscall};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    name: Option<String>,
    timeout: Option<f64>,
    memory_limit: Option<u64>,
    mapping_limit: Option<usize>,
    thread_limit: Option<usize>,
    arguments: Vec<Vec<u8>>,
    share: Vec<(Py<Region>, bool)>,
    wrappers: Vec<Py<PyAny>>,
    imports: HashMap<String, Described>,
    standard_streams: bool,
    /// The domain's number for each, and the host's.
    descriptors: Vec<(u32, i32)>,
    /// Each with the domain's name for it, if that is another.
    directories: Vec<(PathBuf, Option<PathBuf>, bool)>,
    files: Vec<(PathBuf, Option<PathBuf>, bool)>,
    system: bool,
    env: Vec<(Vec<u8>, Vec<u8>)>,
    hook: Option<Py<PyAny>>,
    trace: Option<Py<PyAny>>,
    block_signals: bool,
    trust_signal_handlers: bool,
    at_address_zero: bool,
}

pub fn duplicate(py: Python, descriptor: i32) -> PyResult<OwnedFd> {
    let duplicate = py.import("os")?.call_method1("dup", (descriptor,))?.extract()?;
    #[allow(unsafe_code)]
    // SAFETY: the duplicate is new, so it is ours.
    Ok(unsafe { OwnedFd::from_raw_fd(duplicate) })
}

impl Options {
    pub fn into_config(self, py: Python, held: &Held) -> PyResult<Config> {
        let mut config = Config::new();
        config.poll(gil::poll);
        if let Some(seconds) = self.timeout {
            let limit = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
            config.timeout(limit.ok_or_else(|| PyValueError::new_err("`timeout` must be positive"))?);
        }
        if let Some(bytes) = self.memory_limit {
            config.memory_limit(bytes);
        }
        if let Some(count) = self.mapping_limit {
            config.mapping_limit(count);
        }
        if let Some(count) = self.thread_limit {
            config.thread_limit(count);
        }
        if let Some(name) = self.name {
            config.name(&name);
        }
        for argument in self.arguments {
            config.argument(argument);
        }
        for (name, described) in self.imports {
            config.import(name, held.bind(described));
        }
        for (region, writable) in self.share {
            config.share(&region.get().0, grant(writable));
        }
        if self.standard_streams {
            config.standard_streams();
        }
        for (number, host) in self.descriptors {
            config.descriptor(number, duplicate(py, host)?).map_err(raise)?;
        }
        for (path, name, writable) in self.directories {
            let granted = match name {
                Some(name) => config.directory_as(path, name, grant(writable)),
                None => config.directory(path, grant(writable)),
            };
            granted.map_err(raise)?;
        }
        for (path, name, writable) in self.files {
            let granted = match name {
                Some(name) => config.file_as(path, name, grant(writable)),
                None => config.file(path, grant(writable)),
            };
            granted.map_err(raise)?;
        }
        if self.system {
            config.system().map_err(raise)?;
        }
        for (name, value) in self.env {
            config.env(&name, &value).map_err(raise)?;
        }
        if let Some(hook) = self.hook.map(|hook| held.keep(hook)) {
            config.hook(move |call, memory| syscall::ask(&hook, *call, memory));
        }
        if let Some(tracer) = self.trace.map(|tracer| held.keep(tracer)) {
            config.trace(move |trace| tracer.run(|tracer| gil::call(tracer, (trace.to_string(),)).map(drop)));
        }
        for wrapper in self.wrappers {
            config.wrap(Entries::All, held.wrapper(wrapper.bind(py))?);
        }
        if self.block_signals {
            config.block_signals();
        }
        if self.trust_signal_handlers {
            config.trust_signal_handlers();
        }
        if self.at_address_zero {
            config.at_address_zero();
        }
        Ok(config)
    }
}
