//! Putting values where `sfi.stubs.abi` has said that they go.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sfi_loader::{Arguments, Results};

/// Where one eightbyte is.
#[derive(Clone, Copy)]
pub enum Slot {
    Integer(usize),
    /// The halves of the vector registers are numbered in order.
    Vector(usize),
    /// With its offset.
    Stack(usize),
    /// It is all padding.
    Nowhere,
}

impl FromPyObject<'_, '_> for Slot {
    type Error = PyErr;

    fn extract(pair: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(match pair.extract()? {
            ('I', number @ 0..6) => Self::Integer(number),
            ('S' | 'U', number @ 0..16) => Self::Vector(number),
            ('M', offset @ 0..0x1000_0000) => Self::Stack(offset),
            ('N', _) => Self::Nowhere,
            _ => return Err(PyValueError::new_err("there is no such place for an argument")),
        })
    }
}

#[derive(Default)]
pub struct Frame {
    pub registers: Arguments,
    pub stack: Vec<u8>,
}

impl Frame {
    #[inline]
    pub fn put(&mut self, slot: Slot, word: u64) {
        match slot {
            Slot::Integer(number) => self.registers.integer[number] = word,
            Slot::Vector(half) => {
                self.registers.sse[half / 2][half % 2] = word;
                self.registers.sse_count = self.registers.sse_count.max(half as u64 / 2 + 1);
            }
            Slot::Stack(offset) => {
                self.stack.resize(self.stack.len().max(offset + 8), 0);
                self.stack[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
            }
            Slot::Nowhere => {}
        }
    }

    pub fn put_bytes(&mut self, slots: &[Slot], bytes: &[u8]) {
        for (&slot, part) in slots.iter().zip(bytes.chunks(8)) {
            self.put(slot, u64::from_le_bytes(std::array::from_fn(|index| part.get(index).copied().unwrap_or(0))));
        }
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> u64 {
        match slot {
            Slot::Integer(number) => self.registers.integer[number],
            Slot::Stack(offset) => {
                self.stack.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_le_bytes(*it))
            }
            Slot::Vector(_) | Slot::Nowhere => 0,
        }
    }
}

#[inline]
pub fn take(results: &Results, slot: Slot) -> u64 {
    match slot {
        Slot::Integer(number) => results.integer[number % 2],
        Slot::Vector(half) => results.sse[half / 2 % 2][half % 2],
        Slot::Stack(_) | Slot::Nowhere => 0,
    }
}
