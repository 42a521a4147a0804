//! Calls into a domain whose arguments include pointers, from another domain or from a host.
//!
//! Neither side is believed. Whatever decides a length or an address is first read into the host's memory, once, and
//! then checked and used there. Buffers go straight from one side to the other.
//!
//! A [`Call`] does the copying and no more. Whoever drives it runs the library between its steps, and is its [`Caller`].
//! So a link makes one in a host function, and a proxy keeps one while the program is in a callback.
//! Python has twins in place of copies, so it uses only the frames, lengths and checks that a `Call` does.
//!
//! | module | job |
//! |---|---|
//! | `length`, `names`, `description`, `tables` | what the front end says of each function, and checking that |
//! | `counts` | what its lengths and conditions come to |
//! | `words` | which bytes of the registers and the stack may cross |
//! | `scratch` | room in a domain, for one call or for longer |
//! | `frame` | the registers and the stack of one call |
//! | `context`, `connection` | what lasts between calls: of one object, and of one caller |
//! | `caller` | what a call needs of the side that makes it |
//! | `call` | one call's copies, there and back, and its callbacks |
//! | `serve`, `links` | jump table entries that make such calls for another domain |
//! | `twins` | lasting copies of a host's objects, for pointers that nobody has described |

#![forbid(unsafe_code)]
#![deny(clippy::disallowed_types)]

mod call;
mod caller;
mod connection;
mod context;
mod counts;
pub mod description;
mod frame;
mod length;
mod links;
mod names;
mod scratch;
mod serve;
mod tables;
pub mod twins;
mod words;

pub use call::{Call, Callback, Report, Sides, free_with, objects_of};
pub use caller::{Caller, Reading};
pub use connection::{Connection, SharedConnection};
pub use context::{Context, Copied, SharedContext};
pub use counts::{from_json, require_within, size_of};
pub use frame::{Frame, Place};
pub use length::{Length, Operator};
pub use links::{Description, Imports};
pub use scratch::Scratch;
pub use tables::Tables;
pub use words::{REGISTER_WORDS, Words};
