//! Runs verified modules in fault domains, inside the calling process.
//!
//! ```no_run
//! use sfi_loader::{Config, Domain, Module};
//!
//! let module = Module::open("z.sfi")?;
//! let mut domain = Domain::new(&module, &Config::new())?;
//! let text = domain.allocate(5)?;
//! domain.memory_mut().write(text, b"hello")?;
//! let crc = domain.call(module.function("crc32")?, [0, text, 5])?;
//! # Ok::<(), sfi_loader::Error>(())
//! ```
//!
//! This crate has configurations, resets, pools and profiles, and gathers the rest from those below it. Each of those
//! uses only the ones before it:
//!
//! | crate | job |
//! |---|---|
//! | `sfi-os` | living in the host's process: its forks, descriptors, stacks and signal handlers |
//! | `sfi-module` | a verified module, errors and faults |
//! | `sfi-memory` | a domain's address space, checked views of it, and shared regions |
//! | `sfi-core` | gates, calls in and out, faults, time limits and threads |
//! | `sfi-linux` | the arbiter, which serves system calls |
//! | `sfi-debug` | backtraces, gdb and perf, with the feature `debug` |
//! | `sfi-guest` | the jump table, wrappers, links, and sharing a domain between threads |
//! | `sfi-marshal` | pointers in calls, from another domain or from Python |
//!
//! `docs/hosts.md` is the manual, and `docs/security.md` argues that a module cannot leave.
//!
//! A [`Guest`] cannot leave its thread during a call:
//!
//! ```compile_fail,E0277
//! sfi_loader::HostFunction::new(|guest, [pointer, ..]| {
//!     std::thread::scope(|scope| drop(scope.spawn(|| guest.remove_callback(pointer))));
//!     Ok(0)
//! });
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::disallowed_types)]

mod config;
mod domain;
mod pool;
mod profile;

pub use config::{Config, Verdict};
pub use domain::{Domain, Ending, deadline_after};
pub use pool::{Lease, Pool};
pub use profile::save_profile;
pub use sfi_core::arch::registers::{Arguments, Results};
pub use sfi_core::host::suspension::coroutine;
pub use sfi_core::signals::{claim_signals, interrupt, keep_signals};
pub use sfi_core::threads::canceller::Canceller;
pub use sfi_guest::{
    Crossing, Entered, Entries, Entry, Guest, HostFunction, LentCrossing, Module, SharedDomain, Signature, Wrapper,
};
pub use sfi_linux::Trace;
#[doc(hidden)]
pub use sfi_marshal::{self as marshal, twins};
pub use sfi_marshal::{Description, Operator, Scratch};
pub use sfi_memory::{Grant, Memory, Pinned, Region};
#[doc(hidden)]
pub use sfi_memory::{Pager, Volatile};
pub use sfi_module::{Access, Error, Fault, FaultKind, Frame, Function, HostError, LoadedModule};
#[doc(hidden)]
pub use sfi_os::sync;
pub use sfi_os::syscall::Syscall;
pub use sfi_verifier::{Kind, Protect, Rejection};
