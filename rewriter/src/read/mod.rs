//! The first phase: from files to an object in memory, with what its tables say of its code.

pub(crate) mod frames;
pub mod input;
pub(crate) mod needs;
pub(crate) mod prune;
pub(crate) mod shared_object;
pub(crate) mod stamp;

use anyhow::{Result, ensure};
use object::LittleEndian as LE;

use crate::elf::Object;

use shared_object::{SharedObject, is_shared_object};

const GO_SECTION: &[u8] = b".go.buildinfo";

/// Reads a relocatable or a shared object.
pub(crate) fn any_object(bytes: &[u8]) -> Result<Object<'_>> {
    const GO: &str = "built by Go, whose runtime needs its code to stay where the compiler put it";
    if is_shared_object(bytes) {
        let file = SharedObject::parse(bytes)?;
        ensure!(file.sections().section_by_name(LE, GO_SECTION).is_none(), GO);
        return shared_object::read(&file);
    }
    let object = Object::read(bytes)?;
    ensure!(object.section_named(GO_SECTION).is_none(), GO);
    Ok(object)
}
