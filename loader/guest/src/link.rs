//! Entries that lead to another domain.
//!
//! Each has a *stub*, with which the import gate does the whole job (see `gates.s`). Where the gate
//! declines, and under a wrapper, the code here does the same in a way that the domains cannot tell.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use sfi_core::arch::frames::{DECLINES, HAS_VECTORS, ImportFrame, Masks, PREPENDS, Stub};
use sfi_core::arch::registers::{Arguments, Registers, Results};
use sfi_core::context::Context;
use sfi_core::host::checkpoint::checkpoint_anywhere;
use sfi_core::host::supervision;
use sfi_core::host::waiting::Interruption;
use sfi_core::instance::Instance;
use sfi_module::halt::{Halt, overtaken};
use sfi_module::{DomainAddress, Error, Function, HostAddress};

use crate::function::HostFunction;
use crate::guest::{Guest, guest_of_mut};
use crate::shared::{Entered, SharedDomain};
use crate::signature::{Signature, mask_results};

struct Link {
    callee: Arc<SharedDomain>,
    function: Function,
    signature: Signature,
    masks: Masks,
}

impl HostFunction {
    /// Calls a function of another domain, on the same thread. Only what `signature` names crosses.
    ///
    /// The callee lives as long as the link, unless it is [closed](SharedDomain::close), which is how a
    /// cycle is freed. If another thread has it, the call waits.
    pub fn link(callee: &Arc<SharedDomain>, function: Function, signature: &Signature) -> Result<Self, Error> {
        if function.module_id() != callee.module().loaded().id() {
            return Err(Error::invalid("the function belongs to another module"));
        }
        let masks = signature.masks()?;
        Ok(Self::from_link(Link { callee: callee.clone(), function, signature: signature.clone(), masks }))
    }

    fn from_link(link: Link) -> Self {
        let link = Arc::new(link);
        let (Link { callee, function, signature, masks }, gates) = (&*link, &link.callee.gates);
        let has_vectors = !signature.vectors.is_empty();
        let (constant, extras) = match signature.constants[..] {
            _ if signature.stack != 0 || signature.x87_results != 0 => (0, DECLINES),
            [] => (0, 0),
            [(0, value)] if signature.integers.len() < 6 => (value, PREPENDS),
            _ => (0, DECLINES),
        };
        let base = DomainAddress::base_of(callee.base());
        let stub = Stub {
            masks: *masks,
            constant,
            lock_address: HostAddress::of(&callee.lock),
            context_address: callee.context_address(),
            entry_stub: base.at(if has_vectors { gates.enter_general } else { gates.enter_integers }),
            target: base.at(function.entry()),
            r11: base.at(function.pointer()),
            extras: extras | if has_vectors { HAS_VECTORS } else { 0 },
            link: Some(link.clone()),
        };
        let (unchanged, leads_to_time_limit) = (link.clone(), callee.has_time_limit());
        let mut function = Self::of_loader(move |guest, arguments, stack, results| {
            let outcome = link.call(guest, *arguments, stack, results);
            Ok(outcome.map_err(|error| guest.link_error(link.callee.name(), error))?)
        });
        (function.stub, function.leads_to_time_limit) = (Some(Arc::new(stub)), leads_to_time_limit);
        function.remade_by(move |value| Self::from_link(unchanged.with_constant(value)))
    }
}

impl Link {
    /// The new one goes after the constants that lead the arguments.
    fn with_constant(&self, value: u64) -> Self {
        let mut signature = self.signature.clone();
        let leading = signature.constants.iter().enumerate().take_while(|(index, it)| it.0 == *index).count();
        signature.constants[leading..].iter_mut().for_each(|(position, _)| *position += 1);
        signature.constants.insert(leading, (leading, value));
        Self { callee: self.callee.clone(), signature, ..*self }
    }

    #[inline]
    fn call(&self, guest: &mut Guest, mut given: Arguments, stack: u64, results: &mut Results) -> Result<(), Error> {
        let stack = self.signature.translate(&self.masks, &mut given, guest.memory(), stack)?;
        let outcome = SharedDomain::lend(guest, || {
            *results = wait_for(&self.callee)?.call_with(self.function, &given, &stack, self.signature.x87_results)?;
            Ok(())
        });
        mask_results(&self.masks, results);
        outcome.map_err(|failure| guest.explain_failure(failure))
    }
}

enum Refusal {
    Error(Error),
    /// The caller's own, while it waited.
    Halt(Halt),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

#[inline]
fn wait_for(callee: &SharedDomain) -> Result<Entered<'_>, Refusal> {
    match callee.enter_unless(checkpoint_anywhere) {
        Ok(entered) => Ok(entered?),
        Err(Interruption::Deadlock) => Err(Error::Busy.into()),
        Err(Interruption::Halt(halt)) => Err(Refusal::Halt(halt)),
    }
}

impl Guest {
    /// From a host function, enters another domain as a link would: it waits if another thread is
    /// inside, for no longer than this domain's call may last.
    pub fn visit<'a>(&mut self, callee: &'a SharedDomain) -> Result<Entered<'a>, Error> {
        wait_for(callee).map_err(|failure| self.explain_failure(failure))
    }

    #[cold]
    fn explain_failure(&mut self, failure: Refusal) -> Error {
        match failure {
            Refusal::Error(error) => error,
            Refusal::Halt(halt) => {
                self.0.halt(halt, &Registers::on_stack(self.0.context().stack_pointer));
                self.0.stop_error()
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
    caller: *mut Context,
    frame: &mut ImportFrame,
    stub: &Stub,
    other_users: u32,
) -> bool {
    let link: &Link = stub.link.as_ref().and_then(|link| link.downcast_ref()).expect("only a link makes a direct call");
    // SAFETY: the gate has the caller's `&mut Guest`, entered the callee by its bias, and wrote the results.
    let (caller, mut callee, results) = unsafe {
        (guest_of_mut(Instance::at(caller)), link.callee.resume_biased(), MaybeUninit::assume_init_ref(&frame.results))
    };
    let settle = || supervision::interruptible(false, || callee.0.settle_after_quick_call(&mut []));
    let outcome = catch_unwind(AssertUnwindSafe(settle)).map_err(Halt::Panic);
    drop(callee);
    let failed = |error| Halt::Host(caller.link_error(link.callee.name(), error).into());
    let outcome = outcome.and_then(|settled| settled.map_err(failed));
    let is_free = caller.0.thread().loans.are_none(other_users);
    let outcome = outcome.and_then(|()| if is_free { Ok(()) } else { Err(Halt::Host(overtaken().into())) });
    caller.0.after_host_function(frame.stack_pointer, outcome.map(|()| results))
}
