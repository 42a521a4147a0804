//! The loader's one process-wide lock, and what a fork does to it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use super::thread::Thread;
use super::watchdog::{self, Watch};
use crate::memory::region;
use crate::mutex::locked;

/// The threads that have entered a domain. Each takes itself out before it ends.
pub type Watches = MutexGuard<'static, Vec<&'static Watch>>;

static WATCHES: Mutex<Vec<&'static Watch>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub enum Fork {
    Before,
    InParent,
    InChild,
}

thread_local! {
    static HELD_FOR_FORK: Cell<Option<std::mem::ManuallyDrop<Watches>>> = const { Cell::new(None) };
}

static FORKS: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between this process and the one that first took the [`lock`].
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

static CHILDREN: AtomicU64 = AtomicU64::new(0);

/// Changes at each fork, on both sides of it.
pub fn generation() -> [u64; 2] {
    [forks(), CHILDREN.load(Relaxed)]
}

static SURVIVOR: AtomicUsize = AtomicUsize::new(0);

/// The [id](Thread::id) of the thread that made this process, if a fork did.
pub fn survivor() -> usize {
    SURVIVOR.load(Relaxed)
}

pub fn lock() -> Watches {
    static AT_FORK: Once = Once::new();
    // SAFETY: the three functions last as long as the process, as the library is never unloaded.
    AT_FORK.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    locked(&WATCHES)
}

extern "C" fn before_fork() {
    let watches = locked(&WATCHES);
    region::at_fork(Fork::Before, &watches);
    HELD_FOR_FORK.set(Some(std::mem::ManuallyDrop::new(watches)));
}

fn held_for_fork() -> Option<Watches> {
    HELD_FOR_FORK.take().map(std::mem::ManuallyDrop::into_inner)
}

extern "C" fn in_parent() {
    CHILDREN.fetch_add(1, Relaxed);
    if let Some(watches) = held_for_fork() {
        region::at_fork(Fork::InParent, &watches);
    }
}

/// Only the thread that forked lives on, under a new id, and the watchdog is gone.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    SURVIVOR.store(Thread::id(), Relaxed);
    let own = &Thread::current().watch;
    if let Some(mut watches) = held_for_fork() {
        watches.retain(|&watch| std::ptr::eq(watch, own));
        region::at_fork(Fork::InChild, &watches);
    }
    own.adopt();
    watchdog::forget();
    // If the fork came from a host function, its return restarts the watchdog.
    own.ask_attention();
}
