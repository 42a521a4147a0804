//! Finds a library by its name, and knows those of glibc.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// Their shared forms work only with the dynamic linker, so a module always takes the archives.
/// Each has the number that its `DT_SONAME` ends in.
const GLIBC_LIBRARIES: [(&str, u8); 10] = [
    ("c", 6),
    ("m", 6),
    ("mvec", 1),
    ("dl", 2),
    ("rt", 1),
    ("pthread", 0),
    ("util", 1),
    ("anl", 1),
    ("resolv", 2),
    ("BrokenLocale", 1),
];

/// Where to find what a linker script names.
#[derive(Default)]
pub struct SearchPath {
    pub directories: Vec<PathBuf>,
    /// The folder that the compiler takes for the root, with no symbolic links in its name.
    pub sysroot: Option<PathBuf>,
}

impl SearchPath {
    /// As in GNU ld, absolute names start from the sysroot only in a script that is inside it.
    pub(super) fn sysroot_of(&self, script: &Path) -> Option<&Path> {
        self.sysroot.as_deref().filter(|sysroot| script.canonicalize().is_ok_and(|it| it.starts_with(sysroot)))
    }
}

/// What `-l` calls the archive or shared object with this file name.
pub fn short_name(file: &str) -> Option<&str> {
    let name = file.strip_prefix("lib")?;
    name.strip_suffix(".a").or(name.split_once(".so").map(|(stem, _)| stem))
}

/// What `-l` calls the part of glibc that has this `DT_SONAME`.
pub fn part_of_glibc(soname: &[u8]) -> Option<&'static str> {
    let mut names = GLIBC_LIBRARIES.into_iter().map(|(name, _)| name);
    names.find(|name| glibc_soname(name).is_some_and(|it| it.as_bytes() == soname))
}

/// The `DT_SONAME` of the part of glibc that `-lname` usually means.
pub fn glibc_soname(name: &str) -> Option<String> {
    let (_, number) = GLIBC_LIBRARIES.into_iter().find(|&(part, _)| part == name)?;
    Some(format!("lib{name}.so.{number}"))
}

/// Whether `-lname` usually means a part of glibc.
pub fn is_named_like_glibc(name: &str) -> bool {
    glibc_soname(name).is_some()
}

pub fn find(name: &Path, directories: &[PathBuf]) -> Option<PathBuf> {
    directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

/// What `-lname` and `-l:name` mean: the archive, wherever it is in the path, and otherwise the shared object.
pub fn find_library(name: &str, directories: &[PathBuf]) -> Result<PathBuf> {
    let file = name.strip_prefix(':').map_or_else(|| format!("lib{name}.a"), String::from);
    match (find(file.as_ref(), directories), find(format!("lib{name}.so").as_ref(), directories)) {
        (Some(archive), _) => Ok(archive),
        (None, Some(shared_object)) if !is_named_like_glibc(name) => Ok(shared_object),
        (None, Some(shared_object)) => bail!(
            "cannot find -l{name}: there is {}, but no static {file}; install the package that has it",
            shared_object.display()
        ),
        (None, None) => bail!(
            "cannot find -l{name}: no {file}{} in the library path; install its development package, or name its folder with -L",
            if name.starts_with(':') { String::new() } else { format!(" or lib{name}.so") }
        ),
    }
}
