//! One domain, and the glue in it that runs the library. `rpc-stubs/sfi_stubs/proxy/support/glue.s` is the other half.
//!
//! The glue is no more trusted than the library. All that is read here is checked by whoever uses it.

use std::sync::Arc;
use std::time::Duration;

use sfi_loader::sync::{Mutex, cancellation, locked};
use sfi_loader::{Arguments, Config, Domain, Entered, Error, Function, Guest, Module, Results, SharedDomain};
use sfi_marshal::REGISTER_WORDS;

use crate::windows::Windows;

/// As large as a thread's, and then smaller ones for calls from callbacks.
const STACK_SIZES: [usize; 2] = [8 << 20, 1 << 20];
const THUNK_COUNT: usize = 256;

/// The words of a *record*, which is at the top of each stack. Its first two are the glue's own.
const FUNCTION: usize = 2;
const ERRNO: usize = 3;
const STACK_ARGUMENTS: usize = 4;
const INTEGERS: usize = 5;
const VECTORS: usize = INTEGERS + REGISTER_WORDS;
const RESULTS: usize = VECTORS + 16;
const RECORD_WORDS: usize = RESULTS + 6;
/// The stack arguments below it are aligned to this.
const ALIGN: usize = 64;

/// What the library has left in a record.
pub struct Record([[u8; 8]; RECORD_WORDS]);

impl Record {
    #[inline]
    pub fn read(callee: &Guest, address: u64) -> Result<Self, Error> {
        let mut record = Self([[0; 8]; _]);
        callee.memory().read_into(address, record.0.as_flattened_mut()).map(|()| record)
    }

    #[inline]
    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.0[index])
    }

    pub fn errno(&self) -> i32 {
        self.word(ERRNO) as i32
    }

    /// Of a callback, with the address of the rest.
    pub fn arguments(&self) -> (Arguments, u64) {
        let integer = std::array::from_fn(|index| self.word(INTEGERS + index));
        let sse = std::array::from_fn(|index| [0, 1].map(|half| self.word(VECTORS + 2 * index + half)));
        (Arguments { integer, sse, sse_count: 0 }, self.word(STACK_ARGUMENTS))
    }

    pub fn results(&self) -> Results {
        let [rax, rdx, a, b, c, d] = std::array::from_fn(|index| self.word(RESULTS + index));
        Results { integer: [rax, rdx], sse: [[a, b], [c, d]], ..Results::default() }
    }

    /// Gives the library a callback's results.
    pub fn answer(callee: &mut Guest, address: u64, results: &Results, errno: i32) -> Result<(), Error> {
        let ([rax, rdx], [[a, b], [c, d]]) = (results.integer, results.sse);
        write_words(callee, address + 8 * ERRNO as u64, [errno as u64])?;
        write_words(callee, address + 8 * RESULTS as u64, [rax, rdx, a, b, c, d])
    }
}

fn write_words<const N: usize>(callee: &mut Guest, address: u64, words: [u64; N]) -> Result<(), Error> {
    callee.memory_mut().write(address, words.map(u64::to_le_bytes).as_flattened())
}

#[derive(Default)]
struct Stacks {
    /// Their records' addresses, with the place that each has in the order of making. The first made is the last here.
    unused: Vec<(usize, u64)>,
    made: usize,
}

/// A stack that a call has.
#[derive(Clone, Copy)]
pub struct Stack {
    order: usize,
    pub record: u64,
}

pub struct Tenant {
    domain: SharedDomain,
    start: Function,
    resume: Function,
    stacks: Mutex<Stacks>,
    pub windows: Arc<Windows>,
}

impl Tenant {
    pub fn new(module: &Module, config: &Config) -> Result<Self, Error> {
        Ok(Self {
            start: module.function("sfi_proxy_start")?,
            resume: module.function("sfi_proxy_resume")?,
            domain: SharedDomain::new(Domain::new(module, config)?),
            stacks: Mutex::default(),
            windows: Arc::default(),
        })
    }

    /// No call may be in progress.
    pub fn reset(&self) -> Result<(), Error> {
        *locked(&self.stacks) = Stacks::default();
        self.windows.forget();
        self.domain.reset()
    }

    /// Waits for any other thread, which is there only if objects have had to share a domain.
    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>, Error> {
        const SPINS: u32 = 100;
        for attempt in 0.. {
            match self.domain.enter() {
                Err(Error::Busy) if self.domain.is_lost() => break,
                Err(Error::Busy) if attempt < SPINS => std::thread::yield_now(),
                Err(Error::Busy) => cancellation::sleep(Duration::from_micros(100)),
                outcome => return outcome,
            }
        }
        Err(Error::invalid("another thread was using it as the program forked"))
    }

    pub fn take_stack(&self, callee: &mut Guest) -> Result<Stack, Error> {
        let mut stacks = locked(&self.stacks);
        if let Some((order, record)) = stacks.unused.pop() {
            return Ok(Stack { order, record });
        }
        let order = stacks.made;
        stacks.made += 1;
        drop(stacks);
        let size = STACK_SIZES[usize::from(order != 0 && !callee.memory().has_threads())];
        match callee.call(callee.module().function("sfi_proxy_new_stack")?, [size as u64])? {
            0 => Err(Error::OutOfMemory(size)),
            bottom => Ok(Stack {
                order,
                record: bottom.wrapping_add((size - (RECORD_WORDS * 8).next_multiple_of(ALIGN)) as u64),
            }),
        }
    }

    pub fn give_back(&self, Stack { order, record }: Stack) {
        let unused = &mut locked(&self.stacks).unused;
        unused.insert(unused.partition_point(|other| other.0 > order), (order, record));
    }

    /// Runs the function with this stub's number, until it returns or asks for the callback whose number this gives.
    #[inline]
    pub fn start(
        &self,
        callee: &mut Guest,
        stack: Stack,
        function: usize,
        (registers, stack_words): (&Arguments, &[u64]),
        errno: i32,
    ) -> Result<Option<usize>, Error> {
        let mut record = [[0; 8]; RESULTS];
        (record[FUNCTION], record[ERRNO]) = ((function as u64).to_le_bytes(), (errno as u64).to_le_bytes());
        let given = registers.integer.iter().chain(registers.sse[..registers.sse_count as usize].as_flattened());
        given.enumerate().for_each(|(index, word)| record[INTEGERS + index] = word.to_le_bytes());
        callee.memory_mut().write(stack.record, record.as_flattened())?;
        let pointer = stack.record.wrapping_sub((8 * stack_words.len()).next_multiple_of(ALIGN) as u64);
        for (address, &word) in (pointer..).step_by(8).zip(stack_words) {
            write_words(callee, address, [word])?;
        }
        Ok((callee.call(self.start, [stack.record, pointer])? as u32 as usize).checked_sub(1))
    }

    /// The same, once a callback has been [answered](Record::answer).
    pub fn resume(&self, callee: &mut Guest, stack: Stack) -> Result<Option<usize>, Error> {
        Ok((callee.call(self.resume, [stack.record])? as u32 as usize).checked_sub(1))
    }
}

pub fn thunk(callee: &Guest, number: usize) -> Result<u64, Error> {
    if number >= THUNK_COUNT {
        return Err(Error::Invalid(format!("the library already has {THUNK_COUNT} different callbacks")));
    }
    callee.memory().read(callee.variable("sfi_proxy_thunks")? + 8 * number as u64).map(u64::from_le_bytes)
}
