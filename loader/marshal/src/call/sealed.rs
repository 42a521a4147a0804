//! The callee's own words, in a struct that the caller may copy, such as an iterator.
//!
//! Each is a pointer into the domain or a small number. The caller holds it under a mark that makes it no address at all,
//! and the callee gets zero for any word without such a mark. So neither side's pointers cross.

use sfi_module::Error;

use crate::description::Struct;
use crate::words::{set_word, word_at};

/// The upper halves. The top eight bits of an address are all the same, even with five levels of page tables.
const POINTER: u64 = 0x5ea1_ed01;
const NUMBER: u64 = 0x5ea1_ed02;

fn with_upper_half(upper: u64, word: u64) -> u64 {
    upper << 32 | word & 0xffff_ffff
}

impl Struct {
    /// For the caller. `base` is the domain's first address.
    pub(super) fn seal(&self, element: &mut [u8], base: u64) -> Result<(), Error> {
        for &at in &self.sealed {
            let word = word_at(element, at);
            let mark = match word >> 32 {
                0 => NUMBER,
                upper if upper == base >> 32 => POINTER,
                _ => return Err(Error::invalid("the callee left a word there that is neither its pointer nor small")),
            };
            set_word(element, at, with_upper_half(mark, word));
        }
        Ok(())
    }

    pub(super) fn unseal(&self, element: &mut [u8], base: u64) {
        for &at in &self.sealed {
            let word = word_at(element, at);
            let own = match word >> 32 {
                POINTER => with_upper_half(base >> 32, word),
                NUMBER => with_upper_half(0, word),
                _ => 0,
            };
            set_word(element, at, own);
        }
    }
}
