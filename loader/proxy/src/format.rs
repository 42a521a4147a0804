//! Functions like `printf`. The program's own C library does the formatting, so that none of the values crosses. The
//! library gets a format that prints the same text.

use sfi_loader::{Arguments, Error};
use sfi_marshal::description::{Described, Format};

use crate::program::{self, List};

/// Gives that format, as a string. The library's first value is always zero, which is how a zero byte gets through.
pub fn prepare(
    described: &Described,
    format: &Format,
    words: &[u64],
    given: (&Arguments, u64),
) -> Result<Vec<u8>, Error> {
    let (registers, stack) = given;
    // `Arguments` is laid out as a variadic function saves its registers.
    let following = || List {
        integer_offset: 8 * described.arguments.integers.len() as u32,
        vector_offset: size_of_val(&registers.integer) as u32 + 16 * described.arguments.vectors.len() as u32,
        stack: stack + described.stack_size() as u64,
        registers: std::ptr::from_ref(registers).expose_provenance() as u64,
    };
    let text = program::formatted(words[format.at], format.list.map_or_else(following, |word| List::at(words[word])))?;
    let mut escaped = Vec::with_capacity(text.len() + 1);
    for byte in text {
        match byte {
            b'%' => escaped.extend(b"%%"),
            0 => escaped.extend(b"%1$c"),
            _ => escaped.push(byte),
        }
    }
    escaped.push(0);
    Ok(escaped)
}
