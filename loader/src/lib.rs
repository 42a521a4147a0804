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
//! | module | job |
//! |---|---|
//! | `module`, `config` | what a domain is made from |
//! | `domain`, `start`, `shared`, `loan`, `pool` | a domain's life, sharing one between threads, and keeping many |
//! | `guest`, `crossing` | calls in |
//! | `table` | calls out: host functions, links to other domains, and wrappers |
//! | `marshal`, `lent` | pointers in calls between domains; a crossing for other languages |
//! | `memory` | the address space, checked views of it, shared regions and snapshots |
//! | `threads` | several threads in one domain |
//! | `arbiter` | system calls |
//! | `host` | the host's threads, coroutines and signals, and time limits |
//! | `sync` | locks that a fork cannot split |
//! | `profile` | saving what an instrumented module has counted |
//! | `report` | what a fault was, and where |
//! | `x86` | the gates' code, floating-point state and `cpuid` |
//!
//! `docs/hosts.md` is the manual, and `docs/security.md` argues that a module cannot leave.

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

mod arbiter;
mod config;
#[allow(unsafe_code)]
mod crossing;
mod domain;
mod error;
mod guest;
#[allow(unsafe_code)]
mod host;
#[allow(unsafe_code)]
mod lent;
#[allow(unsafe_code)]
mod loan;
mod marshal;
mod memory;
mod module;
mod pool;
mod profile;
mod report;
#[allow(unsafe_code)]
mod shared;
mod start;
#[doc(hidden)]
pub mod sync;
mod table;
mod threads;
#[allow(unsafe_code)]
mod x86;

pub use arbiter::{Syscall, Trace, Verdict};
pub use config::{Config, Grant};
pub use domain::Domain;
pub use error::{Error, HostError};
pub use guest::Guest;
pub use host::interrupt::interrupt;
pub use host::signals::{claim_signals, keep_signals};
pub use host::supervision::Canceller;
pub use host::suspension::coroutine;
pub use lent::LentCrossing;
pub use marshal::{Description, Scratch};
pub use memory::{Memory, Pinned, Region};
pub use module::{Function, Module};
pub use pool::{Lease, Pool};
pub use report::{Access, Fault, FaultKind, Frame};
pub use sfi_verifier::{Kind, Protect, Rejection};
pub use shared::{Entered, SharedDomain};
pub use table::{Crossing, Entries, Entry, HostFunction, Signature, Wrapper};
#[doc(hidden)]
pub use x86::inline_call::take_inline_failure;
pub use x86::registers::{Arguments, Results};
