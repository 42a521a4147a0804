//! Interposition: the host's code round entries of a domain's table, whatever their signatures.

use std::sync::Arc;

use sfi_core::arch::frames::{ImportFrame, Slot};
use sfi_core::arch::registers::{Arguments, Registers, Results};
use sfi_core::context::Context;
use sfi_core::host::suspension::{Suspension, suspend};
use sfi_core::host::{masks, supervision};
use sfi_core::instance::Instance;
use sfi_linux::Trace;
use sfi_module::halt::{Failure, Halt, negated};
use sfi_module::{Cause, Error, FaultKind, HostAddress, HostError};
use sfi_os::sync::Finally;
use sfi_os::syscall::Syscall;
use sfi_verifier::escape;
use sfi_verifier::layout::FIRST_IMPORT_GATE;

use crate::function::{HostFunction, serve_import};
use crate::guest::{Guest, guest_of_mut};
use crate::module::Module;

pub(super) const FIRST_IMPORT: usize = FIRST_IMPORT_GATE as usize;
/// Linux's x86-64 numbers end here. Any later one shares this one's bit.
pub(super) const LAST_SYSCALL: u64 = 511;

/// Code that runs in place of some entries, and may [pass each call on](Crossing::proceed).
/// Clones are the same wrapper.
#[derive(Clone)]
pub struct Wrapper(Arc<WrapperFn>);

type WrapperFn = dyn Fn(&mut Crossing) -> Result<(), HostError> + Send + Sync;

impl Wrapper {
    /// If `body` neither passes the call on nor gives it a result, it is passed on afterwards. An error or
    /// a panic ends the domain's call, as a host function's does.
    pub fn new(body: impl Fn(&mut Crossing) -> Result<(), HostError> + Send + Sync + 'static) -> Self {
        Self(Arc::new(body))
    }
}

impl PartialEq for Wrapper {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// What to wrap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entries {
    All,
    Imports,
    Import(String),
    Callbacks,
    Syscalls,
    /// By Linux's x86-64 number.
    Syscall(u64),
}

/// What a domain has called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// The name is the module's, and is not escaped.
    Import(&'a str),
    /// By its pointer.
    Callback(u64),
    Syscall(u64),
}

impl Entries {
    /// One system call, by its name.
    pub fn syscall_named(name: &str) -> Result<Self, Error> {
        let found = (0..=LAST_SYSCALL).find(|&number| Syscall { number, arguments: [0; 6] }.name() == Some(name));
        found.map(Self::Syscall).ok_or_else(|| Error::Invalid(format!("no system call is named `{}`", escape(name))))
    }

    pub(super) fn cover(&self, entry: Entry) -> bool {
        match (self, entry) {
            (Self::Import(wanted), Entry::Import(name)) => wanted == name,
            (Self::Syscall(wanted), Entry::Syscall(number)) => *wanted == number,
            (Self::All, _)
            | (Self::Imports, Entry::Import(_))
            | (Self::Callbacks, Entry::Callback(_))
            | (Self::Syscalls, Entry::Syscall(_)) => true,
            _ => false,
        }
    }
}

#[derive(Clone)]
pub struct Layer {
    pub entries: Entries,
    pub wrapper: Wrapper,
}

/// All that a call through an import or a callback needs of the table.
pub(super) struct Route {
    pub module: Module,
    pub number: usize,
    pub function: Option<HostFunction>,
    pub layers: Arc<[Layer]>,
}

/// One call through a wrapped entry.
pub struct Crossing<'a> {
    /// As they will be passed on. A system call's six are the integers.
    pub arguments: Arguments,
    /// The address of the stack arguments.
    pub stack: u64,
    /// What the domain will get. They start as zeros.
    pub results: Results,
    pub(crate) guest: &'a mut Guest,
    /// That of the wrapper that is running.
    pub(crate) suspension: *const Suspension,
    entry: Entry<'a>,
    target: Target<'a>,
    /// Those inside the wrapper that is running.
    layers: &'a [Layer],
    /// The domain's own doing, such as `exit`, which no wrapper can undo.
    halt: Option<Halt>,
    /// Whether the last attempt to pass the call on ended in an error.
    has_failed: bool,
    /// Whether the wrapper that is running has passed the call on, or answered it.
    is_handled: bool,
    /// A result that is the arbiter's or a refusal, and the reason if it has one.
    decided: Option<(u64, Option<&'static str>)>,
}

