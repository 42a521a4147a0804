//! What the loader keeps for each thread, in loom's thread-local storage.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use crate::watchdog::{self, Watch};
use crate::{Context, Error};

#[derive(Default)]
pub struct Thread {
    pub gates: GateState,
    pub supervision: Cell<*const Supervision>,
    pub belongs_to_domain: Cell<bool>,
    resources: Resources,
    is_prepared: Cell<bool>,
}

#[derive(Default)]
pub struct GateState {
    pub known_id: Cell<usize>,
    pub watch: Watch,
}

pub struct Supervision {
    pub deadline: u64,
    pub ticks: bool,
    pub has_threads: bool,
    pub context: *const Context,
    pub outer: *const Supervision,
    pub nested_in: u64,
}

pub trait Resource: Any {
    fn on_thread_exit(&self);
}

type Resources = RefCell<BTreeMap<usize, Arc<dyn Resource>>>;

impl Thread {
    pub fn current() -> &'static Self {
        loom::thread_local!(static CURRENT: &'static Thread = Box::leak(Box::default()));
        CURRENT.with(|thread| *thread)
    }

    pub fn id() -> usize {
        let thread = Self::current();
        thread.gates.known_id.set(ptr::from_ref(thread).addr());
        thread.gates.known_id.get()
    }

    pub fn has_ended_in_a_call(_: usize) -> bool {
        false
    }

    pub fn admit(&'static self) -> Result<(), Error> {
        if !self.is_prepared.replace(true) {
            self.gates.watch.adopt(Self::id());
            watchdog::watches().push(&self.gates.watch);
        }
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        self.is_prepared.get()
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub fn contexts(&self) -> impl Iterator<Item = *mut Context> {
        std::iter::empty()
    }

    pub fn is_inside(&self, _: u64) -> bool {
        false
    }

    pub fn context_at(&self, _: u64) -> Option<*mut Context> {
        None
    }

    pub fn is_calling(&self, _: &Context) -> bool {
        false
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

    pub fn with_enclosing_calls<T>(&self, body: impl FnOnce(std::slice::Iter<SuspendedCall>) -> T) -> T {
        Suspended.with_chain(0, body)
    }

    pub fn allow_quick_calls(&self, _: bool) {}
}

/// The checks suspend no call.
pub struct Suspended;

impl Suspended {
    pub fn note_interleaving(&self) {}

    pub fn with_chain<T>(&self, _: u64, body: impl FnOnce(std::slice::Iter<SuspendedCall>) -> T) -> T {
        body([].iter())
    }
}

pub struct SuspendedCall {
    pub deadline: u64,
    pub ticks: bool,
}

impl SuspendedCall {
    pub fn context(&self) -> &Context {
        unreachable!("no call is suspended")
    }
}
