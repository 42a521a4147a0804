//! Bytes that another thread may write at any moment.

use std::arch::asm;
use std::arch::x86_64::{
    __m128i, __m256i, __m512i, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_storeu_si128, _mm256_cmpeq_epi8,
    _mm256_loadu_si256, _mm256_movemask_epi8, _mm256_storeu_si256, _mm512_cmpneq_epi8_mask, _mm512_mask_storeu_epi8,
    _mm512_maskz_loadu_epi8,
};
use std::marker::PhantomData;
use std::ops::Range;

/// Copies bytes that may change meanwhile, which to the compiler would be a data race.
///
/// # Safety
///
/// Both ranges must stay mapped for that access.
pub(crate) unsafe fn copy_volatile(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller keeps both ranges mapped, and the instruction touches nothing else.
    unsafe {
        asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _,
            options(nostack, preserves_flags));
    }
}

/// Such bytes, which stay mapped for `'a`.
#[derive(Clone, Copy)]
pub struct Volatile<'a> {
    start: *mut u8,
    length: usize,
    is_writable: bool,
    _bytes: PhantomData<&'a u8>,
}

impl<'a> From<&'a mut [u8]> for Volatile<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), length: bytes.len(), is_writable: true, _bytes: PhantomData }
    }
}

impl Volatile<'_> {
    /// # Safety
    ///
    /// The bytes must allow that access for as long as the result lives. If it is writable, no reference may be to them.
    pub unsafe fn new(start: *mut u8, length: usize, is_writable: bool) -> Self {
        Self { start, length, is_writable, _bytes: PhantomData }
    }

    pub fn size(self) -> usize {
        self.length
    }

    pub fn is_writable(self) -> bool {
        self.is_writable
    }

    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.length);
        Self { start: self.start.wrapping_add(bytes.start), length: bytes.len(), ..self }
    }

    pub fn read_into(self, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.length);
        // SAFETY: these bytes are readable, and the others are as many.
        unsafe { copy_volatile(self.start, bytes.as_mut_ptr(), self.length) }
    }

    /// Adds them to the end of a vector, with no need to clear its room first.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.length);
        // SAFETY: these bytes are readable, and the copy fills the room that the new length takes in.
        unsafe {
            copy_volatile(self.start, bytes.as_mut_ptr().add(bytes.len()), self.length);
            bytes.set_len(bytes.len() + self.length);
        }
    }

    pub fn write(self, bytes: &[u8]) {
        assert!(self.is_writable && bytes.len() == self.length);
        // SAFETY: these bytes are writable, and the others are as many.
        unsafe { copy_volatile(bytes.as_ptr(), self.start, self.length) }
    }

    fn differs_from(self, bytes: &[u8]) -> bool {
        assert_eq!(bytes.len(), self.length);
        // The compiler must not see a comparison that it could make a data race of.
        let compare = std::hint::black_box(libc::memcmp as unsafe extern "C" fn(_, _, _) -> _);
        // SAFETY: these bytes are readable, and the others are as many.
        unsafe { compare(self.start.cast_const().cast(), bytes.as_ptr().cast(), self.length) != 0 }
    }

    /// Copies each byte that differs from `baseline` to both that and `to`, and says whether any did.
    /// It writes no other byte of `to`, so it undoes no other thread's work there.
    pub fn copy_changes(self, baseline: &mut [u8], to: Option<Volatile>) -> bool {
        assert!(baseline.len() == self.length && to.is_none_or(|to| to.is_writable && to.length == self.length));
        // Most often nothing has changed, which the C library is quickest to see.
        if !self.differs_from(baseline) {
            return false;
        }
        let to = to.map(|to| to.start);
        // SAFETY: the three are of one length and allow the access, and the processor has the instructions.
        unsafe {
            if is_x86_feature_detected!("avx512bw") {
                copy_changes_masked(self.start, baseline, to)
            } else if is_x86_feature_detected!("avx2") {
                copy_changes_avx2(self.start, baseline, to)
            } else {
                copy_changes_sse2(self.start, baseline, to)
            }
        }
    }
}

/// # Safety
///
/// `from` must be readable and `to` writable, for the length of `baseline`. The processor must have AVX-512BW.
#[target_feature(enable = "avx512bw")]
unsafe fn copy_changes_masked(from: *const u8, baseline: &mut [u8], to: Option<*mut u8>) -> bool {
    let mut is_changed = false;
    let mut merge = |at: usize, old: *mut u8, within: u64| {
        // SAFETY: the masks keep each access within `baseline`'s length, which the caller vouches for in `from` and `to`.
        unsafe {
            let new: __m512i;
            asm!("vmovdqu8 {}{{{}}}{{z}}, [{}]", out(zmm_reg) new, in(kreg) within, in(reg) from.add(at),
                options(nostack, readonly, preserves_flags));
            let changed = _mm512_cmpneq_epi8_mask(new, _mm512_maskz_loadu_epi8(within, old.cast()));
            if changed != 0 {
                is_changed = true;
                _mm512_mask_storeu_epi8(old.cast(), within, new);
                if let Some(to) = to {
                    asm!("vmovdqu8 [{}]{{{}}}, {}", in(reg) to.add(at), in(kreg) changed, in(zmm_reg) new,
                        options(nostack, preserves_flags));
                }
            }
        }
    };
    let (chunks, rest) = baseline.as_chunks_mut::<64>();
    for (index, old) in chunks.iter_mut().enumerate() {
        merge(64 * index, old.as_mut_ptr(), u64::MAX);
    }
    if !rest.is_empty() {
        merge(64 * chunks.len(), rest.as_mut_ptr(), (1 << rest.len()) - 1);
    }
    is_changed
}

