//! Threads inside a domain, for modules that passed the verifier's stricter rules.
//!
//! Each thread has a [`Guest`] of its own, and they have one map, table and arbiter between them. This
//! file keeps the list of them, and stops them all. `life` starts and ends them, `seats` gives one to
//! each of the host's threads, and `bias` makes calls quick while there is only one inside.

pub mod bias;
mod life;
#[allow(unsafe_code)]
pub mod seats;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bias::{Bias, Owner};
use life::Birth;
pub use life::CloneRequest;
use seats::Seats;

use crate::host::spawn::JoinHandle;
use crate::host::supervision;
use crate::sync::cancellation;
use crate::sync::{Mutex, MutexGuard, fork, locked};
use crate::x86::registers::Registers;
use crate::{Error, Guest};

/// The process's id, which is also its first thread's.
pub const FIRST_ID: u32 = 2;
/// Linux's own bound. A futex word has room for more.
const LAST_ID: u32 = 1 << 22;
const BETWEEN_NUDGES: Duration = Duration::from_micros(100);

/// The part of a domain's thread that its others use.
#[derive(Default)]
pub struct Task {
    pub id: u32,
    /// As a canceller's word: it finds the host thread during a call.
    pub call: AtomicUsize,
    /// Signals, as the module sees them.
    pub pending: AtomicU64,
    pub blocked: AtomicU64,
    /// During `sigwait`.
    pub awaited: AtomicU64,
    /// Whether the module started it, so that no host is waiting for it.
    pub is_own: bool,
    /// Whether it may be running the module's code with no guard against other threads.
    pub runs_biased: AtomicBool,
}

impl Task {
    pub fn first() -> Self {
        Self { id: FIRST_ID, ..Self::default() }
    }

    /// The signals for which it should be woken.
    #[inline]
    pub fn takes(&self) -> u64 {
        !self.blocked.load(SeqCst) | self.awaited.load(SeqCst)
    }
}

pub struct Threads {
    limit: usize,
    is_stopped: AtomicBool,
    /// Whether a host thread has ended, and left its seat.
    has_leavers: AtomicBool,
    forks: u64,
    bias: Bias,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tasks: BTreeMap<u32, Arc<Task>>,
    last_id: u32,
    /// One if the first thread only makes seats, and so does not count.
    ushers: usize,
    handles: Vec<JoinHandle>,
    /// Why the domain stopped, for each call that was in progress then, and under `None` until some call is told.
    errors: BTreeMap<Option<u32>, Error>,
}

/// What a [`Guest`] of a module with threads has besides.
pub struct Member {
    pub threads: Arc<Threads>,
    pub role: Role,
    pub owner: Owner,
}

pub enum Role {
    First,
    /// The first, while it makes a seat. It has the new thread once the module has asked for one.
    Usher(Option<Box<Birth>>),
    /// One that the module started.
    Own,
    /// A host thread's, which has not called yet.
    Unseated(Weak<Seats>),
    /// The same, on its way from `clone` to its start routine.
    Parking(Weak<Seats>),
    /// The same, with the registers that it had there.
    Seated(Weak<Seats>, Box<Registers>),
    /// The same, on its way from there to `exit`.
    Leaving,
}

impl Member {
    /// Takes the bias if no other thread is inside, and `has_other_writers` finds nobody else.
    pub fn try_bias(&self, has_other_writers: impl Fn() -> bool) {
        let serves_hosts = self.threads.state().ushers == 0;
        match &self.role {
            Role::First if serves_hosts => _ = self.threads.try_bias(self.owner, has_other_writers),
            Role::Seated(seats, _) if let Some(seats) = seats.upgrade() => seats.try_bias(has_other_writers),
            _ => {}
        }
    }
}

impl Threads {
    pub fn new(limit: usize) -> Self {
        let (is_stopped, has_leavers) = (AtomicBool::new(true), AtomicBool::new(false));
        Self {
            limit,
            is_stopped,
            has_leavers,
            forks: fork::generation(),
            bias: Bias::default(),
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// In the child of a fork the threads are gone, and may have left any lock held.
    #[inline]
    pub fn check_process(&self) -> Result<(), Error> {
        match self.forks == fork::generation() {
            true => Ok(()),
            false => Err(Error::invalid("a domain with threads cannot be used after a fork")),
        }
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst) || self.forks != fork::generation()
    }

    /// For a call that has just published itself. If this is true, any [`stop`](Self::stop) will find the call.
    pub fn admits_call(&self) -> bool {
        fence(SeqCst);
        !self.is_stopped()
    }

    pub fn count(&self) -> usize {
        let state = self.state();
        state.tasks.len().saturating_sub(state.ushers)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn find(&self, wanted: impl Fn(&Task) -> bool) -> Option<Arc<Task>> {
        self.state().tasks.values().find(|task| wanted(task)).cloned()
    }

    /// None at the limit.
    fn enlist(&self, is_own: bool, blocked: u64) -> Option<Arc<Task>> {
        let mut state = self.state();
        if state.tasks.len() >= self.limit.saturating_add(state.ushers) {
            return None;
        }
        let id = (state.last_id + 1..LAST_ID).chain(FIRST_ID + 1..LAST_ID).find(|id| !state.tasks.contains_key(id))?;
        let task = Arc::new(Task { id, is_own, blocked: blocked.into(), ..Task::default() });
        state.last_id = id;
        state.tasks.insert(id, task.clone());
        Some(task)
    }

    fn strike_off(&self, task: &Task) {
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
            if (task.id == stopper.id || supervision::cancel(&task.call, true)) && !task.is_own {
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
        let cancel = |task: &&Arc<Task>| !task.is_own && supervision::cancel(&task.call, true);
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
                tasks.values().for_each(|task| _ = supervision::cancel(&task.call, false));
                cancellation::sleep(BETWEEN_NUDGES);
            }
            handle.join();
        }
    }

    /// After [`end`](Self::end), for a new start.
    pub fn begin(&self, first: Arc<Task>) {
        let mut state = self.state();
        (state.tasks, state.last_id) = ([(FIRST_ID, first)].into(), FIRST_ID);
        self.has_leavers.store(false, Relaxed);
        self.forget_bias();
        self.is_stopped.store(false, SeqCst);
    }
}

impl Guest {
    #[inline]
    pub(crate) fn threads(&self) -> Option<&Arc<Threads>> {
        self.member.as_ref().map(|member| &member.threads)
    }

    pub(crate) fn is_own_thread(&self) -> bool {
        self.arbiter.task.is_own
    }

    /// The threads that count against the [limit](crate::Config::thread_limit).
    pub fn thread_count(&self) -> usize {
        self.threads().filter(|threads| threads.check_process().is_ok()).map_or(1, |threads| threads.count())
    }
}
