//! A verified module, the errors and faults that a host can meet, and why a call ends early.
//!
//! It makes no domain, and runs nothing.

#![forbid(unsafe_code)]
#![deny(clippy::disallowed_types)]

mod address;
mod attachments;
mod error;
mod fault;
mod file;
pub mod halt;
mod load;
mod module;

pub use address::{DomainAddress, HostAddress, Offset};
pub use attachments::Attachments;
pub use error::{Error, HostError};
pub use fault::{Access, Cause, Fault, FaultKind, Frame, NO_NEW_CODE, Refusals, Symbolizer};
pub use file::Unverified;
pub use load::MOST_ZEROS;
pub use module::{Function, LoadedModule};
