//! Interposition: the host's code round entries of a domain's table, whatever their signatures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sfi_verifier::escape;
use sfi_verifier::layout::IN_USE_BELOW_STACK;

use super::{Content, HostFunction, LAST_SYSCALL};
use crate::arbiter::{self, Failure};
use crate::guest::Halt;
use crate::host::suspension::{Suspension, suspend};
use crate::host::{masks, supervision};
use crate::report::{Cause, FaultKind};
use crate::x86::registers::{RSP, Registers};
use crate::{Arguments, Error, Guest, HostError, Module, Results, Syscall, Trace};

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
    module: Module,
    number: usize,
    function: Option<HostFunction>,
    layers: Arc<[Layer]>,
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

enum Target<'a> {
    Function(Option<&'a HostFunction>),
    Arbiter(&'a mut Registers),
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
        let outcome = if self.halt.is_some() || self.has_failed { Err(self.halt.as_ref()) } else { Ok(value) };
        Some(Trace::new(self.syscall()?, outcome, reason, &self.guest.memory))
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
            (Some(syscall), Target::Arbiter(registers)) => {
                match supervision::interruptible(true, || arbiter::perform(self.guest, syscall, registers)) {
                    Ok(value) => self.decide(value, None),
                    Err(Failure::Errno(errno, reason)) => self.decide(arbiter::negated(errno), reason),
                    Err(Failure::Halt(halt)) => self.halt = Some(halt),
                }
            }
            (_, &mut Target::Function(Some(function))) => return self.call(function),
            _ => self.halt = Some(Cause::new(FaultKind::UnboundCallback).into()),
        }
        Ok(())
    }

    #[inline(always)]
    fn run(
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
        this.guest.has_met_host |= !is_arbiter_s || this.guest.table.has_later_wrappers.load(Relaxed);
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
                    (guest.entry(&self.module, self.number), Target::Function(self.function.as_ref()));
                *results = Crossing::run(guest, (entry, target, &self.layers), arguments, stack)?;
                Ok(())
            }),
        }
    }
}

impl Guest {
    pub(super) fn route(&self, content: &Content, number: usize) -> Route {
        let function = content.functions.get(number).cloned().flatten();
        Route { module: self.module.clone(), number, function, layers: content.layers.clone() }
    }

    /// Gives the result of a system call.
    pub(crate) fn syscall_through_wrappers(
        &mut self,
        syscall: Syscall,
        registers: &mut Registers,
    ) -> Result<u64, Halt> {
        let Some(layers) = self.table.layers_for_syscall(syscall.number) else {
            return arbiter::returned(arbiter::perform(self, syscall, registers));
        };
        // A wrapper may call the domain, whose interrupted function may be using its red zone.
        let stack = registers.general[RSP];
        let outer = std::mem::replace(&mut self.stack_pointer, stack.wrapping_sub(IN_USE_BELOW_STACK.into()));
        let arguments = Arguments { integer: syscall.arguments, ..Arguments::default() };
        let call = (Entry::Syscall(syscall.number), Target::Arbiter(registers), &layers[..]);
        let outcome = supervision::interruptible(false, || {
            masks::letting_signals_in(|| Crossing::run(self, call, &arguments, stack))
        });
        self.stack_pointer = outer;
        Ok(outcome?.integer[0])
    }
}
