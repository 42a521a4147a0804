//! Lists the shared objects that `--plugin` names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::read::input::File;
use crate::read::shared_object;

/// The file itself, or those in the folder and below it, in order of name. Adds to `consulted` all that it looks at.
pub fn read(path: &Path, consulted: &mut Vec<PathBuf>) -> Result<Vec<File>> {
    if !path.is_dir() {
        let file = File::read(path)?;
        ensure!(is_library(&file), "{}: not a shared library, as a plugin must be", path.display());
        return Ok(vec![file]);
    }
    let mut files = Vec::new();
    walk(path, &mut files, consulted)?;
    ensure!(!files.is_empty(), "{}: the folder has no shared library for --plugin", path.display());
    Ok(files)
}

fn is_library(file: &File) -> bool {
    shared_object::original(&file.bytes).is_some_and(|bytes| !shared_object::is_program(bytes))
}

fn walk(folder: &Path, files: &mut Vec<File>, consulted: &mut Vec<PathBuf>) -> Result<()> {
    consulted.push(folder.into());
    let entries = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| folder.display().to_string())?;
    paths.sort();
    for path in paths {
        // A link to a folder might lead in a circle.
        if path.is_dir() && !path.is_symlink() {
            walk(&path, files, consulted)?;
        } else if path.is_file() && starts_as_elf(&path) {
            files.extend(Some(File::read(&path)?).filter(is_library));
        }
    }
    Ok(())
}

fn starts_as_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
    read.is_ok() && magic == object::elf::ELFMAG
}
