//! A set of offsets.

use std::ops::Range;

/// In order, and apart.
#[derive(Default)]
pub struct Ranges(Vec<Range<u32>>);

#[inline]
pub fn intersection(one: &Range<u32>, other: &Range<u32>) -> Range<u32> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

/// The parts of `whole` that none of `parts`, which are in order, covers.
pub fn gaps(whole: Range<u32>, parts: impl Iterator<Item = Range<u32>>) -> impl Iterator<Item = Range<u32>> {
    let mut start = whole.start;
    parts.chain(std::iter::once(whole.end..whole.end)).filter_map(move |part| {
        let gap = start..part.start.min(whole.end);
        start = start.max(part.end);
        Some(gap).filter(|gap| !gap.is_empty())
    })
}

impl Ranges {
    pub fn insert(&mut self, range: Range<u32>) {
        let first = self.0.partition_point(|each| each.end < range.start);
        let after = self.0.partition_point(|each| each.start <= range.end);
        match &self.0[first..after] {
            [one] if one.start <= range.start && range.end <= one.end => {}
            joined => {
                let all = joined.iter().fold(range, |all, each| all.start.min(each.start)..all.end.max(each.end));
                self.0.splice(first..after, [all]);
            }
        }
    }

    /// Those that overlap `range`, or end just where it starts.
    pub fn near(&self, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let first = self.0.partition_point(|each| each.end < range.start);
        self.0[first..].iter().take_while(move |each| each.start < range.end).cloned()
    }

    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        self.near(range.clone()).map(move |each| intersection(&each, &range)).filter(|part| !part.is_empty())
    }
}
