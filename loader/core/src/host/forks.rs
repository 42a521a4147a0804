//! What the loader does when the host forks.

use sfi_memory::{ForkStage, copy_regions_at_fork};
use sfi_os::sync::fork;
use sfi_os::{after_fork, record_locks, watchdog};

use crate::host::thread::Thread;

/// It runs before the host's constructors. Handlers that are registered later run outside these, so the host's may
/// use the loader, and may take locks under which other threads use it.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static CONSTRUCTOR: extern "C" fn() = register;

/// Makes a static link take the constructor.
pub fn keep_linked() {
    std::hint::black_box(&CONSTRUCTOR);
}

extern "C" fn register() {
    record_locks::adopt();
    // An allocator registers its handlers when it is first used. They must run inside these, as holders of locks allocate.
    // The block is too large for glibc to keep aside, so the host's heap starts as it would without the loader.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(4096)));
    // SAFETY: the C library forgets the three functions if it unloads their library.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

extern "C" fn before() {
    fork::begin();
    if fork::is_alone() {
        copy_regions_at_fork(ForkStage::Before);
    }
}

extern "C" fn in_parent() {
    if fork::is_alone() {
        copy_regions_at_fork(ForkStage::InParent);
    }
    fork::end_in_parent();
}

/// Only the thread that forked lives on, under a new id, and the watchdog is gone.
extern "C" fn in_child() {
    let own = &Thread::current().gates.watch;
    let is_alone = fork::is_alone();
    if is_alone {
        watchdog::watches().retain(|&watch| std::ptr::eq(watch, own));
        copy_regions_at_fork(ForkStage::InChild);
    }
    fork::end_in_child(Thread::id());
    own.adopt(Thread::id());
    if is_alone {
        after_fork::tell_all(own);
    }
    record_locks::adopt();
    watchdog::forget();
    // If the fork came from a host function, its return restarts the watchdog.
    own.ask_attention();
}
