//! What Linux would keep for a process and for a thread, and one system call in progress.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sfi_core::arch::interrupted::Interrupted;
use sfi_core::instance::{Caller, Instance};
use sfi_core::threads::group::ThreadGroup;
use sfi_core::threads::task::Task;
use sfi_memory::Memory;
use sfi_module::LoadedModule;
use sfi_module::halt::Outcome;
use sfi_os::sync::{Mutex, MutexGuard, locked};

use crate::files::{File, Start, Table};
use crate::given::GivenList;
use crate::grants::Grants;
use crate::pending::Queue;
use crate::signal_stack::SignalStack;

/// What the kernel would keep for a process.
#[derive(Default)]
pub struct Process {
    pub common: Mutex<Common>,
    pub refused_code: AtomicBool,
    /// The last few refused calls, oldest first.
    pub refusals: Mutex<Vec<String>>,
    pub mapping_queue: Mutex<()>,
}

/// Nothing blocks while this is locked.
#[derive(Default)]
pub struct Common {
    pub descriptors: Table,
    pub given: GivenList,
    /// By device and inode, the open files that have the domain's record locks.
    pub lock_holders: BTreeMap<(u64, u64), Vec<Arc<File>>>,
    /// None until it is needed.
    pub working_directory: Option<Start>,
    /// None while it is the host's.
    pub umask: Option<u32>,
    pub signals: Queue,
    /// The kernel's `struct sigaction`: handler, flags, restorer and mask.
    pub actions: BTreeMap<c_int, [u64; 4]>,
}

/// What the kernel would keep for a thread.
#[derive(Default)]
pub struct ThreadState {
    pub process: Arc<Process>,
    pub signal_stack: SignalStack,
    /// The mask to go back to after the handler that ends a `sigsuspend`.
    pub suspended_mask: Option<u64>,
    /// With threads, for each handler in progress, by the offset of its frame. Oldest first.
    pub interrupted: Vec<(u32, Box<Interrupted>)>,
    /// Left by `sigreturn`.
    pub handler_return: (Sequel, Option<Box<Interrupted>>),
    /// The word to clear, and the mutexes to mark, when the thread ends.
    pub clear_address: u64,
    pub robust_list: u64,
    pub has_thread_pointer: bool,
    /// During start-up, the answer to the first request for one word, which glibc's `malloc` makes.
    pub first_random_word: Option<u64>,
    /// Set when a call that is usually repeatable was not.
    pub is_unrepeatable: bool,
}

/// What follows a handler's return.
#[derive(Clone, Copy, Default)]
pub(super) enum Sequel {
    /// The system call that it followed is over.
    #[default]
    Return,
    Restart,
    /// It interrupted the module's own code.
    Resume,
}

impl ThreadState {
    pub fn first(grants: &Grants) -> Self {
        let common = Common { descriptors: Table::new(grants), ..Common::default() };
        Self { process: Arc::new(Process { common: Mutex::new(common), ..Process::default() }), ..Self::default() }
    }

    pub fn sibling(&self, clear_address: u64) -> Self {
        Self { process: self.process.clone(), clear_address, has_thread_pointer: true, ..Self::default() }
    }

    pub fn of(state: &dyn Any) -> &Self {
        state.downcast_ref().expect("the arbiter made it")
    }
}

/// One system call in progress.
pub struct Call<'a> {
    pub state: &'a mut ThreadState,
    pub task: &'a Arc<Task>,
    pub memory: &'a mut Memory,
    pub grants: &'a Grants,
    pub module: &'a LoadedModule,
    pub threads: Option<&'a ThreadGroup>,
    pub thread_pointer: u64,
    /// While it is false, start-up could run again with nobody the wiser.
    pub has_met_host: &'a mut bool,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(grants: &'a Grants, instance: &'a mut Instance) -> Self {
        let Caller { state, memory, module, task, threads, thread_pointer, has_met_host } = Caller::of(instance);
        let state = state.downcast_mut().expect("the arbiter made it");
        Self { state, task, memory, grants, module, threads, thread_pointer, has_met_host }
    }

    pub fn common(&self) -> MutexGuard<'_, Common> {
        locked(&self.state.process.common)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Outcome<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.memory.read_into(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    pub fn put_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        self.memory.write(address, words.map(u64::to_le_bytes).as_flattened())?;
        Ok(0)
    }

    /// For results that the caller may decline with a null pointer.
    pub fn offer_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        if address == 0 { Ok(0) } else { self.put_words(address, words) }
    }
}
