//! The policy, and the marks that a rewritten object carries.

use anyhow::{Context, Result, ensure};
use object::elf;
use sfi_verifier::layout::{FORMAT_VERSION, OLDEST_FORMAT_VERSION};
use sfi_verifier::{Mode, Protect};

use crate::elf::{Object, Section, text};

const STAMP_SECTION: &[u8] = b".sfi.policy";
const ORIGINAL_SECTION: &[u8] = b".sfi.original";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct Policy {
    /// Mask stray addresses into the domain, or check them and trap at the offending instruction
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// Guard loads too, or only stores and jumps
    #[arg(long, value_enum, default_value_t)]
    pub protect: Protect,
    /// Let several threads run in the domain at once, at some cost in speed
    #[arg(long)]
    pub threads: bool,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "--mode {} --protect {}{}",
            self.mode,
            self.protect,
            if self.threads { " --threads" } else { "" }
        )
    }
}

impl Policy {
    /// Marks the object as rewritten. One with code also gets the file that it was made from, which
    /// `sfi-link` rewrites again if other objects turn out to need more of it.
    pub(crate) fn stamp_and_write<'data>(self, mut object: Object<'data>, original: &'data [u8]) -> Result<Vec<u8>> {
        let stamp = format!("{FORMAT_VERSION} {self}\0");
        object.add_section(Section::new(STAMP_SECTION, elf::SectionFlags(0), stamp.into_bytes()));
        let has_code = object.sections.iter().any(|section| section.is_code() && !section.data.is_empty());
        if !has_code && !crate::shared::is_shared(original) {
            return object.write();
        }
        let section = Section::new(ORIGINAL_SECTION, elf::SHF_EXCLUDE, Vec::new());
        object.add_section(Section { data: original.into(), ..section });
        let mut file = object.write()?;
        file.extend(blake3::hash(&file).as_bytes());
        Ok(file)
    }

    /// The oldest format among the parts of a rewritten object, or None if it is not rewritten. It is an error if that
    /// was done some other way.
    pub(crate) fn format_of(self, object: &Object) -> Result<Option<u32>> {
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
                policy == self.to_string(),
                "already rewritten with `{policy}`; start from the original to get `{self}`"
            );
        }
        Ok(Some(oldest))
    }
}

/// The file that a rewritten object was made from.
pub(crate) fn original<'a>(object: &'a Object) -> Option<&'a [u8]> {
    object.section_named(ORIGINAL_SECTION).map(|section| &*object[section].data)
}

/// Whether no tool has changed a file that holds its original. A digest tells, whichever release wrote it.
pub(crate) fn is_intact(file: &[u8]) -> bool {
    file.split_last_chunk().is_some_and(|(rest, digest)| blake3::hash(rest) == *digest)
}
