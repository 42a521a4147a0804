//! The list of a domain's threads, and stopping them all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use sfi_module::Error;
use sfi_os::after_fork::AfterFork;
use sfi_os::spawn::JoinHandle;
use sfi_os::sync::{Mutex, MutexGuard, cancellation, fork, locked};
use sfi_os::watchdog::{self, BETWEEN_WAKES, Watch};

use crate::threads::bias::{Bias, Owner};
use crate::threads::task::{FIRST_ID, Task};

/// Linux's own bound. A futex word has room for more.
const LAST_ID: u32 = 1 << 22;

pub struct ThreadGroup {
    limit: usize,
    is_stopped: AtomicBool,
    /// Whether a host thread has ended, and left its slot.
    pub has_exited: AtomicBool,
    /// The generation of forks in which it can be used.
    forks: AtomicU64,
    pub bias: Bias,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    tasks: BTreeMap<u32, Arc<Task>>,
    last_id: u32,
    /// One if the first thread only makes slots, and so does not count.
    pub spawners: usize,
    pub handles: Vec<JoinHandle>,
    /// Why the domain stopped, for each call that was in progress then, and under `None` until some call is told.
    errors: BTreeMap<Option<u32>, Error>,
}

impl ThreadGroup {
    pub fn new(limit: usize) -> Self {
        let (is_stopped, has_exited) = (AtomicBool::new(true), AtomicBool::new(false));
        Self {
            limit,
            is_stopped,
            has_exited,
            forks: fork::generation().into(),
            bias: Bias::default(),
            state: Mutex::default(),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// A thread that a fork left behind may hold any of the module's locks, and be half-way through any change.
    #[inline]
    pub fn check_process(&self) -> Result<(), Error> {
        match self.forks.load(Relaxed) == fork::generation() {
            true => Ok(()),
            false => {
                Err(Error::invalid("a domain with threads cannot be used after a fork that left one of them behind"))
            }
        }
    }

    /// For the child of a fork. It holds for that process's children too.
    pub fn refuse_process(&self) {
        self.forks.store(u64::MAX, Relaxed);
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst) || self.forks.load(Relaxed) != fork::generation()
    }

    /// For a call that has just published itself. If this is true, any [`stop`](Self::stop) will find the call.
    pub fn admits_call(&self) -> bool {
        fence(SeqCst);
        !self.is_stopped()
    }

    pub fn count(&self) -> usize {
        let state = self.state();
        state.tasks.len().saturating_sub(state.spawners)
    }

    /// From now on the first thread only gets the host's threads theirs, and does not count.
    pub fn reserve_first_thread(&self) {
        self.state().spawners = 1;
        self.bias.give_up(Owner::FIRST_THREAD);
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn find(&self, wanted: impl Fn(&Task) -> bool) -> Option<Arc<Task>> {
        self.state().tasks.values().find(|task| wanted(task)).cloned()
    }

    /// For a thread that has shown that it is inside, before it runs the module or touches its memory.
    #[inline]
    pub fn revoke_bias(&self) -> Result<(), Error> {
        self.bias.revoke(|| self.find(|task| task.runs_biased.load(Acquire)))
    }

    /// None at the limit.
    pub fn enlist(&self, is_own: bool, parent: &Task) -> Option<Arc<Task>> {
        let mut state = self.state();
        if state.tasks.len() >= self.limit.saturating_add(state.spawners) {
            return None;
        }
        let id = (state.last_id + 1..LAST_ID).chain(FIRST_ID + 1..LAST_ID).find(|id| !state.tasks.contains_key(id))?;
        let task = Arc::new(Task { id, is_own, blocked: parent.blocked.load(Relaxed).into(), ..parent.sibling() });
        state.last_id = id;
        state.tasks.insert(id, task.clone());
        Some(task)
    }

    pub fn strike_off(&self, task: &Task) {
        self.state().tasks.remove(&task.id);
    }

    /// Ends every thread's call. Only the first error is kept.
    ///
    /// A call publishes itself and then looks at `is_stopped`. This does the opposite, so one sees the other.
    pub fn stop(&self, error: &Error, stopper: &Task) {
        if self.check_process().is_err() {
            return;
        }
        let state = &mut *self.state();
        if self.is_stopped.swap(true, SeqCst) {
            return;
        }
        let copy = || error.passed_on().unwrap_or(Error::NeedsReset);
        for task in state.tasks.values() {
            if (task.id == stopper.id || watchdog::cancel(&task.call, true)) && !task.is_own {
                state.errors.insert(Some(task.id), copy());
            }
        }
        state.errors.insert(None, copy());
    }

    /// Why the domain stopped, if this thread is one to tell the host.
    ///
    /// A call must ask while it is still published, or [`stop`](Self::stop) may pass it over.
    pub fn take_error(&self, task: &Task) -> Option<Error> {
        if let Err(error) = self.check_process() {
            return Some(error);
        }
        let errors = &mut self.state().errors;
        (!task.is_own).then(|| errors.remove(&Some(task.id)).or(errors.remove(&None)))?
    }

    /// Cancels the host's calls, and says whether there were any.
    pub fn cancel(&self) -> bool {
        let cancel = |task: &&Arc<Task>| !task.is_own && watchdog::cancel(&task.call, true);
        self.check_process().is_ok() && self.state().tasks.values().filter(cancel).count() != 0
    }

    /// Stops the module's own threads and waits for them, host functions and all. No host may be in a call.
    pub fn end(self: &Arc<Self>) {
        if self.check_process().is_err() {
            // The handles are of threads that this process never had.
            return std::mem::forget(self.clone());
        }
        let mut state = self.state();
        self.is_stopped.store(true, SeqCst);
        let (tasks, handles) = (std::mem::take(&mut state.tasks), std::mem::take(&mut state.handles));
        let errors = std::mem::take(&mut state.errors);
        drop((state, errors));
        // One of them may be here, if its host function has dropped the domain.
        let others = handles.into_iter().filter(|handle| !handle.is_current());
        for handle in others {
            while !handle.is_finished() {
                tasks.values().for_each(|task| _ = watchdog::cancel(&task.call, false));
                cancellation::sleep(BETWEEN_WAKES);
            }
            handle.join();
        }
    }

    /// After [`end`](Self::end), for a new start.
    pub fn begin(&self, first: Arc<Task>) {
        let mut state = self.state();
        (state.tasks, state.last_id) = ([(FIRST_ID, first)].into(), FIRST_ID);
        self.has_exited.store(false, Relaxed);
        self.bias.forget();
        self.is_stopped.store(false, SeqCst);
    }
}

impl AfterFork for ThreadGroup {
    fn in_child(&self, survivor: &Watch) {
        let State { tasks, handles, .. } = &mut *self.state();
        // A stop leaves tasks whose threads have ended. An exit leaves, for a moment, a thread that has no task.
        let has_own = tasks.values().any(|task| task.is_own) && !handles.iter().all(JoinHandle::is_finished);
        let is_calling = tasks.values().any(|task| survivor.is_another_s(&task.call));
        let is_whole = !(has_own || is_calling || handles.iter().any(JoinHandle::is_current));
        if is_whole && self.forks.compare_exchange(fork::generation() - 1, fork::generation(), Relaxed, Relaxed).is_ok()
        {
            // This process never had those threads, so it can neither join nor detach them.
            handles.drain(..).for_each(std::mem::forget);
            self.bias.note_no_threads();
        }
    }
}
