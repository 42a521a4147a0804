//! Compiles and rewrites the C files that a link adds to a module, when one first needs them.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::cache::Cache;
use super::toolchain::{GCC, run};
use crate::elf::text;
use crate::files;
use crate::output::scratch::Folder;
use crate::policy::Policy;
use crate::read::input::File;

pub const IRELATIVE: &str = include_str!("irelative.h");

/// Returns where the cache has the rewritten object, whose file name is `name`.
pub fn cached_object(name: &str, source: String, policy: Policy, cache: &Cache) -> Result<PathBuf> {
    let source = File::new(name.into(), source.into());
    let make = || files::rewrite(&[compile(&source)?], policy, &Default::default());
    // Another C library's headers may have made it call functions that this one lacks.
    cache.get_or_make(&source, "", policy, &cache.toolchain, make)
}

fn compile(source: &File) -> Result<File> {
    let folder = Folder::new()?;
    let name = source.path.with_extension("c");
    folder.write(&name, &source.bytes)?;
    let output = run(folder.command("cc").args(["-c", "-O2", "-fPIE"]).arg(&name), GCC)?;
    ensure!(output.status.success(), "cannot compile {}: {}", name.display(), text(&output.stderr));
    File::read(&folder.path().join(&source.path))
}
