//! A rule that tells Make, Ninja or CMake which files a module was made from.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// Each source also gets an empty rule, so that Make goes on when one has been deleted.
pub fn text(target: &Path, sources: &[PathBuf]) -> Result<Vec<u8>> {
    // A pipe has no date to compare.
    let files = sources.iter().filter(|source| source.is_file() || source.is_dir());
    let names = files.map(|file| escape(file)).collect::<Result<BTreeSet<_>>>()?;
    // To Make, these mean an assignment or a pattern, except well inside a list of prerequisites.
    let (odd, ordinary): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.contains(&b'=') || name.contains(&b'%'));
    let mut text = escape(target)?;
    text.push(b':');
    for name in ordinary.iter().chain(&odd) {
        text.extend([b" \\\n  ", &name[..]].concat());
    }
    text.push(b'\n');
    for name in ordinary {
        text.extend([b"\n", &name[..], b":\n"].concat());
    }
    Ok(text)
}

fn escape(path: &Path) -> Result<Vec<u8>> {
    let name = path.as_os_str().as_bytes();
    // Make would take these for its own syntax, and no escape for them suits Ninja too.
    let is_plain = !name.iter().any(|byte| b"\n\r\t;|\\".contains(byte));
    ensure!(is_plain, "{}: a depfile cannot name a path with a line break, a tab, `;`, `|` or `\\`", path.display());
    let escaped = name.iter().flat_map(|byte| match byte {
        b' ' | b'#' | b':' => vec![b'\\', *byte],
        b'$' => b"$$".into(),
        _ => vec![*byte],
    });
    Ok(escaped.collect())
}
