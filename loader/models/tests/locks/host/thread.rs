//! What the loader keeps for each thread, in loom's thread-local storage.

use std::cell::Cell;
use std::ptr;

use super::registry;
use super::supervision::Supervision;
use super::suspension::{Call, Suspended};
use super::watchdog::Watch;
use crate::threads::seats::Taken;
use crate::{Error, Guest};

#[derive(Default)]
pub struct Thread {
    pub known_id: Cell<usize>,
    pub supervision: Cell<*const Supervision>,
    pub belongs_to_domain: Cell<bool>,
    pub watch: Watch,
    seats: Taken,
    is_prepared: Cell<bool>,
}

impl Thread {
    pub fn current() -> &'static Self {
        loom::thread_local!(static CURRENT: &'static Thread = Box::leak(Box::default()));
        CURRENT.with(|thread| *thread)
    }

    pub fn id() -> usize {
        let thread = Self::current();
        thread.known_id.set(ptr::from_ref(thread).addr());
        thread.known_id.get()
    }

    pub fn has_ended_in_a_call(_: usize) -> bool {
        false
    }

    pub fn admit(&'static self) -> Result<(), Error> {
        if !self.is_prepared.replace(true) {
            self.watch.adopt();
            registry::lock().push(&self.watch);
        }
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        self.is_prepared.get()
    }

    pub fn seats(&self) -> &Taken {
        &self.seats
    }

    pub fn guests(&self) -> impl Iterator<Item = *mut Guest> {
        std::iter::empty()
    }

    pub fn is_inside(&self, _: u64) -> bool {
        false
    }

    pub fn guest_at(&self, _: u64) -> Option<*mut Guest> {
        None
    }

    pub fn is_in_signal_handler(&self) -> bool {
        false
    }

    pub fn enclosing_call(&self) -> u64 {
        0
    }

    pub fn has_suspended_calls(&self) -> bool {
        false
    }

    pub fn suspended(&self) -> Suspended {
        Suspended
    }

    pub fn with_enclosing_calls<T>(&self, body: impl FnOnce(std::slice::Iter<Call>) -> T) -> T {
        Suspended.with_chain(0, body)
    }

    pub fn allow_quick_calls(&self, _: bool) {}
}
