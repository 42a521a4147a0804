//! Pages that the host keeps mapped.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use sfi_module::HostAddress;

use crate::region::Region;
use crate::space::Space;

/// Memory of a domain that stays mapped while this exists, even if the domain is dropped.
///
/// The domain cannot unmap or protect it, and cannot be reset. Any thread may read and write through
/// the pointer at any time, even while the domain runs.
pub struct Pinned {
    pub(crate) address: HostAddress,
    pub(crate) length: usize,
    pub(crate) _keeps: Keeps,
}

#[expect(dead_code, reason = "the fields act by being alive")]
pub(crate) enum Keeps {
    /// Whoever made it goes on borrowing the only `Memory` of the domain.
    Nothing,
    Pages(Arc<Space>, Arc<Pin>),
    Region(Region),
}

pub(crate) struct Pin {
    pub bytes: Range<u32>,
    /// Whether it ends by the time that its thread next runs the domain, or ends.
    pub is_borrowed: bool,
}

impl Pinned {
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.address.as_ptr(), self.length)
    }

    /// In the domain. The host's mapping of a region has the same low halves.
    pub(crate) fn offsets(&self) -> Range<u32> {
        let start = self.address.as_ptr::<u8>().addr() as u32;
        start..start + self.length as u32
    }
}
