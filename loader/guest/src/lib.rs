//! A domain as its hosts see it: what its jump table leads to, and using it from several threads.
//!
//! The core asks two things of this crate. Only one host thread at a time may use an instance, which [`SharedDomain`]
//! sees to for hosts with no borrow checker. And each entry of a jump table must stay alive while a call may be in it.
//!
//! | module | job |
//! |---|---|
//! | `module`, `guest`, `regions` | the methods that a host has on a module and on a domain |
//! | `function` | what an entry can lead to |
//! | `wrappers`, `lent` | the host's code round an entry or a system call |
//! | `thread_slots`, `shared` | sharing a domain between the host's threads |
//! | `signature`, `link` | entries that lead to another domain |
//! | `table` | the jump table itself |

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
mod function;
#[allow(unsafe_code)]
mod guest;
#[allow(unsafe_code)]
mod lent;
#[allow(unsafe_code)]
mod link;
#[allow(unsafe_code)]
mod module;
mod regions;
#[allow(unsafe_code)]
mod shared;
mod signature;
#[allow(unsafe_code)]
mod table;
#[allow(unsafe_code)]
mod thread_slots;
#[allow(unsafe_code)]
mod wrappers;

pub use function::HostFunction;
pub use guest::{Guest, guest_of, guest_of_mut};
pub use lent::LentCrossing;
pub use module::{DEBUGGER, Module};
pub use shared::{Entered, Lifecycle, SharedDomain};
pub use signature::Signature;
pub use table::{Table, empty_table, fill_table, has_wrappers, reaches_host};
pub use wrappers::{Crossing, Entries, Entry, Layer, Wrapper};
