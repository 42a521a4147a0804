//! The lengths that a marshalling file gives.

use sfi_loader::Operator;

use crate::{Interface, Ptr, Result, Sandbox, Tainted, Value, invalid};

/// A number in a length's expression. A negative one has no value, and nor has what is made from it.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Count(Option<u64>);

impl Count {
    pub fn of<T: Value>(number: Tainted<T>) -> Self {
        let word = crate::frame::widen(&number.0)[0];
        Self((!T::SIGNED || word.cast_signed() >= 0).then_some(word))
    }

    #[inline]
    pub fn with(self, operator: Operator, right: Self) -> Self {
        Self(self.0.zip(right.0).and_then(|(left, right)| operator.apply(left, right)))
    }

    /// One with no value becomes a count that no domain has.
    #[inline]
    pub fn total(self) -> Tainted<u64> {
        Tainted(self.0.unwrap_or(u64::MAX))
    }
}

/// For a count that is about to be used.
#[inline]
pub(crate) fn checked(count: Tainted<u64>) -> Result<usize> {
    match count.0 {
        u64::MAX => invalid("its length is negative, overflows, divides by zero, or is behind a null pointer"),
        count => Ok(count as usize),
    }
}

#[doc(hidden)]
impl<I: Interface> Sandbox<'_, I> {
    /// For a length that is just a parameter.
    pub fn length<T: Value>(number: Tainted<T>) -> Option<Tainted<u64>> {
        Some(Count::of(number).total())
    }

    pub fn count_at<T: Value<Out = Tainted<T>>>(&self, pointer: Tainted<Ptr<T>>) -> Result<Count> {
        if pointer.0.0 == 0 { Ok(Count(None)) } else { self.read::<T>(pointer).map(Count::of) }
    }
}
