//! Finding the pages of arenas that anything in a domain may point to.

use std::ops::Range;

use sfi_memory::{Memory, has_word_in};
use sfi_verifier::layout::PAGE_SIZE;

const CHUNK: usize = 16 << 10;
/// Few stretches of this size point to an arena, and the rest are passed over quickly.
const STRETCH: usize = 2 << 10;

pub struct Marks {
    /// The arenas' addresses.
    bounds: Range<u64>,
    pages: Vec<u32>,
    /// How many bytes it has looked at.
    pub work: usize,
}

impl Marks {
    pub fn new(memory: &Memory, bounds: &Range<u32>) -> Self {
        let bounds = memory.base() + u64::from(bounds.start)..memory.base() + u64::from(bounds.end);
        Self { bounds, pages: Vec::new(), work: 0 }
    }

    pub fn scan(&mut self, bytes: &[u8]) {
        self.work += bytes.len();
        let (start, size) = (self.bounds.start, self.bounds.end - self.bounds.start);
        let stretches = bytes.chunks(STRETCH).filter(|stretch| has_word_in(stretch, &self.bounds));
        let words = stretches.flat_map(|stretch| stretch.as_chunks().0).map(|&word| u64::from_le_bytes(word));
        for pointer in words.filter(|word| word.wrapping_sub(start) < size) {
            let page = pointer as u32 & !(PAGE_SIZE - 1);
            if self.pages.last() != Some(&page) {
                self.pages.push(page);
            }
        }
        // A domain that is full of such pointers must not cost the host as much again.
        if self.pages.len() > 2 * (size / u64::from(PAGE_SIZE)) as usize {
            self.sort();
        }
    }

    pub fn scan_domain(&mut self, memory: &Memory, pages: Range<u32>) {
        // With threads a view would be a copy of the whole.
        if !memory.has_threads()
            && let Ok(bytes) = memory.view(memory.base() + u64::from(pages.start), pages.len())
        {
            return bytes.chunks(CHUNK).for_each(|chunk| self.scan(chunk));
        }
        let mut chunk = [0; CHUNK];
        for start in pages.clone().step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min((pages.end - start) as usize)];
            // Another thread may have unmapped it, and what it pointed to is then of no concern.
            if memory.read_into(memory.base() + u64::from(start), chunk).is_ok() {
                self.scan(chunk);
            }
        }
    }

    pub fn add(&mut self, pages: &[u32]) {
        self.pages.extend(pages);
    }

    fn sort(&mut self) {
        self.pages.sort_unstable();
        self.pages.dedup();
    }

    pub fn finish(mut self) -> Marked {
        self.sort();
        Marked(self.pages)
    }
}

/// In order.
#[derive(Default)]
pub struct Marked(pub Vec<u32>);

impl Marked {
    pub fn has_any(&self, pages: &Range<u32>) -> bool {
        self.0.get(self.0.partition_point(|&page| page < pages.start)).is_some_and(|page| pages.contains(page))
    }
}
