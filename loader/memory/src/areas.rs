//! The parts of a domain, as offsets from its base.

use std::ops::Range;

use sfi_module::Offset;
use sfi_verifier::layout::{BASE_SLOT, GUARD_ZONE, IMAGE_START, MAP_DISTANCE, PAGE_SIZE, STACK_TOP};

pub const STACK_SIZE: u32 = 8 << 20;
pub const STACK_BOTTOM: u32 = STACK_TOP - STACK_SIZE;
/// The stack and the spill page.
pub const STACK_PAGES: Range<u32> = STACK_BOTTOM..BASE_SLOT;
pub const MAP_START: u32 = IMAGE_START - MAP_DISTANCE;
pub const HEAP_END: u32 = GUARD_ZONE.wrapping_neg();

/// Whether an offset is below the stack limit.
#[inline]
pub fn is_on_own_stack(offset: Offset) -> bool {
    offset.0 < BASE_SLOT
}

pub fn page_end(offset: u32) -> u32 {
    offset.next_multiple_of(PAGE_SIZE)
}

pub fn page_start(offset: u32) -> u32 {
    offset & !(PAGE_SIZE - 1)
}

pub fn overlap(one: &Range<u32>, other: &Range<u32>) -> bool {
    one.start < other.end && other.start < one.end
}
