//! What the build tools refuse at once, so that no input costs much more than its size.

use anyhow::{Context, Result, ensure};

pub const FILE_SIZE: u64 = 4 << 30;
pub const SECTIONS: usize = 4 << 20;
pub const SYMBOLS: usize = 16 << 20;
pub const ALIGNMENT: u64 = 2 << 20;

/// The code in one object. A module's code cannot be larger either.
pub const CODE_SIZE: u64 = sfi_verifier::layout::MAP_DISTANCE as u64;

/// A shared object in memory. A module cannot be larger either.
pub const IMAGE_SIZE: u64 = (sfi_verifier::layout::IMAGE_LIMIT - sfi_verifier::layout::IMAGE_START) as u64;

/// The shared objects in one link.
pub const LIBRARIES: usize = 1024;

/// The linker scripts that one input may lead to.
pub const SCRIPTS: usize = 16;

pub fn check_code_size(size: u64) -> Result<()> {
    ensure!(size <= CODE_SIZE, "more than {} MiB of code", CODE_SIZE >> 20);
    Ok(())
}

/// A number of bytes that may still be used.
pub struct Budget {
    left: u64,
    cause: &'static str,
}

impl Budget {
    /// Sections that overlap could have the same bytes copied any number of times.
    pub fn for_sections(file_size: usize) -> Self {
        Self { left: file_size as u64, cause: "its sections overlap" }
    }

    /// Compressed sections, names that overlap and padding all grow on the way out.
    pub fn for_expansion(file_size: usize) -> Self {
        Self {
            left: (file_size as u64 * 64).max(64 << 20),
            cause: "it expands to more than 64 times its size and more than 64 MiB",
        }
    }

    /// A thin archive may name one file any number of times.
    pub fn for_members() -> Self {
        Self { left: FILE_SIZE, cause: "its members come to more than 4 GiB" }
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.left = self.left.checked_sub(bytes).context(self.cause)?;
        Ok(())
    }
}
