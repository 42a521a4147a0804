//! A call that is remembered, so that it can be made again in another domain.

use sfi_loader::Arguments;
use sfi_marshal::description::{Described, Passes};
use sfi_marshal::{Call, Words};

use crate::program;

pub struct Recipe {
    /// The stub's number.
    pub function: usize,
    pub described: &'static Described,
    pub registers: Arguments,
    pub words: Words,
    /// What the words point to, once the program's own may go.
    pub inputs: Vec<Vec<u8>>,
}

impl Recipe {
    /// `call` is the one that has just been made.
    pub fn copy_inputs(&mut self, call: &Call) {
        for pointer in &self.described.pointers {
            let address = self.words[pointer.at];
            let passes = if let Passes::Kept(kept) = pointer.passes.bare() { &kept.of } else { pointer.passes.bare() };
            let copy = match passes {
                _ if address == 0 => continue,
                Passes::String => program::with_string(address, |text| text.to_bytes_with_nul().to_vec()),
                Passes::Buffer(buffer) => {
                    let count = call.count_of_arguments(&buffer.count).expect("the call has copied as much");
                    program::with_bytes(address, count as usize * buffer.step, <[u8]>::to_vec)
                }
                _ => continue,
            };
            self.words[pointer.at] = copy.as_ptr().expose_provenance() as u64;
            self.inputs.push(copy);
        }
    }
}
