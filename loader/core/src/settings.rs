//! What the host chooses of a domain, as far as the core is concerned.

use std::sync::Arc;
use std::time::Duration;

use sfi_memory::{MapOptions, STACK_SIZE};
use sfi_module::{HostError, LoadedModule};
use sfi_verifier::layout::DOMAIN_SIZE;

pub type Poll = dyn Fn() -> Result<(), HostError> + Send + Sync;

/// The `Config` of `sfi-loader` sets these, and says what each means.
#[derive(Clone)]
pub struct Settings {
    /// Already escaped.
    pub name: Option<String>,
    pub thread_limit: usize,
    pub memory_limit: Option<u64>,
    pub mapping_limit: usize,
    pub timeout: Option<Duration>,
    pub block_signals: bool,
    pub trusts_signal_handlers: bool,
    pub at_address_zero: bool,
    pub poll: Option<Arc<Poll>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            thread_limit: 256,
            memory_limit: None,
            mapping_limit: 1024,
            timeout: None,
            block_signals: false,
            trusts_signal_handlers: false,
            at_address_zero: false,
            poll: None,
        }
    }
}

impl Settings {
    pub(crate) fn map_options(&self, module: &LoadedModule) -> MapOptions {
        let stacks = if module.image().has_threads() { self.thread_limit as u64 } else { 0 };
        let usual_limit = stacks.saturating_mul(STACK_SIZE.into()).saturating_add(1 << 30).min(DOMAIN_SIZE);
        MapOptions {
            name: self.name.as_deref().unwrap_or(module.name()).into(),
            memory_limit: self.memory_limit.unwrap_or(usual_limit),
            mapping_limit: self.mapping_limit,
            at_address_zero: self.at_address_zero,
        }
    }
}
