//! The thread that notices when a call has run too long, so that calls need no timer of their own.
//!
//! It starts with the first supervised call, and ends after a second without one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, ptr};

use rustix::time::{ClockId, clock_gettime};

use crate::barrier;
use crate::signals::chain;
use crate::spawn::{JoinHandle, spawn};
use crate::sync::{Mutex, MutexGuard, locked};

const TICK: u64 = 5_000_000;
/// A signal that finds its thread in a gate does nothing, so it is repeated this often.
const URGENT_TICK: u64 = 500_000;
const IDLE_LIFE: u64 = 1_000_000_000;

/// Marks a call's word, which is otherwise zero or the address of its thread's [`Watch`].
pub const CANCELLED: usize = 1;

/// The first of these that is not zero has the id of the thread that has a lock.
pub type Holders = [AtomicUsize; 2];

/// The threads that have entered a domain. Each takes itself out before it ends.
pub type Watches = MutexGuard<'static, Vec<&'static Watch>>;

pub fn watches() -> Watches {
    static WATCHES: Mutex<Vec<&'static Watch>> = Mutex::new(Vec::new());
    locked(&WATCHES)
}

static RUNNING: AtomicBool = AtomicBool::new(false);

/// The watchdog, which ends when it finds that it is not here.
fn handle(_: &Watches) -> MutexGuard<'_, Option<JoinHandle>> {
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
    /// What its locks know it by.
    pub id: AtomicUsize,
    /// The lock that it is waiting for, if any.
    pub waits_for: AtomicPtr<Holders>,
    /// Goes up as an outermost supervised call starts and as it ends, so it is odd during one.
    pub calls: AtomicU64,
    calls_at_last_tick: AtomicU64,
    /// Zero for none.
    pub deadline: AtomicU64,
    /// Whether the call wants a wake signal at every tick.
    pub ticks: AtomicBool,
    /// Whether a call is holding the host's signals back. It lets them in at every tick.
    pub holds_signals: AtomicBool,
    /// Has the wake signal repeated. Only its own thread clears it, which then looks for the reason.
    pub repeats_wake: AtomicBool,
    /// Left by `interrupt`, for the next checkpoint.
    pub interrupted: AtomicBool,
    /// Set while a call lets in the signals that it held back, whose handlers may call `interrupt`.
    pub takes_interrupts: AtomicBool,
    /// False while the host's own code runs, whose system calls a signal could disturb.
    pub interruptible: AtomicBool,
    /// Set as a wake signal is sent without its value.
    pub expects_plain_wake: AtomicBool,
    /// Asks the thread to take stock at its next gate.
    pub attention: AtomicBool,
}

impl Watch {
    /// Records that the calling thread is this one's.
    pub fn adopt(&self, id: usize) {
        self.thread_id.store(rustix::thread::gettid().as_raw_nonzero().get(), Relaxed);
        self.id.store(id, Relaxed);
    }

    /// Whether a call's word shows a call in progress on some other thread.
    pub fn is_another_s(&self, call: &AtomicUsize) -> bool {
        ![0, ptr::from_ref(self).addr()].contains(&(call.load(SeqCst) & !CANCELLED))
    }

    #[inline]
    pub fn set_interruptible(&self, interruptible: bool) {
        self.interruptible.store(interruptible, Relaxed);
    }

    pub fn ask_attention(&self) {
        self.attention.store(true, SeqCst);
    }

    /// The list's lock keeps the thread alive meanwhile.
    pub fn wake(&self, _: &Watches) {
        self.ask_attention();
        if self.interruptible.load(Relaxed) {
            chain::send_wake_signal(self.thread_id.load(Relaxed), &self.expects_plain_wake);
        }
    }
}

#[inline(always)]
pub fn ensure_running() -> io::Result<()> {
    if RUNNING.load(Relaxed) { Ok(()) } else { start(&watches()) }
}

#[cold]
fn start(watches: &Watches) -> io::Result<()> {
    if !RUNNING.load(Relaxed) {
        chain::check_wake_signal()?;
        // Nobody has looked since the last one ended.
        let _ = chain::put_in_front();
        let thread = spawn(c"sfi-watchdog", 256 << 10, watch)?;
        // One that is still here is from before a fork.
        std::mem::forget(handle(watches).replace(thread));
        RUNNING.store(true, Relaxed);
    }
    Ok(())
}

/// Marks the call that a word stands for, if there is one. Unless it `persists`, the caller must repeat this.
pub fn cancel(call: &AtomicUsize, persists: bool) -> bool {
    mark_and_wake(call, CANCELLED, persists)
}

/// For a thread that wakes another until it answers. With no pause the other might do nothing but take signals.
pub const BETWEEN_WAKES: Duration = Duration::from_micros(100);

/// Wakes a word's thread until it reaches a checkpoint, and says whether it was in a call.
pub fn rouse(call: &AtomicUsize) -> bool {
    mark_and_wake(call, 0, true)
}

fn mark_and_wake(call: &AtomicUsize, mark: usize, persists: bool) -> bool {
    let watches = watches();
    let Ok(call) = call.fetch_update(SeqCst, SeqCst, |call| (call != 0).then_some(call | mark)) else {
        return false;
    };
    let is_the_one = |watch: &&&Watch| ptr::from_ref(**watch).addr() == call & !CANCELLED;
    if let Some(watch) = watches.iter().find(is_the_one) {
        watch.repeats_wake.store(true, SeqCst);
        watch.wake(&watches);
        if persists {
            // Without the watchdog the wake signal is not repeated, but the caller can repeat it.
            let _ = start(&watches);
        }
    }
    true
}

/// For the child of a fork.
pub fn forget() {
    RUNNING.store(false, Relaxed);
}

/// Takes the watchdog off duty, unless a call is in progress.
fn relieve(watches: &Watches) -> Option<JoinHandle> {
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
    let relieved = relieve(&watches());
    if let Some(watchdog) = relieved {
        watchdog.unpark();
        watchdog.join();
    }
}

fn watch() {
    let (mut last_busy, mut last_claim) = (now(), now());
    let mut has_woken = false;
    loop {
        let watches = self::watches();
        if handle(&watches).as_ref().is_none_or(|watchdog| !watchdog.is_current()) {
            return;
        }
        let time = now();
        let mut pause = TICK;
        // A look takes a system call for each signal, which is most of a tick's cost.
        if time - last_claim >= TICK && (has_woken || chain::may_have_unseen_changes()) {
            // The host may have taken the wake signal, or installed a handler that the loader did not see.
            let _ = chain::put_in_front();
            (last_claim, has_woken) = (time, false);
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
            if (1..=time).contains(&deadline) || watch.repeats_wake.load(Relaxed) {
                watch.wake(&watches);
                has_woken = true;
                pause = pause.min(URGENT_TICK);
                continue;
            }
            if deadline != 0 {
                pause = pause.min(deadline - time);
            }
            if is_same_call && (watch.ticks.load(Relaxed) || watch.holds_signals.load(Relaxed)) {
                watch.wake(&watches);
                has_woken = true;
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
