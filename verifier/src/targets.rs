//! The target map, kept as bits until the loader asks for its bytes.

use std::ops::Range;

use crate::layout::{LEGAL_TARGET, RETURN_SITE};

/// How many of the map's bytes the loader gets at a time.
const CHUNK_SIZE: usize = 256 << 10;

/// Says of each address in a range whether it is a legal target, a return site or neither.
pub(crate) struct TargetMap {
    /// A multiple of eight, so that all maps agree on which addresses share a byte.
    start: u64,
    legal: Vec<u8>,
    sites: Vec<u8>,
}

impl TargetMap {
    pub fn new(addresses: Range<u32>) -> Self {
        let (first, end) = (addresses.start as usize / 8, (addresses.end as usize).div_ceil(8));
        Self { start: first as u64 * 8, legal: vec![0; end - first], sites: vec![0; end - first] }
    }

    fn place(&self, offset: u64) -> (usize, u8) {
        ((offset.wrapping_sub(self.start) / 8) as usize, 1 << (offset % 8))
    }

    pub fn set(&mut self, offset: u64, byte: u8) {
        let (index, bit) = self.place(offset);
        for (bits, is_set) in [(&mut self.legal, byte == LEGAL_TARGET), (&mut self.sites, byte == RETURN_SITE)] {
            bits[index] = bits[index] & !bit | if is_set { bit } else { 0 };
        }
    }

    /// For an address that nothing has been said of.
    pub fn insert(&mut self, offset: u64) {
        let (index, bit) = self.place(offset);
        self.legal[index] |= bit;
    }

    pub fn get(&self, offset: u64) -> u8 {
        let (index, bit) = self.place(offset);
        let has = |bits: &[u8]| bits.get(index).is_some_and(|byte| byte & bit != 0);
        match () {
            _ if has(&self.legal) => LEGAL_TARGET,
            _ if has(&self.sites) => RETURN_SITE,
            _ => 0,
        }
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.get(offset) == LEGAL_TARGET
    }

    /// Takes in the map of a part of the range, of which this one says nothing so far.
    pub fn add(&mut self, part: &Self) {
        let (first, _) = self.place(part.start);
        for (ours, theirs) in [(&mut self.legal, &part.legal), (&mut self.sites, &part.sites)] {
            // Without threads there are no sites, and pages that nothing writes take no memory.
            if theirs.iter().any(|&bits| bits != 0) {
                // Only the end bytes can be shared with another part. To read the rest would fault each page twice.
                let ours = &mut ours[first..first + theirs.len()];
                let ends = [0, theirs.len() - 1].map(|index| (index, ours[index]));
                ours.copy_from_slice(theirs);
                ends.into_iter().for_each(|(index, bits)| ours[index] |= bits);
            }
        }
    }

    /// A byte for each address, in order.
    pub fn chunks(&self) -> impl Iterator<Item = Vec<u8>> {
        let spread: [u64; 256] =
            std::array::from_fn(|bits| u64::from_le_bytes(std::array::from_fn(|bit| (bits >> bit & 1) as u8)));
        let word = move |bits: u8, byte: u8| spread[usize::from(bits)] * u64::from(byte);
        self.legal.chunks(CHUNK_SIZE / 8).zip(self.sites.chunks(CHUNK_SIZE / 8)).map(move |(legal, sites)| {
            let words =
                legal.iter().zip(sites).map(|(&legal, &site)| word(legal, LEGAL_TARGET) | word(site, RETURN_SITE));
            words.map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_to_the_whole_wherever_they_are_cut() {
        let byte_at = |offset: u32| [LEGAL_TARGET, 0, RETURN_SITE, 0, 0][offset as usize * 3 % 5];
        let part = |addresses: Range<u32>| {
            let mut map = TargetMap::new(addresses.clone());
            addresses.for_each(|offset| map.set(offset.into(), byte_at(offset)));
            map
        };
        for (first, second) in (9..50).flat_map(|first| (first + 1..51).map(move |second| (first, second))) {
            // The middle part may share a byte with either of the others, or with both.
            let mut whole = TargetMap::new(8..51);
            [8..first, second..51, first..second].into_iter().for_each(|addresses| whole.add(&part(addresses)));
            assert!((8..51).all(|offset| whole.get(offset.into()) == byte_at(offset)), "cut at {first} and {second}");
        }
    }
}
