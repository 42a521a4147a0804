//! What a jump table entry can lead to.

use std::sync::Arc;

use sfi_core::arch::frames::{ImportFrame, Slot, Stub};
use sfi_core::arch::registers::{Arguments, Results};
use sfi_core::context::Context;
use sfi_core::host::masks;
use sfi_core::host::suspension::suspend;
use sfi_core::instance::Instance;
use sfi_module::halt::Halt;
use sfi_module::{HostAddress, HostError};

use crate::guest::{Guest, guest_of_mut};

type Closure<'a> = dyn Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync + 'a;

/// What an entry of a domain's jump table leads to: the host's code, a [constant](Self::constant), or
/// [another domain](Self::link). Its arguments are the module's to choose: trust none.
///
/// An error or a panic ends the domain's call, and comes out of the host's call into the domain.
#[derive(Clone)]
pub struct HostFunction {
    slot: Slot,
    pub(crate) closure: Arc<Closure<'static>>,
    pub(crate) stub: Option<Arc<Stub>>,
    /// Whether it is a link to a domain with a time limit.
    pub(crate) leads_to_time_limit: bool,
    /// Stands in for [`with_constant`](Self::with_constant), for a link.
    remake: Option<Arc<dyn Fn(u64) -> Self + Send + Sync>>,
}

impl HostFunction {
    /// For up to six integers or pointers, and a result in `%rax`.
    pub fn new<F>(function: F) -> Self
    where
        F: Fn(&mut Guest, [u64; 6]) -> Result<u64, HostError> + Send + Sync + 'static,
    {
        Self::general(move |guest, arguments, _, results| {
            results.integer[0] = function(guest, arguments.integer)?;
            Ok(())
        })
    }

    /// For any System V signature. It is given the argument registers, the address of the stack
    /// arguments, and result registers that start as zeros.
    pub fn general<F>(function: F) -> Self
    where
        F: Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync + 'static,
    {
        Self::of_loader(move |guest, arguments, stack, results| suspend(|_| function(guest, arguments, stack, results)))
    }

    /// The same for the loader's own code, which switches to no other coroutine.
    #[doc(hidden)]
    pub fn of_loader<F>(function: F) -> Self
    where
        F: Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync + 'static,
    {
        let closure = Arc::new(function);
        let slot = Slot {
            run: run::<F>,
            closure_address: HostAddress::of(Arc::as_ptr(&closure)),
            stub_address: HostAddress::NULL,
        };
        Self { slot, closure, stub: None, leads_to_time_limit: false, remake: None }
    }

    /// Answers every call with `value` in `%rax`, from the gate itself.
    pub fn constant(value: u64) -> Self {
        let mut function = Self::new(move |_, _| Ok(value));
        function.stub = Some(Arc::new(Stub { constant: value, ..Stub::default() }));
        function
    }

    /// Puts `value` ahead of the caller's integer arguments, where it can neither see nor forge it.
    /// The host's own code then gets only the first five of those.
    pub fn with_constant(self, value: u64) -> Self {
        if let Some(remake) = &self.remake {
            return remake(value);
        }
        if self.stub.is_some() {
            return self;
        }
        Self::of_loader(move |guest, arguments, stack, results| {
            let [a, b, c, d, e, _] = arguments.integer;
            (self.closure)(guest, &Arguments { integer: [value, a, b, c, d, e], ..*arguments }, stack, results)
        })
    }

    /// Has [`with_constant`](Self::with_constant) call `remake`, where a constant changes how the other arguments pass.
    #[doc(hidden)]
    pub fn remade_by(self, remake: impl Fn(u64) -> Self + Send + Sync + 'static) -> Self {
        Self { remake: Some(Arc::new(remake)), ..self }
    }

    /// The same function, which keeps `value` alive until no table or configuration has it and no call is in it.
    pub fn keeping(self, value: impl Send + Sync + 'static) -> Self {
        let owner = (self.closure, value);
        let closure = move |guest: &mut Guest, arguments: &Arguments, stack, results: &mut Results| {
            // Naming only the one field would capture only that.
            let whole = &owner;
            whole.0(guest, arguments, stack, results)
        };
        Self { closure: Arc::new(closure), ..self }
    }

    pub(crate) fn slot(&self) -> Slot {
        Slot {
            stub_address: self.stub.as_ref().map_or(HostAddress::NULL, |stub| HostAddress::of(Arc::as_ptr(stub))),
            ..self.slot
        }
    }
}

unsafe extern "sysv64" fn run<F>(context: *mut Context, frame: &mut ImportFrame, closure: HostAddress) -> bool
where
    F: Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync,
{
    // SAFETY: the call in progress lent its `&mut Guest` to the gate. The table keeps the
    // closure alive until no call is in progress.
    let (guest, function): (_, &F) = unsafe { (guest_of_mut(Instance::at(context)), &*closure.as_ptr()) };
    if !guest.0.context().flags.is_empty() && masks::are_held_back() {
        return run_letting_signals_in(guest, frame, function);
    }
    serve_import(guest, frame, |guest, arguments, stack, results| {
        function(guest, arguments, stack, results).map_err(Halt::Host)
    })
}

/// A module with threads has called this one through a link, and is holding the host's signals back.
#[cold]
fn run_letting_signals_in(guest: &mut Guest, frame: &mut ImportFrame, function: &Closure<'_>) -> bool {
    serve_import(guest, frame, |guest, arguments, stack, results| {
        masks::letting_signals_in(|| function(guest, arguments, stack, results).map_err(Halt::Host))
    })
}

/// Runs `body` for the import gate, and says whether the domain goes on.
#[inline(always)]
pub(crate) fn serve_import(
    guest: &mut Guest,
    frame: &mut ImportFrame,
    body: impl FnOnce(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), Halt>,
) -> bool {
    guest.0.serve_import(frame, |instance, arguments, stack, results| {
        body(guest_of_mut(instance), arguments, stack, results)
    })
}
