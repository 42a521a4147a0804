//! The arbiter: what a domain's system calls mean. `dispatch` lists those that it offers.
//!
//! Others may write the domain's memory meanwhile. So whatever is checked is copied out first, and only
//! buffers whose content does not matter go to the kernel in place.

mod closing;
mod descriptors;
mod directories;
mod dispatch;
mod futex;
#[allow(unsafe_code)]
pub mod kernel;
mod links;
mod mappings;
mod names;
mod paths;
mod process;
mod signals;
mod time;
mod trace;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst, fence};

use libc::{c_int, c_long};
use rustix::io::Errno;
use sfi_verifier::layout::CPUID_SYSCALL;

pub use closing::OpenFile;
pub use descriptors::MAX_DESCRIPTORS;
pub use directories::{Directory, refuse_procfs};
pub use process::{MisplacedThreadPointer, USER};
use signals::Sequel;
pub use trace::Trace;

use crate::guest::Halt;
use crate::host::stack;
use crate::sync::cancellation;
use crate::sync::{Mutex, MutexGuard, locked};
use crate::threads::{Task, Threads};
use crate::x86::gates::Resume;
use crate::x86::interrupted::{Interrupted, Saved};
use crate::x86::registers::{RAX, Registers, SYSCALL_ARGUMENTS};
use crate::{Config, Error, Guest, HostError, Memory, Module};

pub const NO_NEW_CODE: &str = "making code at run time is not possible in a domain";

/// A system call as the module made it, by Linux's x86-64 numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Syscall {
    pub number: u64,
    pub arguments: [u64; 6],
}

/// What a hook makes of a system call.
#[derive(Debug)]
pub enum Verdict {
    /// Leaves it to the next hook, and then to the arbiter's own rules.
    Pass,
    /// Fails it with this `errno`.
    Refuse(i32),
    /// Completes it with this result.
    Answer(u64),
    /// Ends the host's call.
    Stop(HostError),
}

pub enum Failure {
    /// With the reason, if the refusal is the arbiter's and not the kernel's.
    Errno(Errno, Option<&'static str>),
    Halt(Halt),
}

pub type Outcome<T = u64> = Result<T, Failure>;

pub fn refusal(errno: Errno, reason: &'static str) -> Failure {
    Failure::Errno(errno, Some(reason))
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno, None)
    }
}

impl From<Halt> for Failure {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        refusal(Errno::FAULT, "an argument is not in the domain's memory")
    }
}

/// What the kernel would keep for a process.
#[derive(Default)]
struct Process {
    common: Mutex<Common>,
    /// Signals that no thread would take when they were sent.
    pending: AtomicU64,
    refused_code: AtomicBool,
    mapping_queue: Mutex<()>,
}

/// Nothing blocks while this is locked.
#[derive(Default)]
struct Common {
    descriptors: descriptors::Table,
    /// None until it is needed.
    working_directory: Option<paths::Start>,
    umask: u32,
    /// The kernel's `struct sigaction`: handler, flags, restorer and mask.
    actions: BTreeMap<c_int, [u64; 4]>,
}

/// What the kernel would keep for a thread.
pub struct Arbiter {
    process: Arc<Process>,
    pub task: Arc<Task>,
    /// The alternate stack's start and size.
    signal_stack: Option<(u64, u64)>,
    /// The mask to go back to after the handler that ends a `sigsuspend`.
    suspended_mask: Option<u64>,
    /// With threads, for each handler in progress, by the offset of its frame. Oldest first.
    interrupted: Vec<(u32, Box<Interrupted>)>,
    /// Left by `sigreturn`.
    handler_return: (Sequel, Option<Box<Interrupted>>),
    /// The word to clear, and the mutexes to mark, when the thread ends.
    clear_address: u64,
    robust_list: u64,
    has_thread_pointer: bool,
    /// During start-up, the answer to the first request for one word, which glibc's `malloc` makes.
    pub first_random_word: Option<u64>,
    /// Set when a call that is usually [repeatable](Call::is_repeatable) was not.
    is_unrepeatable: bool,
}

impl Arbiter {
    /// For a domain's first thread.
    pub fn new(config: &Config) -> Self {
        let common = Common { descriptors: descriptors::Table::new(config), umask: 0o022, ..Common::default() };
        Self::of(Arc::new(Process { common: Mutex::new(common), ..Process::default() }), Arc::new(Task::first()))
    }

    pub fn sibling(&self, task: Arc<Task>, clear_address: u64) -> Self {
        Self { clear_address, has_thread_pointer: true, ..Self::of(self.process.clone(), task) }
    }

    fn of(process: Arc<Process>, task: Arc<Task>) -> Self {
        Self {
            process,
            task,
            signal_stack: None,
            suspended_mask: None,
            interrupted: Vec::new(),
            handler_return: Default::default(),
            clear_address: 0,
            robust_list: 0,
            has_thread_pointer: false,
            first_random_word: None,
            is_unrepeatable: false,
        }
    }

    pub fn is_sibling_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.process, &other.process)
    }

    /// Whether a handler of the module's may still return to registers that the loader has kept.
    pub fn has_interrupted_code(&self) -> bool {
        !self.interrupted.is_empty()
    }

    pub fn was_refused_code(&self) -> bool {
        self.process.refused_code.load(Relaxed)
    }
}

