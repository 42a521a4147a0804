//! Addresses in a domain, and the fields of what is there.

use std::marker::PhantomData;
use std::ops::Range;

use crate::{Error, Give, Result, Tainted, Value, about, refused};

/// A field's name for errors, such as `z_stream.next_in`, or an empty one. Two references make it one word.
type Name = &'static &'static str;

/// An address in a domain. Only a [`Sandbox`](crate::Sandbox)'s checked accessors reach what is there.
pub struct Ptr<T>(pub(crate) u64, Name, PhantomData<fn() -> T>);

/// A field of the record `S`.
pub struct Field<S, T> {
    pub(crate) offset: usize,
    name: Name,
    types: PhantomData<fn() -> (S, T)>,
}

/// A bit-field of the record `S`.
pub struct Bits<S, T> {
    bit: usize,
    width: usize,
    pub(crate) name: Name,
    types: PhantomData<fn() -> (S, T)>,
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> Ptr<T> {
    pub const NULL: Self = Self::from_address(0);

    pub const fn from_address(address: u64) -> Self {
        Self(address, &"", PhantomData)
    }

    pub fn address(self) -> Tainted<u64> {
        Tainted(self.0)
    }

    pub fn is_null(self) -> Tainted<bool> {
        Tainted(self.0 == 0)
    }

    #[track_caller]
    pub fn non_null(self) -> Result<Self> {
        if self.0 == 0 { refused("a pointer from a domain is null") } else { Ok(self) }
    }

    pub const fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, self.1, PhantomData)
    }

    pub fn field<U>(self, field: Field<T, U>) -> Ptr<U> {
        self.named(field.name).after(field.offset as u64)
    }

    pub(crate) fn named(self, name: Name) -> Self {
        Self(self.0, name, PhantomData)
    }

    /// For `map_err`: names the field that this points to, if it was made from one.
    pub(crate) fn about(self) -> impl Fn(Error) -> Error {
        about(self.1)
    }

    /// Null stays null, and an address that would wrap stays outside every domain.
    pub(crate) fn after<U>(self, bytes: u64) -> Ptr<U> {
        Ptr(if self.0 == 0 { 0 } else { self.0.saturating_add(bytes) }, self.1, PhantomData)
    }
}

impl<T: Value> Ptr<T> {
    pub fn offset(self, count: impl Give<u64>) -> Self {
        self.after(count.give().0.saturating_mul(T::SIZE as u64))
    }
}

impl<T: Value, const N: usize> Ptr<[T; N]> {
    /// An array of no stated size has an `N` of zero, and only the domain's bounds.
    #[track_caller]
    pub fn at(self, index: impl Give<u64>) -> Result<Ptr<T>> {
        let index = index.give().0;
        if N != 0 && index >= N as u64 {
            return refused(&format!("the index {index} is past an array of {N}")).map_err(self.about());
        }
        Ok(self.cast::<T>().offset(index))
    }
}

impl<T: 'static> Value for Ptr<T> {
    type Out = Self;
    const SIZE: usize = 8;
    const ALIGN: usize = 8;
    const CLASSES: &'static [u8] = b"I";

    fn decode(bytes: &[u8]) -> Self {
        Self::from_address(u64::decode(bytes))
    }
    fn encode(&self, bytes: &mut [u8]) {
        self.0.encode(bytes);
    }
    fn out(self) -> Self {
        self
    }
}

impl<S, T> Field<S, T> {
    #[doc(hidden)]
    pub const fn new(offset: usize) -> Self {
        Self { offset, name: &"", types: PhantomData }
    }

    #[doc(hidden)]
    pub const fn named(self, name: Name) -> Self {
        Self { name, ..self }
    }
}

impl<S, T: Value> Bits<S, T> {
    #[doc(hidden)]
    pub const fn new(bit: usize, width: usize) -> Self {
        Self { bit, width, name: &"", types: PhantomData }
    }

    #[doc(hidden)]
    pub const fn named(self, name: Name) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.bit / 8..(self.bit + self.width).div_ceil(8)
    }

    /// Each bit's number, byte and place in the byte.
    fn places(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..self.width).zip(self.bit % 8..).map(|(number, at)| (number, at / 8, at % 8))
    }

    pub(crate) fn extract(&self, bytes: &[u8]) -> T {
        let mut value: u128 = self.places().map(|(number, byte, at)| u128::from(bytes[byte] >> at & 1) << number).sum();
        if T::SIGNED && value >> (self.width - 1) != 0 {
            value |= u128::MAX << (self.width - 1);
        }
        T::decode(&value.to_le_bytes())
    }

    pub(crate) fn insert(&self, bytes: &mut [u8], value: T) {
        let mut given = [0; 16];
        value.encode(&mut given);
        for (number, byte, at) in self.places() {
            bytes[byte] = bytes[byte] & !(1 << at) | (given[number / 8] >> (number % 8) & 1) << at;
        }
    }
}