/// # Safety
///
/// `from` must be readable and `to` writable, for the length of `baseline`. The processor must have AVX2.
#[target_feature(enable = "avx2")]
unsafe fn copy_changes_avx2(from: *const u8, baseline: &mut [u8], to: Option<*mut u8>) -> bool {
    let mut is_changed = false;
    let (chunks, rest) = baseline.as_chunks_mut::<32>();
    for (index, old) in chunks.iter_mut().enumerate() {
        // SAFETY: each access is within the chunk, which the caller vouches for in `from` and `to`.
        unsafe {
            let new: __m256i;
            asm!("vmovdqu {}, [{}]", out(ymm_reg) new, in(reg) from.add(32 * index),
                options(nostack, readonly, preserves_flags));
            let changed = !_mm256_movemask_epi8(_mm256_cmpeq_epi8(new, _mm256_loadu_si256(old.as_ptr().cast()))) as u32;
            if changed == 0 {
                continue;
            }
            is_changed = true;
            _mm256_storeu_si256(old.as_mut_ptr().cast(), new);
            let Some(to) = to.map(|to| to.add(32 * index)) else { continue };
            if changed == u32::MAX {
                asm!("vmovdqu [{}], {}", in(reg) to, in(ymm_reg) new, options(nostack, preserves_flags));
            } else {
                store_chosen(old, changed, to);
            }
        }
    }
    let done = 32 * chunks.len();
    // SAFETY: it is the rest of what the caller vouches for.
    is_changed | unsafe { copy_changes_sse2(from.add(done), rest, to.map(|to| to.add(done))) }
}

/// For the last few bytes, and for processors without AVX2.
///
/// # Safety
///
/// `from` must be readable and `to` writable, for the length of `baseline`.
unsafe fn copy_changes_sse2(from: *const u8, baseline: &mut [u8], to: Option<*mut u8>) -> bool {
    let mut is_changed = false;
    let (chunks, rest) = baseline.as_chunks_mut::<16>();
    for (index, old) in chunks.iter_mut().enumerate() {
        // SAFETY: each access is within the chunk, which the caller vouches for in `from` and `to`.
        unsafe {
            let new: __m128i;
            asm!("movdqu {}, [{}]", out(xmm_reg) new, in(reg) from.add(16 * index),
                options(nostack, readonly, preserves_flags));
            let changed = !_mm_movemask_epi8(_mm_cmpeq_epi8(new, _mm_loadu_si128(old.as_ptr().cast()))) as u16;
            is_changed |= changed != 0;
            _mm_storeu_si128(old.as_mut_ptr().cast(), new);
            to.inspect(|to| store_chosen(old, changed.into(), to.add(16 * index)));
        }
    }
    for (at, old) in (16 * chunks.len()..).zip(rest) {
        // SAFETY: the byte is within the length that the caller vouches for.
        let new = unsafe { from.add(at).read_volatile() };
        if std::mem::replace(old, new) != new {
            is_changed = true;
            // SAFETY: the byte is within the length that the caller vouches for.
            to.inspect(|to| unsafe { to.add(at).write_volatile(new) });
        }
    }
    is_changed
}

/// Stores the bytes whose bits are set in `chosen`, and no others.
///
/// # Safety
///
/// `to` must be writable for the length of `bytes`.
#[inline(always)]
unsafe fn store_chosen(bytes: &[u8], mut chosen: u32, to: *mut u8) {
    // Where few are chosen, one test shows that no whole word is.
    if chosen & chosen >> 7 != 0 {
        for (at, &word) in (0..).step_by(8).zip(bytes.as_chunks().0) {
            if (chosen >> at) as u8 == u8::MAX {
                // SAFETY: `bytes` has this word at the same place.
                unsafe {
                    asm!("mov [{}], {}", in(reg) to.add(at), in(reg) u64::from_le_bytes(word),
                        options(nostack, preserves_flags));
                }
                chosen &= !(0xff << at);
            }
        }
    }
    while chosen != 0 {
        let at = chosen.trailing_zeros() as usize;
        // SAFETY: `bytes` has this byte at the same place.
        unsafe { to.add(at).write_volatile(bytes[at]) };
        chosen &= chosen - 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn byte() -> impl Strategy<Value = u8> {
        prop::sample::select(&[0, 1, 0x80, 0xff])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_changed_bytes_are_copied(
            runs in prop::collection::vec((byte(), byte(), 1..80usize), 0..12),
            way in 0..3,
        ) {
            let pairs = runs.iter().flat_map(|&(new, old, count)| std::iter::repeat_n((new, old), count));
            let (mut from, mut baseline): (Vec<_>, Vec<_>) = pairs.unzip();
            let expected: Vec<_> = from.iter().zip(&baseline).map(|(&new, &old)| if new == old { 9 } else { new }).collect();
            let (mut to, differs) = (vec![9; from.len()], from != baseline);
            let is_changed = match way {
                // SAFETY: the three are of one length.
                0 => unsafe { copy_changes_sse2(from.as_ptr(), &mut baseline, Some(to.as_mut_ptr())) },
                // SAFETY: the three are of one length, and the processor has the instructions.
                1 if is_x86_feature_detected!("avx2") => unsafe {
                    copy_changes_avx2(from.as_ptr(), &mut baseline, Some(to.as_mut_ptr()))
                },
                _ => Volatile::from(&mut from[..]).copy_changes(&mut baseline, Some((&mut to[..]).into())),
            };
            prop_assert_eq!((is_changed, baseline, to), (differs, from, expected));
        }
    }
}
