//! Which registers and stack bytes cross from one domain to another. All else is zeroed.

use sfi_core::arch::frames::Masks;
use sfi_core::arch::registers::{Arguments, Results};
use sfi_memory::Memory;
use sfi_module::Error;

const INTEGER_REGISTERS: usize = 6;
const LARGEST_STACK: usize = 1 << 20;

/// A function's arguments and results, as System V places them. Each list has the number of bytes
/// that count in each register that is used.
///
/// Pointers cross as they are, so they mean something to the callee only if they are into a region
/// that both sides have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// From `%rdi` on. One or two bytes travel as four, as compilers expect them to be extended.
    pub integers: Vec<u8>,
    /// From `%xmm0` on.
    pub vectors: Vec<u8>,
    /// The size of the stack arguments.
    pub stack: usize,
    pub integer_results: Vec<u8>,
    pub vector_results: Vec<u8>,
    pub x87_results: usize,
    /// Values that the caller does not pass, each with its position among the callee's integer
    /// arguments, in order. What they push out of the registers goes ahead of the stack arguments.
    pub constants: Vec<(usize, u64)>,
}

impl Default for Signature {
    fn default() -> Self {
        Self::integers(INTEGER_REGISTERS)
    }
}

fn vector_mask(bytes: u8) -> [u64; 2] {
    let mask = u128::MAX.checked_shr(128 - 8 * u32::from(bytes)).unwrap_or(0);
    [mask as u64, (mask >> 64) as u64]
}

fn masks<T, const N: usize>(sizes: &[u8], mask: fn(u8) -> T) -> [T; N] {
    std::array::from_fn(|index| mask(sizes.get(index).copied().unwrap_or(0)))
}

fn apply(values: &mut [u64], masks: &[u64]) {
    values.iter_mut().zip(masks).for_each(|(value, mask)| *value &= mask);
}

impl Signature {
    /// For `count` arguments and one result, each of 64 bits.
    pub fn integers(count: usize) -> Self {
        Self {
            integers: vec![8; count.min(INTEGER_REGISTERS)],
            vectors: Vec::new(),
            stack: count.saturating_sub(INTEGER_REGISTERS).saturating_mul(8),
            integer_results: vec![8],
            vector_results: Vec::new(),
            x87_results: 0,
            constants: Vec::new(),
        }
    }

    pub(crate) fn masks(&self) -> Result<Masks, Error> {
        let fits = |sizes: &[u8], most, widest| sizes.len() <= most && sizes.iter().all(|&size| size <= widest);
        let is_sound = fits(&self.integers, INTEGER_REGISTERS, 8)
            && fits(&self.vectors, 8, 16)
            && fits(&self.integer_results, 2, 8)
            && fits(&self.vector_results, 2, 16)
            && self.x87_results <= 2
            && self.stack <= LARGEST_STACK;
        if !is_sound {
            return Err(Error::invalid("the signature has too many registers, too wide a one, or over 1 MiB of stack"));
        }
        let mut positions = self.constants.iter().enumerate();
        if !self.constants.is_sorted_by(|one, next| one.0 < next.0)
            || positions.any(|(earlier, constant)| constant.0 > self.integers.len() + earlier)
        {
            return Err(Error::invalid("a signature's constants must be in order, and leave no gap in the arguments"));
        }
        let integer_mask = |bytes| vector_mask(if matches!(bytes, 1 | 2) { 4 } else { bytes })[0];
        Ok(Masks {
            vectors: masks(&self.vectors, vector_mask),
            vector_results: masks(&self.vector_results, vector_mask),
            integers: masks(&self.integers, integer_mask),
            integer_results: masks(&self.integer_results, integer_mask),
            vector_count: self.vectors.len() as u64,
        })
    }

    /// Turns the caller's registers into the callee's, and gives its stack arguments.
    #[inline]
    pub(crate) fn translate(
        &self,
        masks: &Masks,
        arguments: &mut Arguments,
        memory: &Memory,
        stack: u64,
    ) -> Result<Vec<u8>, Error> {
        apply(&mut arguments.integer, &masks.integers);
        apply(arguments.sse.as_flattened_mut(), masks.vectors.as_flattened());
        arguments.sse_count = masks.vector_count;
        let mut bytes = Vec::new();
        if self.stack != 0 {
            bytes.resize(self.stack, 0);
            memory.read_into(stack, &mut bytes)?;
        }
        for (count, &(position, value)) in (self.integers.len()..).zip(&self.constants) {
            let mut pushed_out = value;
            if let Some(later) = arguments.integer.get_mut(position..).filter(|later| !later.is_empty()) {
                later.rotate_right(1);
                pushed_out = std::mem::replace(&mut later[0], value);
            }
            if count >= INTEGER_REGISTERS {
                let at = position.saturating_sub(INTEGER_REGISTERS) * 8;
                bytes.splice(at..at, pushed_out.to_le_bytes());
            }
        }
        Ok(bytes)
    }
}

pub(crate) fn mask_results(masks: &Masks, results: &mut Results) {
    apply(&mut results.integer, &masks.integer_results);
    apply(results.sse.as_flattened_mut(), masks.vector_results.as_flattened());
}
