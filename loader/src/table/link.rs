//! Entries that lead to another domain, or to a constant.
//!
//! Each has a *stub*, with which the import gate does the whole job (see `gates.s`). Where the gate
//! declines, and under a wrapper, the code here does the same in a way that the domains cannot tell.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::signature::Masks;
use super::{HostFunction, Signature};
use crate::guest::{Core, Halt};
use crate::host::supervision;
use crate::host::suspension::overtaken;
use crate::host::waiting::Interruption;
use crate::x86::gates::ImportFrame;
use crate::x86::registers::Registers;
use crate::{Arguments, Entered, Error, Function, Guest, Results, SharedDomain};

/// Bits of [`Stub::extras`].
pub const PREPENDS: u8 = 1;
pub const HAS_VECTORS: u8 = 2;
pub const DECLINES: u8 = 4;

#[derive(Default)]
#[repr(C)]
pub struct Stub {
    pub masks: Masks,
    /// The answer, or what goes ahead of the arguments.
    pub constant: u64,
    /// Of the callee's `SharedDomain`. Zero for a constant answer.
    pub lock_address: usize,
    pub core_address: usize,
    /// Addresses in the callee, as in a `Destination`.
    pub gate: u64,
    pub target: u64,
    pub r11: u64,
    pub extras: u8,
    link: Option<Arc<Link>>,
}

struct Link {
    callee: Arc<SharedDomain>,
    function: Function,
    signature: Signature,
    masks: Masks,
}

impl HostFunction {
    /// Answers every call with `value` in `%rax`, from the gate itself.
    pub fn constant(value: u64) -> Self {
        let mut function = Self::new(move |_, _| Ok(value));
        function.stub = Some(Arc::new(Stub { constant: value, ..Stub::default() }));
        function
    }

    /// Calls a function of another domain, on the same thread. Only what `signature` names crosses.
    ///
    /// The callee lives as long as the link, unless it is [closed](SharedDomain::close), which is how a
    /// cycle is freed. If another thread has it, the call waits.
    pub fn link(callee: &Arc<SharedDomain>, function: Function, signature: &Signature) -> Result<Self, Error> {
        if function.module != callee.module().0.id {
            return Err(Error::invalid("the function belongs to another module"));
        }
        let masks = signature.masks()?;
        Ok(Self::from_link(Link { callee: callee.clone(), function, signature: signature.clone(), masks }))
    }

    fn from_link(link: Link) -> Self {
        let link = Arc::new(link);
        let (Link { callee, function, signature, masks }, gates) = (&*link, &link.callee.module().0.gates);
        let has_vectors = !signature.vectors.is_empty();
        let (constant, extras) = match signature.constants[..] {
            _ if signature.stack != 0 || signature.x87_results != 0 => (0, DECLINES),
            [] => (0, 0),
            [(0, value)] if signature.integers.len() < 6 => (value, PREPENDS),
            _ => (0, DECLINES),
        };
        let stub = Stub {
            masks: *masks,
            constant,
            lock_address: Arc::as_ptr(callee).expose_provenance(),
            core_address: callee.core_address(),
            gate: callee.base() + u64::from(if has_vectors { gates.enter_general } else { gates.enter_integers }),
            target: callee.base() + u64::from(function.entry),
            r11: callee.base() + u64::from(function.pointer),
            extras: extras | if has_vectors { HAS_VECTORS } else { 0 },
            link: Some(link.clone()),
        };
        let mut function = Self::of_loader(move |guest, arguments, stack, results| {
            let outcome = link.call(guest, *arguments, stack, results);
            Ok(outcome.map_err(|error| guest.link_error(link.callee.name(), error))?)
        });
        function.stub = Some(Arc::new(stub));
        function
    }

