//! The three kinds of address. A plain `u64` is none of them: it is a word that a module or a host gave, unchecked.

use std::ptr;

/// A place in a domain, counted from its base. Every value is one, as a domain is 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Offset(pub u32);

impl Offset {
    /// What a guard would make of a word: its low half.
    #[inline(always)]
    pub fn truncating(word: u64) -> Self {
        Self(word as u32)
    }
}

/// An address that is known to be in one domain. It need not be mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct DomainAddress(u64);

impl DomainAddress {
    /// The first address of the domain that has this one.
    #[inline(always)]
    pub fn base_of(address: u64) -> Self {
        Self(address).at(Offset(0))
    }

    /// Another place in the same domain, which is aligned to its size.
    #[inline(always)]
    pub fn at(self, offset: Offset) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(offset.0))
    }

    /// Where a word points, if that is in the same domain.
    #[inline(always)]
    pub fn offset_of(self, word: u64) -> Option<Offset> {
        (word >> 32 == self.0 >> 32).then_some(Offset::truncating(word))
    }

    #[inline(always)]
    pub fn get(self) -> u64 {
        self.0
    }
}

/// An address in the host's own memory, which a module must never learn. Unlike a pointer it can go to any thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct HostAddress(usize);

impl HostAddress {
    pub const NULL: Self = Self(0);

    #[inline(always)]
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    #[inline(always)]
    pub fn as_ptr<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }
}
