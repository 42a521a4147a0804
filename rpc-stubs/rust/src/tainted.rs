//! Values that came from a domain.

use std::fmt;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Not, RangeBounds, Sub};

use crate::{Give, Result, refused};

/// It can be computed with and passed back, and nothing else until a validator has seen it. It is
/// the host's own copy, so the domain cannot change it after a check.
#[derive(Clone, Copy, Default)]
pub struct Tainted<T>(pub(crate) T);

impl<T> Tainted<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    /// Returns what `validator` makes of the value.
    pub fn verify<U>(self, validator: impl FnOnce(T) -> U) -> U {
        validator(self.0)
    }

    /// Returns the value if `predicate` holds of it.
    #[track_caller]
    pub fn check(self, predicate: impl FnOnce(&T) -> bool) -> Result<T> {
        if predicate(&self.0) { Ok(self.0) } else { refused("a value from a domain failed its check") }
    }

    #[track_caller]
    pub fn in_range(self, range: impl RangeBounds<T>) -> Result<T>
    where
        T: PartialOrd,
    {
        self.check(|value| range.contains(value))
    }

    pub fn unverified(self) -> T {
        self.0
    }

    /// Converts it, and keeps the taint.
    #[track_caller]
    pub fn convert<U: TryFrom<T>>(self) -> Result<Tainted<U>> {
        let Ok(converted) = U::try_from(self.0) else { return refused("a value from a domain is out of range") };
        Ok(Tainted(converted))
    }
}

impl<T: fmt::Debug> fmt::Debug for Tainted<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Tainted").field(&self.0).finish()
    }
}

macro_rules! operators {
    ($type:ty: $($trait:ident $name:ident $how:ident),*) => {$(
        impl<Other: Give<$type>> $trait<Other> for Tainted<$type> {
            type Output = Self;

            fn $name(self, other: Other) -> Self {
                Self(self.0.$how(other.give().0))
            }
        }
    )*};
}

// Integers wrap, so that a domain cannot make the host panic.
macro_rules! integers {
    ($($type:ty)*) => {$(
        operators!($type: Add add wrapping_add, Sub sub wrapping_sub, Mul mul wrapping_mul,
            BitAnd bitand bitand, BitOr bitor bitor, BitXor bitxor bitxor);

        impl Tainted<$type> {
            #[track_caller]
            pub fn checked_div(self, divisor: impl Give<$type>) -> Result<Self> {
                match self.0.checked_div(divisor.give().0) {
                    Some(quotient) => Ok(Self(quotient)),
                    None => refused("a tainted division has no answer"),
                }
            }
        }
    )*};
}

integers!(i8 i16 i32 i64 i128 u8 u16 u32 u64 u128);
operators!(f32: Add add add, Sub sub sub, Mul mul mul);
operators!(f64: Add add add, Sub sub sub, Mul mul mul);
operators!(bool: BitAnd bitand bitand, BitOr bitor bitor);

impl<T: Not<Output = T>> Not for Tainted<T> {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}
