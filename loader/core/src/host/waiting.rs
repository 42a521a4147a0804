//! Waiting for a domain or a pool's key that another thread has, without ever waiting in a circle.
//!
//! Whoever lets go does so with one plain store, so those who wait have to look again and again.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sfi_module::halt::Halt;
use sfi_os::sync::cancellation;
use sfi_os::watchdog::Holders;
use sfi_os::{lock, watchdog};

use crate::host::thread::Thread;

const YIELDS: u32 = 64;
const LONGEST_SLEEP: Duration = Duration::from_micros(500);

/// Decides whether to go on waiting.
pub type Check = fn() -> Result<(), Halt>;

pub enum Interruption {
    Deadlock,
    Halt(Halt),
}

pub fn wait<T>(holders: &Holders, mut attempt: impl FnMut() -> Option<T>, check: Check) -> Result<T, Interruption> {
    struct Listed(&'static Thread);
    impl Drop for Listed {
        fn drop(&mut self) {
            let _watches = watchdog::watches();
            self.0.gates.watch.waits_for.store(ptr::null_mut(), Relaxed);
        }
    }
    let thread = Thread::current();
    // A signal handler may have interrupted the holder, or that of the list of threads.
    thread.admit().map_err(|_| Interruption::Deadlock)?;
    let _listed = Listed(thread);
    for round in 0u32.. {
        if let Some(prize) = attempt() {
            return Ok(prize);
        }
        check().map_err(Interruption::Halt)?;
        match round.checked_sub(YIELDS) {
            None => std::thread::yield_now(),
            Some(_) if closes_circle(thread, holders) => break,
            Some(sleeps) => cancellation::sleep(Duration::from_micros(sleeps.into()).min(LONGEST_SLEEP)),
        }
    }
    Err(Interruption::Deadlock)
}

/// Otherwise it lists the thread as waiting.
fn closes_circle(thread: &Thread, holders: &Holders) -> bool {
    let watches = watchdog::watches();
    let holder_of = |holders: &Holders| holders.iter().map(|word| lock::holder(word.load(Relaxed))).find(|&id| id != 0);
    let awaited_by = |id: &usize| {
        let watch = watches.iter().find(|watch| watch.id.load(Relaxed) == *id)?;
        // SAFETY: a thread takes itself off the list, under the same lock, before it stops waiting.
        holder_of(unsafe { watch.waits_for.load(Relaxed).as_ref() }?)
    };
    let mut chain = std::iter::successors(holder_of(holders), awaited_by).take(watches.len() + 1);
    let is_circle = chain.any(|id| id == Thread::id());
    thread
        .gates
        .watch
        .waits_for
        .store(if is_circle { ptr::null_mut() } else { ptr::from_ref(holders).cast_mut() }, Relaxed);
    is_circle
}
