//! Calls into a domain whose arguments include pointers, from another domain or from a host.
//!
//! Both sides are distrusted. Whatever decides a length or an address is first read into the host's
//! memory, once, and then checked and used there. Buffers go straight from one domain to the other.
//!
//! | module | job |
//! |---|---|
//! | `description` | what `sfi-stubs` says of each function |
//! | `call`, `structs`, `serve` | one call's copies, there and back |
//! | `connection` | what lasts between calls: handles, twins, and copies of results |
//! | `length` | the arithmetic of lengths |
//! | `scratch` | room in a domain for one call |
//! | `links` | making jump table entries from a description |
//! | `twins` | lasting copies of a host's objects, for pointers that nobody has described |

#![forbid(unsafe_code)]
#![deny(clippy::disallowed_types)]

mod call;
mod connection;
mod description;
mod length;
mod links;
mod scratch;
mod serve;
mod structs;
pub mod twins;

pub use length::{Length, Operator};
pub use links::{Description, Imports};
pub use scratch::Scratch;
