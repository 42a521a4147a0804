//! The thread that notices when a call has run too long, so that calls need no timer of their own.
//!
//! It starts with the first supervised call, and ends after a second without one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::spawn::{JoinHandle, spawn};
use super::thread::Thread;
use super::waiting::Holders;
use super::{barrier, registry, signals};
use crate::Error;
use crate::sync::{Mutex, MutexGuard, locked};

const TICK: u64 = 5_000_000;
/// A signal that finds its thread in a gate does nothing, so it is repeated this often.
const URGENT_TICK: u64 = 500_000;
const IDLE_LIFE: u64 = 1_000_000_000;

static RUNNING: AtomicBool = AtomicBool::new(false);

/// The watchdog, which ends when it finds that it is not here.
fn handle(_: &registry::Watches) -> MutexGuard<'_, Option<JoinHandle>> {
    static HANDLE: Mutex<Option<JoinHandle>> = Mutex::new(None);
    locked(&HANDLE)
}

/// Nanoseconds on the monotonic clock.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The part of a thread's state that other threads use.
pub struct Watch {
    thread_id: AtomicI32,
    /// Its [`Thread::id`].
    pub(super) id: AtomicUsize,
    /// The lock that it is waiting for, if any.
    pub(super) waits_for: AtomicPtr<Holders>,
    /// Goes up as an outermost supervised call starts and as it ends, so it is odd during one.
    pub(super) calls: AtomicU64,
    calls_at_last_tick: AtomicU64,
    /// Zero for none.
    pub(super) deadline: AtomicU64,
    /// Whether the call wants a nudge at every tick.
    pub ticks: AtomicBool,
    /// Whether a call is holding the host's signals back. It lets them in at every tick.
    pub(super) holds_signals: AtomicBool,
    /// Has the nudge repeated. Only its own thread clears it, which then looks for the reason.
    pub(super) cancelled: AtomicBool,
    /// Left by `interrupt`, for the next checkpoint.
    pub(super) interrupted: AtomicBool,
    /// Set while a call lets in the signals that it held back, whose handlers may call `interrupt`.
    pub(super) takes_interrupts: AtomicBool,
    /// False while the host's own code runs, whose system calls a signal could disturb.
    pub(super) interruptible: AtomicBool,
    /// Set as a nudge is sent without its value.
    pub(super) expects_plain_nudge: AtomicBool,
    /// Asks the thread to take stock at its next gate.
    pub attention: AtomicBool,
}

impl Watch {
    /// Records that the calling thread is this one's.
    pub(super) fn adopt(&self) {
        let id = rustix::thread::gettid().as_raw_nonzero().get();
        self.thread_id.store(id, Relaxed);
        self.id.store(Thread::id(), Relaxed);
    }

    #[inline]
    pub fn set_interruptible(&self, interruptible: bool) {
        self.interruptible.store(interruptible, Relaxed);
    }

    pub(super) fn ask_attention(&self) {
        self.attention.store(true, SeqCst);
    }

    /// The registry's lock keeps the thread alive meanwhile.
    pub(super) fn nudge(&self, _: &registry::Watches) {
        self.ask_attention();
        if self.interruptible.load(Relaxed) {
            signals::send_nudge(self.thread_id.load(Relaxed), &self.expects_plain_nudge);
        }
    }
}

#[inline(always)]
pub fn ensure_running() -> Result<(), Error> {
    if RUNNING.load(Relaxed) { Ok(()) } else { start(&registry::lock()) }
}

#[cold]
pub(super) fn start(watches: &registry::Watches) -> Result<(), Error> {
    if !RUNNING.load(Relaxed) {
        signals::check_nudges()?;
        // Nobody has looked since the last one ended.
        let _ = signals::claim(watches);
        let thread = spawn(c"sfi-watchdog", 256 << 10, watch)
            .map_err(Error::system("start the thread that enforces time limits"))?;
        // One that is still here is from before a fork.
        std::mem::forget(handle(watches).replace(thread));
        RUNNING.store(true, Relaxed);
    }
    Ok(())
}

/// For the child of a fork.
pub(super) fn forget() {
    RUNNING.store(false, Relaxed);
}

/// Takes the watchdog off duty, unless a call is in progress.
fn relieve(watches: &registry::Watches) -> Option<JoinHandle> {
    let are_idle = || watches.iter().all(|watch| watch.calls.load(SeqCst).is_multiple_of(2));
    if !RUNNING.load(Relaxed) || !are_idle() {
        return None;
    }
    // A call counts itself and then reads RUNNING, with no fence. After the barrier,
    // either it is counted or it will start another watchdog.
    RUNNING.store(false, SeqCst);
    if barrier::on_all_threads() && are_idle() {
        return handle(watches).take();
    }
    RUNNING.store(true, SeqCst);
    None
}

/// So that a domain with threads leaves none behind.
pub fn dismiss_if_idle() {
    let relieved = relieve(&registry::lock());
    if let Some(watchdog) = relieved {
        watchdog.unpark();
        watchdog.join();
    }
}

fn watch() {
    let (mut last_busy, mut last_claim) = (now(), now());
    loop {
        let watches = registry::lock();
        if handle(&watches).as_ref().is_none_or(|watchdog| !watchdog.is_current()) {
            return;
        }
        let time = now();
        let mut pause = TICK;
        if time - last_claim >= TICK {
            // The host may have taken the nudge, or installed a handler that the loader did not see.
            let _ = signals::claim(&watches);
            last_claim = time;
        }
        for watch in watches.iter() {
            let calls = watch.calls.load(SeqCst);
            let is_same_call = watch.calls_at_last_tick.swap(calls, Relaxed) == calls;
            if calls % 2 == 1 || !is_same_call {
                last_busy = time;
            }
            if calls % 2 == 0 {
                continue;
            }
            let deadline = watch.deadline.load(Relaxed);
            if (1..=time).contains(&deadline) || watch.cancelled.load(Relaxed) {
                watch.nudge(&watches);
                pause = pause.min(URGENT_TICK);
                continue;
            }
            if deadline != 0 {
                pause = pause.min(deadline - time);
            }
            if is_same_call && (watch.ticks.load(Relaxed) || watch.holds_signals.load(Relaxed)) {
                watch.nudge(&watches);
            }
        }
        if time - last_busy > IDLE_LIFE {
            if relieve(&watches).is_some() {
                return;
            }
            last_busy = time;
        }
        drop(watches);
        std::thread::park_timeout(Duration::from_nanos(pause));
    }
}
