//! Making `fork` wait until no other thread is half-way through a change.
//!
//! A thread that [postpones](postpone) forks counts itself and then looks for a fork. A fork announces itself and then
//! looks at the counts. So one sees the other, and the child starts with every lock free and its data whole.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// There are many, each on cache lines of its own, so that threads in different domains share nothing.
#[repr(align(128))]
struct Count(AtomicUsize);

static COUNTS: [Count; 64] = [const { Count(AtomicUsize::new(0)) }; _];
static IS_FORKING: AtomicBool = AtomicBool::new(false);

const PAUSE: Duration = Duration::from_micros(50);
/// How long a fork holds other threads up, before it lets them pass and tries again.
const PATIENCE: Duration = Duration::from_millis(20);

static GENERATION: AtomicU64 = AtomicU64::new(0);
static CHILDREN: AtomicU64 = AtomicU64::new(0);
/// The id of the thread that made this process, and the first generation in which it is known to have lived.
static SURVIVOR: (AtomicUsize, AtomicU64) = (AtomicUsize::new(0), AtomicU64::new(0));

struct Local {
    /// Only the outermost postponement is counted, so a thread that holds one lock can always go on to the next.
    depth: Cell<usize>,
    count: Cell<Option<&'static Count>>,
    /// The generation in which this thread first forked.
    first_fork: Cell<Option<u64>>,
}

thread_local! {
    static LOCAL: Local = const { Local { depth: Cell::new(0), count: Cell::new(None), first_fork: Cell::new(None) } };
}

/// No other thread forks while this lives.
#[must_use]
pub struct Postponed(*const Local);

#[inline]
pub fn postpone() -> Postponed {
    LOCAL.with(|local| {
        if local.depth.replace(local.depth.get() + 1) == 0 {
            let Count(count) = local.count();
            count.fetch_add(1, SeqCst);
            if IS_FORKING.load(SeqCst) {
                give_way(count);
            }
        }
        // In a shared object, finding a thread's variable again would take another call.
        Postponed(local)
    })
}

#[cold]
fn give_way(count: &AtomicUsize) {
    while IS_FORKING.load(SeqCst) {
        count.fetch_sub(1, Release);
        while IS_FORKING.load(Relaxed) {
            super::cancellation::sleep(PAUSE);
        }
        count.fetch_add(1, SeqCst);
    }
}

impl Drop for Postponed {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it cannot leave its thread, whose variable has no destructor and so lasts as long as the thread.
        let local = unsafe { &*self.0 };
        if local.depth.get() == 1 {
            local.count().0.fetch_sub(1, Release);
        }
        local.depth.set(local.depth.get() - 1);
    }
}

impl Local {
    #[inline]
    fn count(&self) -> &'static Count {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let count = self.count.get().unwrap_or_else(|| &COUNTS[NEXT.fetch_add(1, Relaxed) % COUNTS.len()]);
        self.count.set(Some(count));
        count
    }
}

/// How many forks lie between this process and the one that loaded this code.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Changes at each fork, on both sides of it.
pub fn epoch() -> [u64; 2] {
    [generation(), CHILDREN.load(Relaxed)]
}

/// The id of the one thread of an earlier generation that this process has, if it has any.
pub fn survivor_since(earlier: u64) -> Option<usize> {
    (SURVIVOR.1.load(Relaxed) <= earlier).then(|| SURVIVOR.0.load(Relaxed))
}

/// For just before a fork. It returns once this thread alone can take locks.
pub fn begin() {
    // Otherwise this is a signal handler that has interrupted a lock's holder, for which others may be waiting.
    if LOCAL.with(|local| local.depth.replace(local.depth.get() + 1)) == 0 {
        // A holder may be waiting for a lock of the C library's, whose own holder has come to take one of ours.
        while !try_to_exclude_others() {
            super::cancellation::sleep(10 * PAUSE);
        }
    }
}

/// Between [`begin`] and its end, whether that kept the other threads out.
pub fn is_alone() -> bool {
    LOCAL.with(|local| local.depth.get() == 1)
}

fn try_to_exclude_others() -> bool {
    if IS_FORKING.swap(true, SeqCst) {
        return false;
    }
    let start = Instant::now();
    for Count(count) in &COUNTS {
        while count.load(SeqCst) != 0 {
            if start.elapsed() > PATIENCE {
                IS_FORKING.store(false, Release);
                return false;
            }
            super::cancellation::sleep(PAUSE);
        }
    }
    true
}

pub fn end_in_parent() {
    CHILDREN.fetch_add(1, Relaxed);
    if is_alone() {
        IS_FORKING.store(false, Release);
    }
    LOCAL.with(|local| local.depth.set(local.depth.get() - 1));
}

pub fn end_in_child(survivor: usize) {
    LOCAL.with(|local| {
        let parent = GENERATION.fetch_add(1, Relaxed);
        let first_fork = local.first_fork.get().unwrap_or(parent);
        local.first_fork.set(Some(first_fork));
        SURVIVOR.0.store(survivor, Relaxed);
        SURVIVOR.1.store(first_fork, Relaxed);
        if is_alone() {
            // Others may have counted themselves, and been about to give way.
            COUNTS.iter().for_each(|count| count.0.store(0, Relaxed));
        }
        IS_FORKING.store(false, Release);
        local.depth.set(local.depth.get() - 1);
    });
}
