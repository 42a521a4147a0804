//! Hands out registers and stack, from each value's classes.

use sfi_loader::{Arguments, Results};

use crate::{Interface, Result, Sandbox, Tainted, Value};

/// What earlier arguments have used up.
#[derive(Default)]
pub(crate) struct Cursor {
    integers: usize,
    vectors: usize,
    stack: usize,
}

pub(crate) fn x87_count<T: Value>() -> usize {
    match T::CLASSES {
        b"X" => 1,
        b"C" => 2,
        _ => 0,
    }
}

/// Clang's code counts on its caller to extend a narrow integer.
#[inline]
pub(crate) fn widen<T: Value>(value: &T) -> [u64; 2] {
    let mut bytes = [0; 16];
    value.encode(&mut bytes);
    let (low, unused) = (u64::decode(&bytes), if T::SIGNED { 64 - 8 * T::SIZE.min(8) } else { 0 });
    [((low << unused) as i64 >> unused) as u64, u64::decode(&bytes[8..])]
}

impl Cursor {
    /// A result in memory takes the first register.
    pub fn returning<R: Value>() -> Self {
        Self { integers: usize::from(R::CLASSES == b"M"), ..Self::default() }
    }

    /// The offset on the stack, if it does not go in registers.
    fn stack_slot<T: Value>(&mut self) -> Option<usize> {
        let count = |class| T::CLASSES.iter().filter(|&&each| each == class).count();
        let fits = self.integers + count(b'I') <= 6 && self.vectors + count(b'S') <= 8;
        if fits && !matches!(T::CLASSES, b"M" | b"X" | b"C") {
            return None;
        }
        let offset = self.stack.next_multiple_of(T::ALIGN.max(8));
        self.stack = offset + T::SIZE.next_multiple_of(8);
        Some(offset)
    }

    fn each_register<T: Value>(
        &mut self,
        integer: &mut [u64],
        sse: &mut [[u64; 2]],
        mut visit: impl FnMut(usize, &mut u64),
    ) {
        for (half, &class) in T::CLASSES.iter().enumerate() {
            self.integers += usize::from(class == b'I');
            self.vectors += usize::from(class == b'S');
            match class {
                b'I' => visit(half, &mut integer[self.integers - 1]),
                b'S' | b'U' => visit(half, &mut sse[self.vectors - 1][usize::from(class == b'U')]),
                _ => {}
            }
        }
    }

    fn put<T: Value>(&mut self, integer: &mut [u64], sse: &mut [[u64; 2]], value: &T) {
        let words = widen(value);
        self.each_register::<T>(integer, sse, |half, register| *register = words[half]);
    }

    fn take<T: Value>(&mut self, integer: &mut [u64], sse: &mut [[u64; 2]]) -> T {
        let mut bytes = [0; 16];
        self.each_register::<T>(integer, sse, |half, register| register.encode(&mut bytes[8 * half..]));
        T::decode(&bytes)
    }
}

/// These two are not for a result in memory.
pub(crate) fn get_result<T: Value>(mut results: Results) -> T {
    if x87_count::<T>() == 0 {
        return Cursor::default().take(&mut results.integer, &mut results.sse);
    }
    let mut bytes = [0; 32];
    results.x87.encode(&mut bytes);
    T::decode(&bytes)
}

pub(crate) fn set_result<T: Value>(results: &mut Results, value: &T) {
    results.x87_count = x87_count::<T>() as u64;
    if results.x87_count == 0 {
        return Cursor::default().put(&mut results.integer, &mut results.sse, value);
    }
    let mut bytes = [0; 32];
    value.encode(&mut bytes);
    results.x87 = Value::decode(&bytes);
}

pub struct Outgoing {
    pub(crate) at: Cursor,
    pub(crate) registers: Arguments,
    pub(crate) stack: Vec<u8>,
}

/// An argument. A variadic function takes a slice of these.
#[diagnostic::on_unimplemented(note = "a host pointer cannot enter a domain: use `allocate` or `copy_in`")]
pub trait Passed {
    #[doc(hidden)]
    fn put(&self, frame: &mut Outgoing, is_extra: bool);
}

impl<T: Value> Passed for T {
    fn put(&self, frame: &mut Outgoing, is_extra: bool) {
        if let Some(double) = self.as_double().filter(|_| is_extra) {
            return double.put(frame, false);
        }
        let Some(offset) = frame.at.stack_slot::<T>() else {
            frame.at.put(&mut frame.registers.integer, &mut frame.registers.sse, self);
            frame.registers.sse_count = frame.at.vectors as u64;
            return;
        };
        frame.stack.resize(frame.at.stack, 0);
        match T::SIZE {
            1..8 => widen(self)[0].encode(&mut frame.stack[offset..]),
            _ => self.encode(&mut frame.stack[offset..]),
        }
    }
}

impl<T: Value> Passed for Tainted<T> {
    fn put(&self, frame: &mut Outgoing, is_extra: bool) {
        self.0.put(frame, is_extra);
    }
}

/// The arguments of a call from a domain. A variadic callback takes its extra ones from here.
pub struct Incoming {
    pub(crate) at: Cursor,
    pub(crate) registers: Arguments,
    pub(crate) stack: u64,
}

impl Incoming {
    pub fn take<T: Value>(&mut self, sandbox: &Sandbox<impl Interface>) -> Result<T::Out> {
        let value = match self.at.stack_slot::<T>() {
            Some(offset) => sandbox.machine.read(self.stack.saturating_add(offset as u64), T::SIZE, T::decode)?,
            None => self.at.take(&mut self.registers.integer, &mut self.registers.sse),
        };
        Ok(value.out())
    }
}
