//! The record of which pages of a domain are mapped, and how.

use std::ops::Range;

use rustix::mm::MprotectFlags;

/// Each allows what those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// Inaccessible since it was mapped, so it holds no memory and is not counted against the limit.
    Reserved,
    None,
    Read,
    /// Read-only since the loader mapped it, so it holds no memory of the domain's and is not counted either.
    Constant,
    Write,
}

impl Protection {
    /// The least that an access needs.
    #[inline]
    pub fn allowing(writes: bool) -> Self {
        if writes { Self::Write } else { Self::Read }
    }

    /// Whether such pages may hold something that the domain wrote, and so count against its limit.
    pub fn is_counted(self) -> bool {
        !matches!(self, Self::Reserved | Self::Constant)
    }

    pub fn flags(self) -> MprotectFlags {
        match self {
            Self::Reserved | Self::None => MprotectFlags::empty(),
            Self::Read | Self::Constant => MprotectFlags::READ,
            Self::Write => MprotectFlags::READ | MprotectFlags::WRITE,
        }
    }
}

/// A run of pages with one protection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub pages: Range<u32>,
    pub protection: Protection,
}

/// In order, apart, and with like neighbours joined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents(Vec<Extent>);

impl Extents {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The parts that lie in `range`.
    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = Extent> + '_ {
        let first = self.0.partition_point(|r| r.pages.end <= range.start);
        self.0[first..]
            .iter()
            .map(move |extent| Extent {
                pages: extent.pages.start.max(range.start)..extent.pages.end.min(range.end),
                protection: extent.protection,
            })
            .take_while(|extent| !extent.pages.is_empty())
    }

    /// How far from `range.start` there is at least this protection without a gap.
    #[inline]
    pub fn reach(&self, range: Range<u32>, least: Protection) -> u32 {
        let mut end = range.start;
        for extent in &self.0[self.0.partition_point(|extent| extent.pages.end <= range.start)..] {
            if end >= range.end || extent.pages.start > end || extent.protection < least {
                break;
            }
            end = extent.pages.end.min(range.end);
        }
        end
    }

    pub fn holes(&self, range: Range<u32>) -> Vec<Range<u32>> {
        let mut holes = Vec::new();
        let mut start = range.start;
        for extent in self.within(range.clone()) {
            holes.push(start..extent.pages.start);
            start = extent.pages.end;
        }
        holes.push(start..range.end);
        holes.retain(|hole| !hole.is_empty());
        holes
    }

    /// Maps `pages` with a protection, or with none unmaps them.
    pub fn set(&mut self, pages: Range<u32>, protection: Option<Protection>) {
        let new = protection.filter(|_| !pages.is_empty());
        let new = new.map(|protection| Extent { pages: pages.clone(), protection });
        let mut extents: Vec<_> =
            (self.within(0..pages.start).chain(new)).chain(self.within(pages.end..u32::MAX)).collect();
        extents.dedup_by(|next, last| {
            let joins = last.pages.end == next.pages.start && last.protection == next.protection;
            if joins {
                last.pages.end = next.pages.end;
            }
            joins
        });
        self.0 = extents;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CHOICES: [Option<Protection>; 4] =
        [None, Some(Protection::Reserved), Some(Protection::Read), Some(Protection::Write)];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_a_table_of_pages(
            changes in prop::collection::vec((0..32u32, 0..9u32, 0..4usize), 0..30)
        ) {
            let (mut extents, mut table) = (Extents::default(), [None; 41]);
            for (start, length, choice) in changes {
                extents.set(start..start + length, CHOICES[choice]);
                table[start as usize..(start + length) as usize].fill(CHOICES[choice]);
            }
            let runs = table.chunk_by(|a, b| a == b).filter(|run| run[0].is_some());
            prop_assert_eq!(extents.len(), runs.count());
            let holes = extents.holes(0..41);
            for start in 0..41 {
                let rest = &table[start as usize..];
                let readable = rest.iter().take_while(|&&page| page >= Some(Protection::Read));
                let reach = extents.reach(start..41, Protection::Read);
                prop_assert_eq!(reach, start + readable.count() as u32);
                prop_assert_eq!(holes.iter().any(|hole| hole.contains(&start)), rest[0].is_none());
            }
        }
    }
}
