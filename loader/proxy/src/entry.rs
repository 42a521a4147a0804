//! Where the stubs come in.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::frame::{Descriptor, Frame, Largest};
use crate::own_threads::IS_IN_A_STEP;
use crate::proxy::Proxy;
use crate::steps::{Next, Step};
use crate::{program, report};

const _: () = assert!(size_of::<Frame<Next>>() <= size_of::<Largest>() && align_of::<Next>() <= 8);

/// Threads that race each open it, so that none waits for one that a fork has left behind.
#[cold]
fn open(descriptor: &Descriptor) -> *mut () {
    let made = Box::into_raw(Box::new(Proxy::open(descriptor).unwrap_or_else(|error| report::stop(error))));
    match descriptor.opened.compare_exchange(ptr::null_mut(), made.cast(), AcqRel, Acquire) {
        Ok(_) => made.cast(),
        Err(first) => {
            // SAFETY: it has just come from a box, and nobody else has seen it.
            drop(unsafe { Box::from_raw(made) });
            first
        }
    }
}

/// Gives a function of the program's to call with the frame's arguments, or null to return its results.
///
/// # Safety
///
/// Only `sfi_proxy_call` may call it, with its own frame.
#[unsafe(no_mangle)]
unsafe extern "C" fn sfi_proxy_step(frame: &mut Frame<Next>) -> u64 {
    let errno = program::errno();
    if IS_IN_A_STEP.replace(true) {
        report::stop(
            "a signal handler, or the program's own `malloc`, has called a library in the middle of another call",
        );
    }
    let opened = Some(frame.descriptor.opened.load(Acquire)).filter(|it| !it.is_null());
    // SAFETY: `open` has put a proxy there, which is never freed.
    let proxy = unsafe { &*opened.unwrap_or_else(|| open(frame.descriptor)).cast::<Proxy>() };
    // SAFETY: `has_next` is set only below, once `next` has been written.
    let next = (frame.has_next != 0).then(|| unsafe { frame.next.assume_init() });
    let mut step = Step { proxy, frame, errno };
    let outcome = match next {
        None => step.begin(),
        Some(next) => step.go_on(next),
    };
    IS_IN_A_STEP.set(false);
    program::set_errno(step.errno);
    outcome.map_or(0, |(function, next)| {
        frame.next.write(next);
        frame.has_next = 1;
        function
    })
}