pub(super) enum Target<'a> {
    Function(Option<&'a HostFunction>),
    Kernel(&'a mut Registers),
}

impl<'a> Crossing<'a> {
    pub fn entry(&self) -> Entry<'a> {
        self.entry
    }

    /// The import's or the system call's.
    pub fn name(&self) -> Option<&'a str> {
        match self.entry {
            Entry::Import(name) => Some(name),
            _ => self.syscall()?.name(),
        }
    }

    /// The domain that is calling.
    pub fn guest(&mut self) -> &mut Guest {
        self.guest
    }

    pub fn syscall(&self) -> Option<Syscall> {
        let Entry::Syscall(number) = self.entry else { return None };
        Some(Syscall { number, arguments: self.arguments.integer })
    }

    /// Passes the call to the next wrapper, or to what the entry leads to, and fills in the results.
    /// That grants nothing: the arbiter's rules still apply.
    ///
    /// A wrapper that does not return the error lets the domain go on, although its callee has failed.
    pub fn proceed(&mut self) -> Result<(), Error> {
        self.in_loader(Self::pass_on)
    }

    pub(super) fn suspension<'s>(&self) -> &'s Suspension {
        // SAFETY: the host has a crossing only within a wrapper, whose suspension this is.
        unsafe { &*self.suspension }
    }

    /// Runs the loader's code from within a wrapper.
    fn in_loader<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let (suspension, this) = (self.suspension(), std::ptr::from_mut(self));
        // SAFETY: it is `self`, and `body` is done with it. An inner wrapper has put its own suspension there.
        let _put_back = Finally(|| unsafe { (*this).suspension = suspension });
        // SAFETY: it is `self`.
        suspension.interrupt(|| body(unsafe { &mut *this }))
    }

    fn pass_on(&mut self) -> Result<(), Error> {
        self.is_handled = true;
        if self.halt.is_some() {
            return Ok(());
        }
        let (layers, entry) = (self.layers, self.entry);
        let Some(index) = layers.iter().rposition(|layer| layer.entries.cover(entry)) else {
            return self.reach_target();
        };
        (self.layers, self.is_handled, self.results) = (&layers[..index], false, Results::default());
        let mut outcome = suspend(|suspension| {
            self.suspension = suspension;
            (layers[index].wrapper.0)(self)
        });
        if outcome.is_ok() && !self.is_handled && self.results == Results::default() {
            outcome = self.pass_on().map_err(Into::into);
        }
        (self.layers, self.is_handled) = (layers, true);
        self.conclude(outcome)
    }

    /// Calls something else instead.
    pub fn redirect(&mut self, to: &HostFunction) -> Result<(), Error> {
        self.in_loader(|this| this.call(to))
    }

    fn call(&mut self, to: &HostFunction) -> Result<(), Error> {
        (self.results, self.is_handled) = (Results::default(), true);
        let outcome = (to.closure)(self.guest, &self.arguments, self.stack, &mut self.results);
        self.conclude(outcome)
    }

    pub fn answer(&mut self, value: u64) {
        self.is_handled = true;
        self.results = Results { integer: [value, 0], ..Results::default() };
    }

    /// Answers as a failed system call does, with the negative of `errno`.
    pub fn refuse(&mut self, errno: i32) {
        self.decide(-i64::from(errno.clamp(1, 4095)) as u64, Some("the host's hook refused it"));
    }

    /// A system call and what has come of it so far.
    pub fn trace(&self) -> Option<Trace<'_>> {
        let value = self.results.integer[0];
        let reason = self.decided.filter(|decided| decided.0 == value).and_then(|decided| decided.1);
        let (value, reason) = match &self.halt {
            Some(halt) => (None, self.guest.0.domain().kernel.explain(halt)),
            None if self.has_failed => (None, None),
            None => (Some(value), reason),
        };
        Some(Trace::new(self.syscall()?, value, reason, self.guest.memory()))
    }

    fn decide(&mut self, value: u64, reason: Option<&'static str>) {
        self.answer(value);
        self.decided = Some((value, reason));
    }

    fn conclude(&mut self, outcome: Result<(), HostError>) -> Result<(), Error> {
        self.has_failed = outcome.is_err();
        outcome.map_err(|error| error.downcast().map_or_else(|other| Error::Host(other.into()), |error| *error))
    }

    fn reach_target(&mut self) -> Result<(), Error> {
        match (self.syscall(), &mut self.target) {
            (Some(syscall), Target::Kernel(registers)) => {
                match supervision::interruptible(true, || {
                    self.guest.0.with_domain(|domain, instance| domain.kernel.perform(instance, syscall, registers))
                }) {
                    Ok(value) => self.decide(value, None),
                    Err(Failure::Errno(errno, reason)) => self.decide(negated(errno), reason),
                    Err(Failure::Halt(halt)) => self.halt = Some(halt),
                }
            }
            (_, &mut Target::Function(Some(function))) => return self.call(function),
            _ => self.halt = Some(Cause::new(FaultKind::UnboundCallback).into()),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn run(
        guest: &'a mut Guest,
        (entry, target, layers): (Entry<'a>, Target<'a>, &'a [Layer]),
        arguments: &Arguments,
        stack: u64,
    ) -> Result<Results, Halt> {
        let (results, halt, has_failed, decided) = (Results::default(), None, false, None);
        let mut this = Self {
            arguments: *arguments,
            stack,
            results,
            guest,
            suspension: std::ptr::null(),
            entry,
            target,
            layers,
            halt,
            has_failed,
            is_handled: false,
            decided,
        };
        let outcome = this.pass_on();
        let is_arbiter_s = this.decided.is_some_and(|(value, _)| value == this.results.integer[0]);
        if !is_arbiter_s {
            this.guest.0.note_host_contact();
        }
        outcome.map_err(|error| Halt::Host(error.into()))?;
        this.halt.map_or(Ok(this.results), Err)
    }
}

impl Route {
    #[inline]
    pub fn follow(
        &self,
        guest: &mut Guest,
        arguments: &Arguments,
        stack: u64,
        results: &mut Results,
    ) -> Result<(), Halt> {
        match self.function.as_ref().filter(|_| self.layers.is_empty()) {
            // A bare link or constant runs none of the host's code.
            Some(function) if function.stub.is_some() => {
                (function.closure)(guest, arguments, stack, results).map_err(Halt::Host)
            }
            Some(function) => {
                masks::letting_signals_in(|| (function.closure)(guest, arguments, stack, results).map_err(Halt::Host))
            }
            None => masks::letting_signals_in(|| {
                let (entry, target) =
                    (entry_of(guest, &self.module, self.number), Target::Function(self.function.as_ref()));
                *results = Crossing::run(guest, (entry, target, &self.layers), arguments, stack)?;
                Ok(())
            }),
        }
    }
}

pub(super) fn callback_pointer(guest: &Guest, number: usize) -> u64 {
    guest.memory().address(guest.0.domain().gates.gate(number as u32)).get()
}

pub(super) fn entry_of<'a>(guest: &Guest, module: &'a Module, number: usize) -> Entry<'a> {
    match module.image().imports().get(number.wrapping_sub(FIRST_IMPORT)) {
        Some(name) => Entry::Import(name),
        None => Entry::Callback(callback_pointer(guest, number)),
    }
}

impl Route {
    pub(super) fn slot(self: &Arc<Self>) -> Slot {
        Slot { run: follow, closure_address: HostAddress::of(Arc::as_ptr(self)), stub_address: HostAddress::NULL }
    }
}

unsafe extern "sysv64" fn follow(context: *mut Context, frame: &mut ImportFrame, route: HostAddress) -> bool {
    // SAFETY: the call in progress lent its guest to the gate, and the table keeps the route alive until it ends.
    let (guest, route): (_, &Route) = unsafe { (guest_of_mut(Instance::at(context)), &*route.as_ptr()) };
    serve_import(guest, frame, |guest, arguments, stack, results| route.follow(guest, arguments, stack, results))
}
