//! Finishes a rewritten object with the marks that `read::stamp` looks for.

use anyhow::Result;
use object::elf;
use sfi_verifier::layout::FORMAT_VERSION;

use crate::elf::{Object, Section};
use crate::policy::Policy;
use crate::read::shared_object::is_shared_object;
use crate::read::stamp::{ORIGINAL_SECTION, PROVENANCE_SECTION, STAMP_SECTION};

/// Marks the object as rewritten. One with code also gets any `original`, the file that it was made from, which
/// `sfi-link` rewrites again if other objects turn out to need more of it.
pub fn stamp_and_write<'data>(
    mut object: Object<'data>,
    original: Option<&'data [u8]>,
    provenance: &[u8],
    policy: Policy,
) -> Result<Vec<u8>> {
    let stamp = format!("{FORMAT_VERSION} {policy}\0");
    object.add_section(Section::new(STAMP_SECTION, elf::SectionFlags(0), stamp.into_bytes()));
    if !provenance.is_empty() {
        object.add_section(Section::new(PROVENANCE_SECTION, elf::SectionFlags(0), provenance.to_vec()));
    }
    let has_code = object.sections.iter().any(|section| section.is_code() && !section.data.is_empty());
    let Some(original) = original.filter(|original| has_code || is_shared_object(original)) else {
        return object.write();
    };
    let section = Section::new(ORIGINAL_SECTION, elf::SHF_EXCLUDE, Vec::new());
    object.add_section(Section { data: original.into(), ..section });
    let mut file = object.write()?;
    file.extend(blake3::hash(&file).as_bytes());
    Ok(file)
}
