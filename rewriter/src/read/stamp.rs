//! The marks that a rewritten object carries.

use anyhow::{Context, Result, ensure};
use sfi_verifier::layout::{FORMAT_VERSION, OLDEST_FORMAT_VERSION};

use crate::elf::{Object, text};
use crate::policy::Policy;

pub const STAMP_SECTION: &[u8] = b".sfi.policy";
pub const ORIGINAL_SECTION: &[u8] = b".sfi.original";
pub const PROVENANCE_SECTION: &[u8] = b".sfi.provenance";

/// The oldest format among the parts of a rewritten object, or None if it is not rewritten. It is an error if that
/// was done some other way.
pub fn format_of(object: &Object, wanted: Policy) -> Result<Option<u32>> {
    let Some(section) = object.section_named(STAMP_SECTION) else { return Ok(None) };
    let mut oldest = FORMAT_VERSION;
    // `ld -r` joins the stamps of its inputs.
    for stamp in text(&object[section].data).split_terminator('\0') {
        let (version, policy) = stamp.split_once(' ').unwrap_or_default();
        let known = version.parse().ok().filter(|it| (OLDEST_FORMAT_VERSION..=FORMAT_VERSION).contains(it));
        oldest = oldest.min(known.with_context(|| {
            format!("rewritten in format {version}, and this release reads formats up to {FORMAT_VERSION}")
        })?);
        ensure!(
            policy == wanted.to_string(),
            "already rewritten with `{policy}`; start from the original to get `{wanted}`"
        );
    }
    Ok(Some(oldest))
}

/// The file that a rewritten object was made from.
pub fn original<'a>(object: &'a Object) -> Option<&'a [u8]> {
    object.section_named(ORIGINAL_SECTION).map(|section| &*object[section].data)
}

/// Whether no tool has changed a file that holds its original. A digest tells, whichever release wrote it.
pub fn is_intact(file: &[u8]) -> bool {
    file.split_last_chunk().is_some_and(|(rest, digest)| blake3::hash(rest) == *digest)
}
