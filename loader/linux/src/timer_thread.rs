//! The thread that wakes a domain for its timers' signals. A domain has one from when it first starts a timer until its
//! next reset.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::io::Errno;
use sfi_core::host::supervision;
use sfi_core::host::thread::Thread;
use sfi_core::instance::Instance;
use sfi_core::threads::canceller::Canceller;
use sfi_core::threads::group::ThreadGroup;
use sfi_core::threads::task::{FIRST_ID, Task};
use sfi_module::halt::{Outcome, refusal};
use sfi_os::spawn::spawn;
use sfi_os::sync::{Mutex, fork, locked};
use sfi_os::watchdog;

use crate::kernel;
use crate::state::{Common, ThreadState, TimerThread};

/// No time limit covers this thread, so it rests this long each time round, however short a timer's interval.
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
/// Many timers make a round long, so it also rests this many times as long as it has run.
const REST_RATIO: u32 = 8;
/// How often it looks for the next call, while a signal waits for one.
const IDLE_PAUSE: Duration = Duration::from_millis(10);

/// How to reach the threads that are running a domain.
enum Takers {
    Threads(Weak<ThreadGroup>),
    Only(Canceller),
}

impl Takers {
    /// Wakes those that have a signal due. Returns when to do that again, if it may not be enough.
    fn wake(&self, first: &Task) -> Option<Duration> {
        match self {
            // Each of these goes on asking for wake signals until it has taken its own.
            Self::Threads(threads) => {
                let threads = threads.upgrade().filter(|threads| !threads.is_stopped())?;
                let is_due = |task: &Task| task.due() != 0 && task.call.load(SeqCst) != 0;
                let mut next = threads.find(is_due);
                while let Some(woken) = next {
                    watchdog::rouse(&woken.call);
                    let has_own = |task: &Task| task.pending.load(SeqCst) & task.takes() != 0;
                    next = threads.find(|task| task.id > woken.id && has_own(task));
                }
                None
            }
            Self::Only(_) if first.due() == 0 => None,
            Self::Only(canceller) => {
                watchdog::rouse(&first.call);
                let is_in_a_call = canceller.rouse() || first.call.load(SeqCst) != 0;
                Some(if is_in_a_call { SHORTEST_PAUSE } else { IDLE_PAUSE })
            }
        }
    }
}

fn run(common: &Mutex<Common>, first: &Arc<Task>, takers: &Takers) {
    let run_time = || kernel::clock(libc::CLOCK_THREAD_CPUTIME_ID as u64, false).unwrap_or_default();
    loop {
        let start = run_time();
        let mut common = locked(common);
        if common.timer_thread.is_none() {
            return;
        }
        common.expire_timers();
        let next = common.timers.time_to_next();
        drop(common);
        match next.into_iter().chain(takers.wake(first)).min() {
            Some(pause) => {
                let rest = run_time().saturating_sub(start) * REST_RATIO;
                std::thread::park_timeout(pause.max(SHORTEST_PAUSE).max(rest));
            }
            None => std::thread::park(),
        }
    }
}

/// Starts the domain's thread, unless it has one in this process.
pub fn ensure(instance: &mut Instance) -> Outcome<()> {
    let process = ThreadState::of(&*instance.thread().kernel_state).process.clone();
    let is_running = |common: &Common| common.timer_thread.as_ref().is_some_and(TimerThread::is_in_this_process);
    if is_running(&locked(&process.common)) {
        return Ok(());
    }
    let own = instance.thread().task.clone();
    let (first, takers) = match instance.threads() {
        Some(threads) => {
            (threads.find(|task| task.id == FIRST_ID).unwrap_or(own), Takers::Threads(Arc::downgrade(threads)))
        }
        None => {
            // A canceller finds the calls that start from now on, and this one if it is supervised.
            let canceller = instance.canceller();
            supervision::renew(Thread::current());
            (own, Takers::Only(canceller))
        }
    };
    let (shared, task, mut common) = (process.common.clone(), first.clone(), locked(&process.common));
    if !is_running(&common) {
        let handle = spawn(c"sfi-timers", 256 << 10, move || run(&shared, &task, &takers));
        let handle = handle.map_err(|_| refusal(Errno::AGAIN, "the host cannot start a thread for the timer"))?;
        // One that is still here is from before a fork.
        std::mem::forget(common.timer_thread.replace(TimerThread { handle, generation: fork::generation(), first }));
        process.has_timers.store(true, Relaxed);
    }
    Ok(())
}

/// Lets the thread break a system call of a module without threads, although the host's call may not be supervised.
pub fn within_reach<T>(task: &Task, body: impl FnOnce() -> T) -> T {
    let outer = task.call.swap(ptr::from_ref(&Thread::current().gates.watch).addr(), SeqCst);
    let result = supervision::interruptible(true, body);
    task.call.store(outer, SeqCst);
    result
}
