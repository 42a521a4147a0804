//! The core.

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
pub mod arch;
#[allow(unsafe_code)]
pub mod call;
#[allow(unsafe_code)]
pub mod context;
mod crossing;
pub mod debugger;
pub mod halt;
#[allow(unsafe_code)]
pub mod host;
mod import_gate;
#[allow(unsafe_code)]
pub mod instance;
pub mod lifecycle;
#[allow(unsafe_code)]
pub mod loan;
pub mod lock;
#[allow(unsafe_code)]
pub mod owned;
pub mod settings;
#[allow(unsafe_code)]
pub mod signals;
mod stop;
#[allow(unsafe_code)]
mod syscall_gate;
pub mod thread_life;
pub mod threads;
