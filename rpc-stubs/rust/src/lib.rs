//! What the Rust stubs of `sfi-stubs` run on. `docs/stubs.md` is the manual.
//!
//! | module | job |
//! |---|---|
//! | `value`, `tainted`, `pointer` | what crosses, and how little can be done with what comes out |
//! | `library`, `sandbox` | a library's life, and its memory and callbacks |
//! | `links` | calls from other domains, and shared memory |
//! | `frame`, `argument` | registers and stack, and the copies behind pointer arguments |
//! | `count`, `errors` | the arithmetic of lengths, and naming what has failed |
//! | `machine`, `native` | where a library runs: a domain, or with `--backend none` this program |

#![deny(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod argument;
mod count;
mod errors;
mod frame;
mod library;
mod links;
mod machine;
#[allow(unsafe_code)]
mod native;
mod pointer;
mod sandbox;
mod tainted;
mod value;

use errors::{invalid, refused};

pub use argument::{Input, Lent, Output};
pub use count::Count;
pub use errors::about;
pub use frame::{Incoming, Passed};
pub use library::{Builder, Callback, Interface, Library, Owned};
pub use native::Linked;
pub use pointer::{Bits, Field, Ptr};
pub use sandbox::{Sandbox, Target};
#[doc(hidden)]
pub use sfi_loader::Operator;
pub use sfi_loader::{
    Config, Crossing, Entries, Entry, Error, Grant, HostError, HostFunction, Module, Pool, Region, Wrapper,
    save_profile,
};
pub use tainted::Tainted;
pub use value::{Give, LongDouble, Record, Value};

pub type Result<T, E = Error> = std::result::Result<T, E>;
