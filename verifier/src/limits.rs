//! How large a module may be. Time and memory below these limits are linear in the file's size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::layout::{FIRST_IMPORT_GATE, GATE_COUNT};

pub const MAX_FILE_SIZE: u64 = 1 << 30;
pub const MAX_PROGRAM_HEADERS: usize = 1 << 12;
pub const MAX_SECTIONS: usize = 1 << 15;
pub const MAX_SYMBOLS: usize = 1 << 22;
pub const MAX_EXPORTS: usize = 1 << 20;
pub const MAX_IMPORTS: usize = (GATE_COUNT - FIRST_IMPORT_GATE) as usize;

/// Verification stops at this many violations.
pub const MAX_VIOLATIONS: usize = 1000;

/// A violation quotes at most this many bytes of a name.
pub const MAX_QUOTED_NAME: usize = 512;

/// Reads a file for [`verify`](crate::verify), stopping early if it is not ELF or is too large.
pub fn read_module(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > MAX_FILE_SIZE {
        let cause = format!("larger than the limit of {MAX_FILE_SIZE} bytes");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    // A pipe or a device has no size and may have no end.
    let magic = object::elf::ELFMAG;
    let mut bytes = Vec::with_capacity(size as usize);
    (&file).take(magic.len() as u64).read_to_end(&mut bytes)?;
    if bytes == magic {
        file.take(MAX_FILE_SIZE).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}
