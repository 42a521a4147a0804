//! The registers and the stack of one call. `py/sfi/stubs/abi.py` says where each value goes.

use sfi_core::arch::registers::{Arguments, Results};
use sfi_guest::Guest;
use sfi_module::{Error, Function};

use crate::scratch::Scratch;
use crate::words::{REGISTER_WORDS, set_word};

/// Where one eightbyte is.
#[derive(Clone, Copy)]
pub enum Place {
    /// Numbered as in a [description](crate::description).
    Word(usize),
    /// The halves of the vector registers are numbered in order.
    Vector(usize),
    /// It is all padding.
    Nowhere,
}

impl Place {
    #[inline]
    pub fn of_results(self, results: &Results) -> u64 {
        match self {
            Self::Word(number) => results.integer[number % 2],
            Self::Vector(half) => results.sse[half / 2 % 2][half % 2],
            Self::Nowhere => 0,
        }
    }
}

#[derive(Default)]
pub struct Frame {
    pub registers: Arguments,
    stack: Vec<u8>,
}

impl Frame {
    pub fn new(registers: Arguments, stack: &[u64]) -> Self {
        Self { registers, stack: stack.iter().flat_map(|word| word.to_le_bytes()).collect() }
    }

    #[inline]
    pub fn put(&mut self, place: Place, word: u64) {
        match place {
            Place::Word(number @ ..REGISTER_WORDS) => self.registers.integer[number] = word,
            Place::Word(number) => {
                let offset = (number - REGISTER_WORDS) * 8;
                self.stack.resize(self.stack.len().max(offset + 8), 0);
                set_word(&mut self.stack, offset, word);
            }
            Place::Vector(half) => {
                self.registers.sse[half / 2][half % 2] = word;
                self.registers.sse_count = self.registers.sse_count.max(half as u64 / 2 + 1);
            }
            Place::Nowhere => {}
        }
    }

    /// Zeros fill the last eightbyte.
    pub fn put_bytes(&mut self, places: &[Place], bytes: &[u8]) {
        for (&place, part) in places.iter().zip(bytes.chunks(8)) {
            self.put(place, u64::from_le_bytes(std::array::from_fn(|index| part.get(index).copied().unwrap_or(0))));
        }
    }

    /// Zero if nothing has been put there.
    #[inline]
    pub fn get(&self, place: Place) -> u64 {
        match place {
            Place::Word(number @ ..REGISTER_WORDS) => self.registers.integer[number],
            Place::Word(number) => {
                self.stack.as_chunks().0.get(number - REGISTER_WORDS).map_or(0, |&word| u64::from_le_bytes(word))
            }
            Place::Vector(half) => self.registers.sse[half / 2][half % 2],
            Place::Nowhere => 0,
        }
    }

    #[inline]
    pub fn call(&self, callee: &mut Guest, function: Function, x87_results: usize) -> Result<Results, Error> {
        callee.call_with(function, &self.registers, &self.stack, x87_results)
    }

    /// For a host that has no room of its own to pass for a result in memory. Gives that result's bytes.
    pub fn call_with_hidden_pointer(
        &mut self,
        callee: &mut Guest,
        function: Function,
        (size, align): (usize, usize),
    ) -> Result<Vec<u8>, Error> {
        let mut scratch = Scratch::default();
        let outcome = scratch.reserve(callee, size, align).and_then(|room| {
            self.put(Place::Word(0), room);
            self.call(callee, function, 0)?;
            callee.memory().read_vec(room, size)
        });
        let released = scratch.release(callee);
        outcome.and_then(|bytes| released.map(|()| bytes))
    }
}