/// One system call in progress.
struct Call<'a> {
    state: &'a mut Arbiter,
    memory: &'a mut Memory,
    config: &'a Config,
    module: &'a Module,
    threads: Option<&'a Threads>,
    thread_pointer: u64,
    /// Whether start-up could run again with nobody the wiser.
    is_early: bool,
}

impl<'a> Call<'a> {
    fn new(guest: &'a mut Guest) -> Self {
        let is_early = !guest.has_met_host;
        Self {
            state: &mut guest.arbiter,
            memory: &mut guest.memory,
            config: &guest.config,
            module: &guest.module,
            thread_pointer: guest.thread_pointer,
            threads: guest.member.as_ref().map(|member| &*member.threads),
            is_early,
        }
    }
}

/// Serves the system call in the registers, and leaves in them the result and where to go on.
pub fn serve(guest: &mut Guest, saved: &mut Saved) -> Result<Resume, Halt> {
    loop {
        let registers = &mut saved.frame.registers;
        let syscall = Syscall {
            // The kernel too looks only at %eax.
            number: (registers.general[RAX] as u32).into(),
            arguments: SYSCALL_ARGUMENTS.map(|register| registers.general[register]),
        };
        if syscall.number == u64::from(CPUID_SYSCALL) {
            registers.general[RAX] = returned(Call::new(guest).cpuid(syscall.arguments))?;
            // A nudge would seldom find a thread that keeps asking in its own code.
            if guest.threads().is_some() {
                Call::new(guest).deliver_signal(Some(syscall), saved)?;
            }
            return Ok(Resume::AtRcx);
        }
        // This call may be one that a wrapper makes after an outer call's `sigreturn`.
        let outer = std::mem::take(&mut guest.arbiter.handler_return);
        let result = guest.syscall_through_wrappers(syscall, registers);
        let (sequel, kept) = std::mem::replace(&mut guest.arbiter.handler_return, outer);
        registers.general[RAX] = result?;
        kept.inspect(|kept| saved.put_back(kept));
        match sequel {
            Sequel::Return => return Call::new(guest).deliver_signal(Some(syscall), saved).map(|()| Resume::AtRcx),
            Sequel::Resume => return Ok(Resume::AtRip),
            // A forged frame can ask for `sigreturn` again and again.
            Sequel::Restart => crate::host::supervision::checkpoint()?,
        }
    }
}

/// Sends a thread that is paused at a legal target to the handler of a pending signal, if there is one.
pub fn interrupt(guest: &mut Guest, saved: &mut Saved) -> Result<(), Halt> {
    Call::new(guest).deliver_signal(None, saved)
}

/// For a thread that has ended its call or blocked every signal. A sender marks a signal and then looks for a taker, and
/// this does the opposite, so one sees the other.
#[inline(always)]
pub fn give_up_signals(guest: &mut Guest) {
    // With the bias there is no taker, and a sender has to revoke it first.
    if !guest.member.as_ref().is_some_and(|member| member.threads.is_biased_to(member.owner)) {
        fence(SeqCst);
        Call::new(guest).pass_signals_on();
    }
}

/// Applies the arbiter's own rules.
pub fn perform(guest: &mut Guest, syscall: Syscall, registers: &mut Registers) -> Outcome {
    stack::with_room_for_system_call(|| apply_rules(guest, syscall, registers))
}

/// Its frame is large, and must not be part of its caller's.
#[inline(never)]
fn apply_rules(guest: &mut Guest, syscall: Syscall, registers: &mut Registers) -> Outcome {
    let _cancellation = cancellation::postpone();
    let outcome = match syscall.number as c_long {
        libc::SYS_rt_sigreturn => Call::new(guest).sigreturn(registers),
        libc::SYS_exit => Err(guest.exit_thread(syscall.arguments[0])),
        libc::SYS_clone | libc::SYS_clone3 => {
            Call::new(guest).clone_request(syscall).and_then(|request| guest.clone_thread(request, registers))
        }
        _ => Call::new(guest).dispatch(syscall),
    };
    guest.has_met_host |= guest.arbiter.is_unrepeatable || !Call::is_repeatable(syscall.number);
    outcome
}

/// Does what the kernel does as a thread ends.
pub fn announce_exit(guest: &mut Guest) {
    Call::new(guest).announce_exit();
}

pub fn negated(errno: Errno) -> u64 {
    -i64::from(errno.raw_os_error()) as u64
}

pub fn returned(outcome: Outcome) -> Result<u64, Halt> {
    match outcome {
        Ok(result) => Ok(result),
        Err(Failure::Errno(errno, _)) => Ok(negated(errno)),
        Err(Failure::Halt(halt)) => Err(halt),
    }
}

impl Call<'_> {
    fn common(&self) -> MutexGuard<'_, Common> {
        locked(&self.state.process.common)
    }

    fn words<const N: usize>(&self, address: u64) -> Outcome<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.memory.read_into(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    fn put_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        self.memory.write(address, words.map(u64::to_le_bytes).as_flattened())?;
        Ok(0)
    }

    /// For results that the caller may decline with a null pointer.
    fn offer_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        if address == 0 { Ok(0) } else { self.put_words(address, words) }
    }
}
