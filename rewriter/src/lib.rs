//! Confines existing x86-64 objects to a fault domain, and links them into modules.
//!
//! Nothing here is trusted: a mistake gives a module that the verifier rejects, or one that computes
//! the wrong thing, but never one that escapes.
//!
//! Each module uses only those above it in this table. Start with `passes`, which runs the phases.
//!
//! | module | job |
//! |---|---|
//! | `limits`, `policy`, [`output`] | Bounds on input, the user's choices, and how the tools deliver files and errors |
//! | `elf` | An object in memory, which every phase works on |
//! | `x86` | Instructions with symbolic fields, register sets, the runtime's names, and an assembler |
//! | [`read`] | Files, archives and shared objects become objects, and their unwind tables are parsed |
//! | [`provenance`] | Which file an input is: its digest, and the package that owns it |
//! | `lift` | Code becomes a graph of instructions, and each section is judged exact or to be kept |
//! | `analyse` | Live registers, pointers known to be in the domain, and leaf functions |
//! | `guard` | Each instruction gets its guard, and leaves are inlined |
//! | `layout` | Jumps and padding get their sizes, and instructions their offsets |
//! | `write` | The new code goes into the object, and all that refers to code follows it |
//! | `passes`, `files` | Those six phases in order, for one object and for each in a file |
//! | [`link`] | Many objects become a verified module |
#![forbid(unsafe_code)]

mod analyse;
mod elf;
mod files;
mod guard;
mod layout;
mod lift;
mod limits;
pub mod link;
pub mod output;
mod passes;
mod policy;
pub mod provenance;
pub mod read;
mod write;
mod x86;

use std::path::Path;

use anyhow::{Result, bail};

pub use policy::Policy;
use read::input::File;

/// Rewrites an object, an archive or a shared object. `name` is for messages, and for finding the files that it names.
pub fn rewrite(name: &str, bytes: &[u8], policy: Policy) -> Result<Vec<u8>> {
    let file = File::new(Path::new(name).into(), bytes.to_vec().into());
    rewrite_files(&file.expand(&Default::default())?.files, policy)
}

/// Gives an object for an object or a shared object, and one archive for anything else.
pub fn rewrite_files(files: &[File], policy: Policy) -> Result<Vec<u8>> {
    if let Some(file) = files.iter().find(|file| read::shared_object::is_program(&file.bytes)) {
        bail!(
            "{}: an executable, not a relocatable object or a library; give it to sfi-link as it is",
            file.path.display()
        );
    }
    let provenance = provenance::encode(&provenance::identify_afresh(&Vec::from_iter(files)));
    files::rewrite(files, policy, &passes::Surroundings { provenance, ..Default::default() })
}
