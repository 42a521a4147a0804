//! The signals that are waiting for a domain's thread.
//!
//! The [`Queue`] has the signals themselves. A task's bits show which there are without its lock, and change only under it.

use std::num::NonZero;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use libc::*;
use rustix::io::Errno;
use sfi_core::threads::task::Task;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::signals::mask::bit;

/// With this many waiting, a real-time signal is refused if its target already has one like it.
pub const MOST_QUEUED: usize = 1024;
const FIRST_REAL_TIME: c_int = 32;

/// The part of a `siginfo_t` that Linux keeps.
pub type Information = [u64; 6];

/// Those that a process survives by default. A domain is not stopped either.
const HARMLESS: [c_int; 8] = [SIGCHLD, SIGURG, SIGWINCH, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];

/// Whether a signal with this `struct sigaction` does nothing.
pub fn is_ignored(signal: c_int, [handler, ..]: [u64; 4]) -> bool {
    handler == SIG_IGN as u64 || handler == SIG_DFL as u64 && HARMLESS.contains(&signal)
}

struct Queued {
    signal: c_int,
    /// None if any thread may take it.
    thread: Option<Weak<Task>>,
    information: Information,
}

impl Queued {
    fn is(&self, signal: c_int, thread: Option<&Arc<Task>>) -> bool {
        self.signal == signal && self.thread.as_ref().map(Weak::as_ptr) == thread.map(Arc::as_ptr)
    }
}

/// Oldest first.
#[derive(Default)]
pub struct Queue(Vec<Queued>);

impl Queue {
    /// With no `thread`, it is for the sender's process.
    pub fn send(&mut self, sender: &Task, thread: Option<&Arc<Task>>, information: Information) -> Outcome<()> {
        let signal = information[0] as c_int;
        self.0.retain(|queued| queued.thread.as_ref().is_none_or(|thread| thread.strong_count() != 0));
        let is_first = !self.0.iter().any(|queued| queued.is(signal, thread));
        if is_first || signal >= FIRST_REAL_TIME {
            if !is_first && self.0.len() >= MOST_QUEUED {
                return Err(refusal(Errno::AGAIN, "the domain is at its limit of queued signals"));
            }
            self.0.push(Queued { signal, thread: thread.map(Arc::downgrade), information });
        }
        thread.map_or(&*sender.process_pending, |thread| &thread.pending).fetch_or(bit(signal), SeqCst);
        Ok(())
    }

    /// Takes the oldest of the lowest signal of a set, from the thread's own first.
    pub fn take(&mut self, task: &Arc<Task>, set: u64) -> Option<Information> {
        [(Some(task), &task.pending), (None, &*task.process_pending)].into_iter().find_map(|(thread, bits)| {
            let signal = NonZero::new(bits.load(SeqCst) & set)?.trailing_zeros() as c_int + 1;
            let taken = self.0.remove(self.0.iter().position(|queued| queued.is(signal, thread))?);
            if !self.0.iter().any(|queued| queued.is(signal, thread)) {
                bits.fetch_and(!bit(signal), SeqCst);
            }
            Some(taken.information)
        })
    }

    /// Whether a signal is due. If only the process has one, it becomes this thread's, so that no other gets there first.
    pub fn claim(&mut self, task: &Arc<Task>) -> bool {
        let has_own = task.pending.load(SeqCst) & task.takes() != 0;
        has_own || self.take(task, task.takes()).is_some_and(|taken| self.send(task, Some(task), taken).is_ok())
    }

    /// The signal of the same timer, if one from `timer_create` sent this and has one waiting.
    pub fn find_timer(&mut self, signal: &Information) -> Option<&mut Information> {
        let sender = |it: &Information| (it[0] as c_int, it[1] as c_int, it[2] as c_int);
        let mut all = self.0.iter_mut().map(|queued| &mut queued.information);
        all.find(|queued| signal[1] as c_int == SI_TIMER && sender(queued) == sender(signal))
    }

    /// For every thread of the task's process.
    pub fn discard(&mut self, task: &Task, signal: c_int) {
        task.process_pending.fetch_and(!bit(signal), SeqCst);
        for queued in self.0.extract_if(.., |queued| queued.signal == signal) {
            queued.thread.and_then(|thread| thread.upgrade()).map(|task| task.pending.fetch_and(!bit(signal), SeqCst));
        }
    }
}
