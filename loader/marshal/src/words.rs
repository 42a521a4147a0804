//! Registers and stack words. Padding and unused registers may hold a side's secrets, so they cross as zeros.

use sfi_core::arch::registers::{Arguments, Results};
use smallvec::SmallVec;

use crate::description::Described;

pub const REGISTER_WORDS: usize = 6;

/// The integer registers, and then the stack's eightbytes.
pub type Words = SmallVec<[u64; 10]>;

fn masked(word: u64, mask: u8) -> u64 {
    const BYTES: [u64; 256] = {
        let (mut table, mut mask) = ([0; 256], 1);
        while mask < 256 {
            table[mask] = (table[mask >> 1] << 8) | ((mask as u64 & 1) * 0xff);
            mask += 1;
        }
        table
    };
    word & BYTES[usize::from(mask)]
}

/// Zeroes the padding, and the words that have no mask.
#[inline]
fn mask_words(words: &mut [u64], masks: &[u8]) {
    for (index, word) in words.iter_mut().enumerate() {
        *word = masks.get(index).map_or(0, |&mask| masked(*word, mask));
    }
}

#[inline]
fn mask_vectors(vectors: &mut [[u64; 2]], masks: &[u16]) {
    let (used, unused) = vectors.split_at_mut(masks.len());
    used.iter_mut().zip(masks).for_each(|(vector, mask)| mask_words(vector, &mask.to_le_bytes()));
    unused.fill([0; 2]);
}

impl Described {
    /// Of its arguments on the stack, in bytes.
    #[inline]
    pub fn stack_size(&self) -> usize {
        self.arguments.stack.len() * 8
    }

    /// `stack` has [`stack_size`](Self::stack_size) bytes.
    #[inline]
    pub fn words(&self, integers: &[u64; REGISTER_WORDS], stack: &[u8]) -> Words {
        let mut words = Words::from_slice(integers);
        stack.as_chunks().0.iter().for_each(|&word| words.push(u64::from_le_bytes(word)));
        mask_words(&mut words[..REGISTER_WORDS], &self.arguments.integers);
        mask_words(&mut words[REGISTER_WORDS..], &self.arguments.stack);
        words
    }

    /// The registers for the other side, with the vectors of `given`.
    #[inline]
    pub fn registers(&self, words: &[u64], given: &Arguments) -> Arguments {
        let mut arguments = Arguments { sse_count: self.arguments.vectors.len() as u64, ..*given };
        arguments.integer.copy_from_slice(&words[..REGISTER_WORDS]);
        mask_vectors(&mut arguments.sse, &self.arguments.vectors);
        arguments
    }

    pub(crate) fn mask_results(&self, results: &mut Results) {
        mask_words(&mut results.integer, &self.results.integers);
        mask_vectors(&mut results.sse, &self.results.vectors);
    }
}

#[inline]
pub fn word_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the description has been checked"))
}

#[inline]
pub fn set_word(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
}
