//! `@file`: more arguments, in the syntax of gcc and the GNU binutils.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sfi_rewriter::read::input::File;

const MOST_FILES: usize = 256;

/// Adds each file that it reads to `sources`. As in gcc, a word that names no file stays as it is.
pub fn expand(mut arguments: Vec<OsString>, sources: &mut Vec<PathBuf>) -> Result<Vec<OsString>> {
    let mut expanded = Vec::new();
    arguments.reverse();
    while let Some(word) = arguments.pop() {
        let path = word.as_bytes().strip_prefix(b"@").map(|name| Path::new(OsStr::from_bytes(name)));
        let Some(path) = path.filter(|path| path.exists()) else {
            expanded.push(word);
            continue;
        };
        ensure!(sources.len() < MOST_FILES, "{}: more than {MOST_FILES} @files; does one name itself?", path.display());
        sources.push(path.into());
        let words = split(&File::read(path)?.bytes).with_context(|| path.display().to_string())?;
        arguments.extend(words.into_iter().rev());
    }
    Ok(expanded)
}

/// White space separates words, either kind of quotation mark joins them, and a backslash takes the next byte as it is.
fn split(text: &[u8]) -> Result<Vec<OsString>> {
    ensure!(!text.contains(&0), "not a list of arguments in UTF-8: it has a zero byte");
    let mut bytes = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).iter().copied();
    let (mut words, mut word) = (Vec::new(), Vec::new());
    let mut quote = None;
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => word.push(bytes.next().context("it ends with a backslash")?),
            (b'"' | b'\'', None) => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            (_, None) if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    if let Some(mark) = quote {
        bail!("a {} is never closed", mark as char);
    }
    Ok(words.into_iter().chain([word]).filter(|word| !word.is_empty()).map(OsString::from_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn splits_as_gcc_does() {
        let text = "\u{feff}a.o\r\n\t'b c'.o \"it's\" d\\ é \\\\ '\\''\n";
        assert_eq!(split(text.as_bytes()).unwrap(), ["a.o", "b c.o", "it's", "d é", "\\", "'"]);
    }

    #[test]
    fn refuses_what_is_cut_short_or_not_text() {
        for text in ["'a", "a\"", "a\\", "a\0.\0o\0"] {
            assert!(split(text.as_bytes()).is_err(), "{text}");
        }
    }
}
