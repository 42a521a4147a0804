//! Looking through memory for pointers.

use std::ops::Range;

/// Whether any whole word of these bytes is in the range, which must be of less than 2⁶³ values.
pub fn has_word_in(bytes: &[u8], range: &Range<u64>) -> bool {
    #[target_feature(enable = "avx2")]
    fn with_avx2(bytes: &[u8], range: &Range<u64>) -> bool {
        search(bytes, range)
    }
    // SAFETY: the processor has the instructions.
    if is_x86_feature_detected!("avx2") { unsafe { with_avx2(bytes, range) } } else { search(bytes, range) }
}

/// A word is in the range if it is less than the end and not less than the start. The signs of two differences show
/// that with no branch or comparison, so the compiler takes many words at once.
#[inline(always)]
fn search(bytes: &[u8], range: &Range<u64>) -> bool {
    let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    words.fold(0, |signs, word| signs | word.wrapping_sub(range.end) & !word.wrapping_sub(range.start)) >> 63 != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_found_only_within_the_range() {
        for range in [0..0, 0..16, 0x7f00_0000_1000..0x7f00_0100_1000u64] {
            let near = [range.start, range.end].into_iter().flat_map(|edge| [edge.wrapping_sub(1), edge]);
            for (word, place) in
                near.flat_map(|word| [word, word ^ 1 << 63]).flat_map(|it| [(it, 0), (it, 20), (it, 40)])
            {
                let mut words = [u64::MAX.to_le_bytes(); 41];
                words[place] = word.to_le_bytes();
                assert_eq!(has_word_in(words.as_flattened(), &range), range.contains(&word), "{word:x} in {range:x?}");
            }
        }
    }
}
