//! Pointer arguments: a pointer into the domain, or something of the host's that is copied for the call.

use std::ffi::CStr;

use crate::count::checked;
use crate::{Interface, Owned, Ptr, Result, Sandbox, Tainted, Value, invalid};

pub enum Source<'a, T> {
    Inside(Ptr<T>),
    Host(&'a [T]),
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed as a pointer to `{T}`",
    note = "a host pointer cannot enter a domain: pass a slice, or use `allocate` or `copy_in`"
)]
pub trait Input<T> {
    #[doc(hidden)]
    fn source(&self) -> Source<'_, T>;
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed as a pointer to `{T}` that the library may write through",
    note = "a host pointer cannot enter a domain: pass `&mut Tainted<Vec<{T}>>`, or use `allocate`"
)]
pub trait Output<T>: Input<T> {
    #[doc(hidden)]
    fn destination(&mut self) -> &mut [T] {
        &mut []
    }
}

macro_rules! inputs {
    ($([$($generics:tt)*] $type:ty => $element:ty, |$it:ident| $source:expr;)*) => {$(
        impl<$($generics)*> Input<$element> for $type {
            fn source(&self) -> Source<'_, $element> {
                let $it = self;
                $source
            }
        }
    )*};
}

inputs! {
    [T] Ptr<T> => T, |it| Source::Inside(*it);
    [T] &Owned<T> => T, |it| Source::Inside(it.ptr());
    [T] &[T] => T, |it| Source::Host(it);
    [T] &Vec<T> => T, |it| Source::Host(it);
    [T, const N: usize] &[T; N] => T, |it| Source::Host(*it);
    [] &str => u8, |it| Source::Host(it.as_bytes());
    [] &CStr => u8, |it| Source::Host(it.to_bytes());
    [T] &mut Tainted<Vec<T>> => T, |it| Source::Host(&it.0);
    [T: Value] &mut Tainted<T> => T, |it| Source::Host(std::slice::from_ref(&it.0));
}

impl<T> Output<T> for Ptr<T> {}
impl<T> Output<T> for &Owned<T> {}

impl<T> Output<T> for &mut Tainted<Vec<T>> {
    fn destination(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T: Value> Output<T> for &mut Tainted<T> {
    fn destination(&mut self) -> &mut [T] {
        std::slice::from_mut(&mut self.0)
    }
}

/// An argument in the domain.
#[doc(hidden)]
pub struct Lent<T> {
    pub ptr: Ptr<T>,
    count: usize,
    copy: Option<Owned<T>>,
}

#[doc(hidden)]
impl<I: Interface> Sandbox<'_, I> {
    /// `count` is the length that the library has been told. A copy has a zero element after it.
    pub fn lend<T: Value>(
        &mut self,
        given: &impl Input<T>,
        count: Option<Tainted<u64>>,
        is_input: bool,
    ) -> Result<Lent<T>> {
        match given.source() {
            Source::Inside(ptr) => {
                if let (Some(count), 1..) = (count, ptr.0) {
                    self.machine.check(ptr.0, checked(count)?.saturating_mul(T::SIZE), false)?;
                }
                Ok(Lent { ptr, count: 0, copy: None })
            }
            Source::Host(all) => {
                let count = count.map_or(Ok(all.len()), checked)?;
                let Some(values) = all.get(..count) else {
                    return invalid(&format!("its length is {count} elements, and its buffer has {}", all.len()));
                };
                let copy = self.allocate::<T>(values.len() as u64 + 1)?;
                if is_input {
                    self.write_slice(&copy, values)?;
                }
                Ok(Lent { ptr: copy.ptr(), count: values.len(), copy: Some(copy) })
            }
        }
    }

    pub fn lend_string(&mut self, given: &impl Input<u8>) -> Result<Lent<u8>> {
        match given.source() {
            Source::Host(text) if text.contains(&0) => invalid("a C string cannot hold a zero"),
            _ => self.lend(given, None, true),
        }
    }

    pub fn copy_back<T: Value>(&self, lent: &Lent<T>, given: &mut impl Output<T>) -> Result<()> {
        self.copy_filled_back(lent, given, None)
    }

    /// `filled` is how many elements the library says that it has written.
    pub fn copy_filled_back<T: Value>(
        &self,
        lent: &Lent<T>,
        given: &mut impl Output<T>,
        filled: Option<Tainted<u64>>,
    ) -> Result<()> {
        if lent.copy.is_some() {
            let count = filled.map_or(Ok(lent.count), checked)?;
            if count > lent.count {
                return invalid(&format!("the library says that it filled {count} elements, of {}", lent.count));
            }
            let values = self.read_slice(lent.ptr, count as u64)?.0;
            given.destination().iter_mut().zip(values).for_each(|(to, value)| *to = value);
        }
        Ok(())
    }
}
