//! One call: its arguments go there, it runs, and its output and result come back.

use sfi_core::arch::registers::{Arguments, Results};
use sfi_guest::{Guest, SharedDomain};
use sfi_module::Error;

use crate::call::{Call, Plan, about, checked_size, in_region, size_of_array};
use crate::description::{Direction, Passes, Pointer, REGISTER_WORDS, mask_vectors, mask_words};
use crate::scratch::Scratch;

impl Plan {
    pub fn serve(&self, caller: &mut Guest, given: &Arguments, stack: u64, results: &mut Results) -> Result<(), Error> {
        let outcome = caller.visit(&self.callee).and_then(|mut callee| {
            let mut call = Call {
                plan: self,
                caller,
                callee: &mut callee,
                connection: None,
                scratch: Scratch::default(),
                copies: Vec::new(),
                structs: Vec::new(),
                outputs: Vec::new(),
                partial_outputs: Vec::new(),
            };
            let outcome = call.run(given, stack).map_err(|error| about(error, &self.name));
            let released = call.scratch.release(call.callee);
            outcome.and_then(|results| released.map(|()| results))
        });
        *results = outcome.map_err(|error| caller.link_error(self.callee.name(), error))?;
        Ok(())
    }
}

impl<'a> Call<'a> {
    fn run(&mut self, given: &Arguments, stack: u64) -> Result<Results, Error> {
        let (plan, described) = (self.plan, &self.plan.described);
        if self.callee.needs_reset() {
            return Err(Error::NeedsReset);
        }
        let mut theirs = [&plan.constants, &given.integer[..REGISTER_WORDS - plan.constants.len()]].concat();
        let on_stack = self.caller.memory().read_vec(stack, described.arguments.stack.len() * 8)?;
        theirs.extend(on_stack.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        mask_words(&mut theirs[..REGISTER_WORDS], &described.arguments.integers);
        mask_words(&mut theirs[REGISTER_WORDS..], &described.arguments.stack);

        let mut words = theirs.clone();
        for pointer in described.pointers.iter().filter(|pointer| pointer.at >= plan.constants.len()) {
            words[pointer.at] = self.argument(pointer, &theirs).map_err(|error| about(error, &pointer.name))?;
        }
        let mut arguments = Arguments { sse_count: described.arguments.vectors.len() as u64, ..*given };
        arguments.integer.copy_from_slice(&words[..REGISTER_WORDS]);
        mask_vectors(&mut arguments.sse, &described.arguments.vectors);
        let stack: Vec<_> = words[REGISTER_WORDS..].iter().flat_map(|word| word.to_le_bytes()).collect();

        let cross = || self.callee.call_with(plan.function, &arguments, &stack, described.x87_results);
        let mut results = SharedDomain::lend(self.caller, cross)?;
        mask_words(&mut results.integer, &described.results.integers);
        mask_vectors(&mut results.sse, &described.results.vectors);

        for output in &self.outputs {
            self.caller.memory_mut().copy_from(output.original, self.callee.memory(), output.copy, output.size)?;
        }
        self.structs_back()?;
        // After the structs, as a length may be behind one.
        for (pointer, copied) in std::mem::take(&mut self.partial_outputs) {
            let outcome = self.filled_back(&pointer.passes, copied, &theirs, results.integer[0]);
            outcome.map_err(|error| about(error, &pointer.name))?;
        }
        if let Some(passes) = &described.result {
            let result = self.result(passes, results.integer[0], &theirs);
            results.integer[0] = result.map_err(|error| about(error, "its result"))?;
        }
        self.end_twins()?;
        Ok(results)
    }

    fn argument(&mut self, pointer: &'a Pointer, words: &[u64]) -> Result<u64, Error> {
        let original = words[pointer.at];
        match &pointer.passes {
            _ if original == 0 => Ok(0),
            Passes::Struct { name, direction, ends } => self.struct_there(pointer, name, *direction, *ends, original),
            Passes::Buffer(buffer) => {
                let copied = self.buffer_there(buffer, original, self.count(&buffer.count, words, &[]))?;
                if buffer.filled.is_some() {
                    self.partial_outputs.push((pointer, copied));
                }
                Ok(copied.copy)
            }
            Passes::SharedBuffer(buffer) => {
                let size = size_of_array(self.count(&buffer.count, words, &[]), buffer.step);
                in_region(self.caller, self.callee, original, size, buffer.direction != Direction::In)
            }
            passes => self.there(passes, original),
        }
    }

    fn result(&mut self, passes: &Passes, pointer: u64, words: &[u64]) -> Result<u64, Error> {
        match *passes {
            Passes::Copy { ref count, step, is_owned } if pointer != 0 => {
                let size = count.as_ref().map(|count| checked_size(self.count(count, words, &[]), step)).transpose()?;
                self.copy_back(pointer, size, is_owned)
            }
            _ => self.back(passes, pointer),
        }
    }
}