    /// Puts `value` ahead of the caller's integer arguments, where it can neither see nor forge it.
    /// The host's own code then gets only the first five of those.
    pub fn with_constant(self, value: u64) -> Self {
        if let Some(remake) = &self.remake {
            return remake(value);
        }
        match self.stub.as_ref().map(|stub| &stub.link) {
            Some(None) => self,
            Some(Some(link)) => {
                let mut signature = link.signature.clone();
                let leading = signature.constants.iter().enumerate().take_while(|(index, it)| it.0 == *index).count();
                signature.constants[leading..].iter_mut().for_each(|(position, _)| *position += 1);
                signature.constants.insert(leading, (leading, value));
                Self::from_link(Link { callee: link.callee.clone(), signature, ..**link })
            }
            None => Self::of_loader(move |guest, arguments, stack, results| {
                let [a, b, c, d, e, _] = arguments.integer;
                (self.closure)(guest, &Arguments { integer: [value, a, b, c, d, e], ..*arguments }, stack, results)
            }),
        }
    }

    pub(super) fn leads_to_time_limit(&self) -> bool {
        self.stub.as_ref().and_then(|stub| stub.link.as_ref()).is_some_and(|link| link.callee.has_time_limit())
    }
}

impl Link {
    #[inline]
    fn call(&self, guest: &mut Guest, mut given: Arguments, stack: u64, results: &mut Results) -> Result<(), Error> {
        let stack = self.signature.translate(&self.masks, &mut given, &guest.memory, stack)?;
        let outcome = SharedDomain::lend(guest, || {
            *results = wait_for(&self.callee)?.call_with(self.function, &given, &stack, self.signature.x87_results)?;
            Ok(())
        });
        self.masks.apply_to(results);
        outcome.map_err(|failure| guest.explain_failure(failure))
    }
}

enum Failure {
    Error(Error),
    /// The caller's own, while it waited.
    Halt(Halt),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

#[inline]
fn wait_for(callee: &SharedDomain) -> Result<Entered<'_>, Failure> {
    match callee.enter_unless(supervision::checkpoint_anywhere) {
        Ok(entered) => Ok(entered?),
        Err(Interruption::Deadlock) => Err(Error::Busy.into()),
        Err(Interruption::Halt(halt)) => Err(Failure::Halt(halt)),
    }
}

impl Guest {
    /// From a host function, enters another domain as a link would: it waits if another thread is
    /// inside, for no longer than this domain's call may last.
    pub fn visit<'a>(&mut self, callee: &'a SharedDomain) -> Result<Entered<'a>, Error> {
        wait_for(callee).map_err(|failure| self.explain_failure(failure))
    }

    #[cold]
    fn explain_failure(&mut self, failure: Failure) -> Error {
        match failure {
            Failure::Error(error) => error,
            Failure::Halt(halt) => {
                self.halt(halt, &Registers::on_stack(self.stack_pointer));
                self.stop_error()
            }
        }
    }

    /// Says which call between domains failed, unless the error already tells where it arose.
    #[cold]
    pub fn link_error(&self, callee: &str, error: Error) -> Error {
        match error {
            Error::Fault(_) | Error::Host(_) | Error::Link { .. } => error,
            _ => Error::Link { caller: self.name().into(), callee: callee.into(), source: Arc::new(error) },
        }
    }
}

/// The import gate calls this after a direct call in which either side stopped, woke its floating-point
/// state or was left with a borrower. It has left the results in `frame`, and the callee locked.
///
/// # Safety
///
/// Only that gate may call it.
pub unsafe extern "sysv64" fn on_direct_return(
    caller: *mut Core,
    frame: &mut ImportFrame,
    stub: &Stub,
    other_users: u32,
) -> bool {
    let link = stub.link.as_ref().expect("only a link makes a direct call");
    // SAFETY: the gate has the caller's `&mut Guest`, entered the callee as its favourite, and wrote the results.
    let (caller, mut callee, results): (&mut Guest, _, _) =
        unsafe { (&mut *caller, link.callee.resume_as_favourite(), MaybeUninit::assume_init_ref(&frame.results)) };
    let settle = || supervision::interruptible(false, || callee.settle_after_quick_call(&mut []));
    let outcome = catch_unwind(AssertUnwindSafe(settle)).map_err(Halt::Panic);
    drop(callee);
    let failed = |error| Halt::Host(caller.link_error(link.callee.name(), error).into());
    let outcome = outcome.and_then(|settled| settled.map_err(failed));
    let is_free = caller.loans.are_none(other_users);
    let outcome = outcome.and_then(|()| if is_free { Ok(()) } else { Err(Halt::Host(overtaken().into())) });
    caller.after_host_function(frame.stack_pointer, outcome.map(|()| results))
}
