//! What Linux would keep for a process and for a thread, and one system call in progress.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sfi_core::arch::interrupted::Interrupted;
use sfi_core::instance::{Caller, Instance};
use sfi_core::threads::group::ThreadGroup;
use sfi_core::threads::task::Task;
use sfi_memory::Memory;
use sfi_module::halt::{Failure, Halt, Outcome};
use sfi_module::{Cause, FaultKind, LoadedModule};
use sfi_os::spawn::JoinHandle;
use sfi_os::sync::{Mutex, MutexGuard, fork, locked};

use crate::files::{File, Start, Table};
use crate::given::GivenList;
use crate::grants::Grants;
use crate::pending::{Queue, is_ignored};
use crate::signal_stack::SignalStack;
use crate::timers::Timers;

/// What the kernel would keep for a process.
#[derive(Default)]
pub struct Process {
    pub common: Arc<Mutex<Common>>,
    /// Whether it has ever had a thread for its timers.
    pub has_timers: AtomicBool,
    pub refused_code: AtomicBool,
    /// The last few refused calls, oldest first.
    pub refusals: Mutex<Vec<String>>,
    pub mapping_queue: Mutex<()>,
    /// No other lock is taken while this one is held.
    pub shared_copies: Mutex<Vec<SharedCopy>>,
}

/// Pages that were mapped with `MAP_SHARED` from a file that the domain may write.
#[derive(Clone)]
pub struct SharedCopy {
    pub pages: Range<u32>,
    /// Of the first page, in the file.
    pub offset: u64,
    /// With its device.
    pub inode: (u64, u64),
    pub file: Arc<File>,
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
    pub timers: Timers,
    /// It ends when it finds that it is not here.
    pub timer_thread: Option<TimerThread>,
}

pub struct TimerThread {
    pub handle: JoinHandle,
    /// Of forks.
    pub generation: u64,
    /// The domain's first thread.
    pub first: Arc<Task>,
}

impl TimerThread {
    pub fn is_in_this_process(&self) -> bool {
        self.generation == fork::generation()
    }
}

impl Common {
    pub fn expire_timers(&mut self) {
        let Some(TimerThread { first, .. }) = &self.timer_thread else { return };
        let action = |signal| self.actions.get(&signal).copied().unwrap_or_default();
        self.timers.expire(&mut self.signals, first, |signal| is_ignored(signal, action(signal)));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let thread = self.has_timers.get_mut().then(|| locked(&self.common).timer_thread.take()).flatten();
        match thread {
            Some(thread) if thread.is_in_this_process() => {
                thread.handle.unpark();
                thread.handle.join();
            }
            // Its share of `common` will never be dropped, and must not keep the files open.
            Some(thread) => {
                std::mem::forget(thread);
                let _dropped_after_the_lock = std::mem::take(&mut *locked(&self.common));
            }
            None => {}
        }
    }
}

/// What a handler has interrupted, besides what its frame holds.
pub struct Interruption {
    /// The frame's offset.
    pub frame: u32,
    pub processor: Box<Interrupted>,
    /// Without threads, this is where guards keep what they have borrowed.
    pub spill_page: Option<Vec<u8>>,
}

/// Why a write has failed.
#[derive(Clone, Copy)]
pub enum FailedWrite {
    /// It was to standard output or error, which the domain does not have.
    NoStream,
    Errno(Errno),
}

/// What the kernel would keep for a thread.
#[derive(Default)]
pub struct ThreadState {
    pub process: Arc<Process>,
    pub signal_stack: SignalStack,
    /// The mask to go back to after the handler that ends a `sigsuspend`.
    pub suspended_mask: Option<u64>,
    /// For each handler in progress. Oldest first.
    pub interrupted: Vec<Interruption>,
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
    /// The worst since the host last asked.
    pub failed_write: Cell<Option<FailedWrite>>,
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
        let state = Self::default();
        locked(&state.process.common).descriptors = Table::new(grants);
        state
    }

    pub fn sibling(&self, clear_address: u64) -> Self {
        Self { process: self.process.clone(), clear_address, has_thread_pointer: true, ..Self::default() }
    }

    pub fn of(state: &dyn Any) -> &Self {
        state.downcast_ref().expect("the arbiter made it")
    }
}

/// For a wait that nothing could end.
pub fn deadlock() -> Failure {
    Halt::Fault(Cause::new(FaultKind::Deadlock)).into()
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
    /// When the call's wait ends on the monotonic clock, which an earlier try of it may have settled.
    pub wait_end: Option<Duration>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(grants: &'a Grants, instance: &'a mut Instance) -> Self {
        let Caller { state, memory, module, task, threads, thread_pointer, has_met_host } = Caller::of(instance);
        let state = state.downcast_mut().expect("the arbiter made it");
        Self { state, task, memory, grants, module, threads, thread_pointer, has_met_host, wait_end: None }
    }

    pub fn has_timers(&self) -> bool {
        self.state.process.has_timers.load(Relaxed)
    }

    /// Whether the domain has no other thread, and no signal can come to this one.
    pub fn is_alone(&self) -> bool {
        // A timer that has just stopped has left its signal.
        self.threads.is_none()
            && !(self.has_timers() && self.common().timers.time_to_next().is_some())
            && self.task.due() == 0
    }

    pub fn task_with_id(&self, id: u32) -> Option<Arc<Task>> {
        if id == self.task.id { Some(self.task.clone()) } else { self.threads?.find(|task| task.id == id) }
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
