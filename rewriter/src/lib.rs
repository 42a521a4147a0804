//! Confines existing x86-64 objects to a fault domain, and links them into modules.
//!
//! Nothing here is trusted: a mistake gives a module that the verifier rejects, or one that computes
//! the wrong thing, but never one that escapes.
//!
//! | layer | modules |
//! |---|---|
//! | files | [`input`] tells objects from archives and scripts, `elf` reads and writes objects, `shared` makes one of a shared object |
//! | one object | `passes` lists the steps in order, and `split` and `roots` let the linker drop functions |
//! | analysis | `lift`, `liveness`, `anchors` |
//! | new code | `guard`, `assembler`, and `inline` with what a link knows of `callees` |
//! | what refers to code | `relink`, `kept`, `exact`, `unwind`, `debug` |
//! | many objects | [`link`] |
#![forbid(unsafe_code)]

mod anchors;
mod assembler;
mod callees;
mod debug;
mod elf;
mod exact;
mod guard;
mod inline;
pub mod input;
mod kept;
mod late_fields;
mod lift;
mod limits;
pub mod link;
mod liveness;
mod needs;
mod offsets;
mod operation;
pub mod output;
mod passes;
mod policy;
mod prune;
mod registers;
mod relink;
mod report;
mod roots;
mod runtime;
mod shared;
mod split;
mod unwind;

use std::path::Path;

pub use policy::Policy;

/// Rewrites an object, an archive or a shared object. `name` is for messages, and for finding the files that it names.
pub fn rewrite(name: &str, bytes: &[u8], policy: Policy) -> anyhow::Result<Vec<u8>> {
    let file = input::File { path: Path::new(name).into(), bytes: bytes.to_vec() };
    input::rewrite(&file.expand(&[])?.files, policy, &passes::Surroundings::default())
}
