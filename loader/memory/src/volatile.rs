//! Bytes that another thread may write at any moment.

use std::arch::asm;
use std::arch::x86_64::{
    __m128i, __m512i, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_storeu_si128, _mm512_cmpneq_epi8_mask,
    _mm512_mask_storeu_epi8, _mm512_maskz_loadu_epi8,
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
            match is_x86_feature_detected!("avx512bw") {
                true => copy_changes_masked(self.start, baseline, to),
                false => copy_changes_bytewise(self.start, baseline, to),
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
/// `from` must be readable and `to` writable, for the length of `baseline`.
unsafe fn copy_changes_bytewise(from: *const u8, baseline: &mut [u8], to: Option<*mut u8>) -> bool {
    let mut is_changed = false;
    let (chunks, rest) = baseline.as_chunks_mut::<16>();
    for (index, old) in chunks.iter_mut().enumerate() {
        // SAFETY: each access is within the chunk, which the caller vouches for in `from` and `to`.
        unsafe {
            let new: __m128i;
            asm!("movdqu {}, [{}]", out(xmm_reg) new, in(reg) from.add(16 * index),
                options(nostack, readonly, preserves_flags));
            let mut changed = !_mm_movemask_epi8(_mm_cmpeq_epi8(new, _mm_loadu_si128(old.as_ptr().cast()))) as u16;
            if changed == 0 {
                continue;
            }
            is_changed = true;
            _mm_storeu_si128(old.as_mut_ptr().cast(), new);
            let Some(to) = to.map(|to| to.add(16 * index)) else { continue };
            if changed == u16::MAX {
                asm!("movdqu [{}], {}", in(reg) to, in(xmm_reg) new, options(nostack, preserves_flags));
                continue;
            }
            while changed != 0 {
                let byte = changed.trailing_zeros() as usize;
                to.add(byte).write_volatile(old[byte]);
                changed &= changed - 1;
            }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_changed_bytes_are_copied(
            runs in prop::collection::vec((0..3u8, 0..3u8, 1..40usize), 0..12),
            is_bytewise: bool,
        ) {
            let pairs = runs.iter().flat_map(|&(new, old, count)| std::iter::repeat_n((new, old), count));
            let (mut from, mut baseline): (Vec<_>, Vec<_>) = pairs.unzip();
            let expected: Vec<_> = from.iter().zip(&baseline).map(|(&new, &old)| if new == old { 9 } else { new }).collect();
            let (mut to, differs) = (vec![9; from.len()], from != baseline);
            let is_changed = match is_bytewise {
                // SAFETY: the three are of one length.
                true => unsafe { copy_changes_bytewise(from.as_ptr(), &mut baseline, Some(to.as_mut_ptr())) },
                false => Volatile::from(&mut from[..]).copy_changes(&mut baseline, Some((&mut to[..]).into())),
            };
            prop_assert_eq!((is_changed, baseline, to), (differs, from, expected));
        }
    }
}
