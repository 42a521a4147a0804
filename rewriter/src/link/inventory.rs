//! Makes the object that tells a module's owner what it holds.

use std::path::PathBuf;

use anyhow::Result;
use object::elf;

use super::cache::{Cache, stamps};
use crate::elf::{Object, Section};
use crate::policy::Policy;
use crate::provenance::packages::{self, Owners};
use crate::provenance::{encode, trace};
use crate::read::input::File;

/// It is not loaded, so it moves no code, and neither the verifier nor the domain sees it.
const SECTION: &[u8] = b".sfi.inputs";

/// The linker script keeps the section only from an object of this name.
pub const FILE_NAME: &str = "sfi-inputs.o";

pub fn object(files: &[&File], cache: &Cache) -> Result<Vec<u8>> {
    // Neither a cache that cannot be written nor a broken package manager is a reason to fail a link.
    let owners =
        |paths: &[PathBuf]| cached_owners(paths, cache).or_else(|_| packages::owners(paths)).unwrap_or_default();
    let mut object = Object::empty();
    object.add_section(Section::new(SECTION, elf::SectionFlags(0), encode(&trace(files, owners)?)));
    object.write()
}

/// To ask takes as long as a small link.
fn cached_owners(paths: &[PathBuf], cache: &Cache) -> Result<Owners> {
    let key = File::new("packages".into(), stamps(&packages::databases()).as_bytes().to_vec().into());
    let ask = || Ok(serde_json::to_vec(&packages::owners(paths)?)?);
    let stored = cache.get_or_make(&key, "json", Policy::default(), &(paths, std::env::var_os("PATH")), ask)?;
    Ok(serde_json::from_slice(&File::read(&stored)?.bytes)?)
}
