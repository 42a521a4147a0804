//! What a description's lengths and conditions come to. Whoever makes the call finds the operands that are in memory.

use serde::de::DeserializeOwned;
use sfi_module::Error;
use sfi_verifier::escape;

use crate::description::{Check, Count, Operand};
use crate::tables::damaged;

/// Reads one part of a description, such as a [`Count`].
pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|_| damaged())
}

impl Operand {
    /// None unless it is a constant, one of the words or the result.
    #[inline]
    pub fn in_frame(&self, word: impl FnOnce(usize) -> Option<u64>, result: u64) -> Option<i128> {
        match *self {
            Self::Fixed(number) => Some(number.into()),
            Self::Negative(number) => Some(number.into()),
            Self::Word(number) => word(number.at).map(|word| number.of_word(word)),
            Self::Result(number) => Some(number.of_word(result)),
            _ => None,
        }
    }
}

/// In bytes. None if there is no count, or if it overflows.
#[inline]
pub fn size_of(count: Option<u64>, step: usize) -> Option<usize> {
    (count? as usize).checked_mul(step)
}

impl Count {
    /// How many elements a call has filled. A negative result is the library's error code, and then there are none.
    pub fn filled<E>(&self, result: u64, leaf: &mut impl FnMut(&Operand) -> Result<i128, E>) -> Result<Option<u64>, E> {
        let has_failed = self.any(&|each| matches!(each, Operand::Result(number) if number.of_word(result) < 0));
        if has_failed { Ok(Some(0)) } else { self.evaluate(leaf) }
    }
}

/// Both are in bytes.
pub fn require_within(filled: usize, capacity: usize) -> Result<(), Error> {
    if filled > capacity {
        return Err(Error::Invalid(format!("the callee says that it filled {filled} bytes, of {capacity}")));
    }
    Ok(())
}

impl Check {
    /// What a false condition means after a call.
    pub const BROKEN: &str = "the callee has broken a rule";

    /// `value` is its condition's. One that has no value does not hold.
    pub fn require(&self, value: Option<i128>, if_not: &str) -> Result<(), Error> {
        match value {
            None | Some(0) => Err(Error::Invalid(format!("{if_not}: `{}` is false", escape(&self.1)))),
            Some(_) => Ok(()),
        }
    }
}
