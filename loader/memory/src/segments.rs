//! Which of a module's bytes its domains share, and which each copies.

use sfi_verifier::{Segment, VerifiedImage};

use crate::areas::page_start;
use crate::space::Part;

/// Start-up writes most of a segment this small. A copy is then quicker than the page faults, and needs no mapping.
const LARGEST_COPIED: usize = 64 << 10;

/// The pages that the file fills. The rest of a last page must be zeros, which the file does not promise.
pub fn whole_pages(segment: Segment<'_>) -> Part {
    (segment.offset..page_start(segment.offset + segment.bytes.len() as u32), segment.file_offset)
}

/// The pages of the data that are worth mapping from the module's file.
pub fn shared_parts(image: &VerifiedImage) -> impl Iterator<Item = Part> {
    let worth = image.data().filter(|segment| !segment.is_writable || segment.bytes.len() > LARGEST_COPIED);
    worth.map(whole_pages).filter(|(pages, _)| !pages.is_empty())
}
