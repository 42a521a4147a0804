//! The random words of a start-up, and finding where they went.
//!
//! A C library makes its stack canary, pointer guard and `malloc` key from them, and tenants must
//! not share those. So start-up runs twice, with known bits flipped, and each word that differs
//! shows which seed it holds. A restored copy then gets new seeds in the same places.

use sfi_module::Error;
use sfi_os::random;

/// No byte of one is zero or the same as another's, under either rotation.
const FLIPS: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5c9, 0x94d0_49bb_1331_61eb];
/// glibc hides a pointer by `xor` with its guard, and then this second rotation.
const ROTATIONS: [u32; 2] = [0, 17];
/// Fewer could match by chance.
const FEWEST_BYTES: u32 = 3;

/// The two words of `AT_RANDOM`, and the answer to start-up's first `getrandom` of one word.
#[derive(Clone, Copy)]
pub struct Seeds(pub [u64; 3]);

impl Seeds {
    pub fn draw() -> Result<Self, Error> {
        let bytes = random::bytes::<24>().map_err(Error::system("get random bytes"))?;
        Ok(Self(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))))
    }

    pub fn flipped(self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] ^ FLIPS[index]))
    }
}

/// How a word depends on a seed.
#[derive(Clone, Copy)]
pub struct Dependence {
    seed: usize,
    rotation: u32,
    /// Whole bytes: a canary lacks its lowest, and a stale copy may be partly overwritten.
    mask: u64,
}

impl Dependence {
    /// From the `xor` of a word's two values. None if no seed explains it.
    pub fn behind(difference: u64) -> Option<Self> {
        let mask = u64::from_le_bytes(difference.to_le_bytes().map(|byte| if byte == 0 { 0 } else { 0xff }));
        let mut all = (0..FLIPS.len()).flat_map(|seed| ROTATIONS.map(|rotation| Self { seed, rotation, mask }));
        all.find(|each| mask.count_ones() >= 8 * FEWEST_BYTES && each.change(Seeds(FLIPS)) == difference)
    }

    /// The bits of the word that flip when `flips` do in the seeds.
    pub fn change(self, flips: Seeds) -> u64 {
        flips.0[self.seed].rotate_left(self.rotation) & self.mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_of_a_difference_tells_its_seed_and_rotation() {
        let all: Vec<_> =
            FLIPS.iter().flat_map(|flip| ROTATIONS.map(|by| flip.rotate_left(by).to_le_bytes())).collect();
        for place in 0..8 {
            let bytes: std::collections::BTreeSet<_> = all.iter().map(|bytes| bytes[place]).chain([0]).collect();
            assert_eq!(bytes.len(), all.len() + 1);
        }
    }
}
