//! What a jump table entry can lead to, and the host's side of the import gate.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use super::link::Stub;
use super::wrappers::Route;
use crate::guest::{Core, Halt, flag};
use crate::host::suspension::suspend;
use crate::host::thread::Thread;
use crate::host::{masks, supervision};
use crate::x86::gates::ImportFrame;
use crate::x86::registers::Registers;
use crate::{Arguments, Guest, HostError, Results};

type Closure = dyn Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync;

/// One entry, as the import gate reads it.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Slot {
    /// False means that the call is over.
    pub run: unsafe extern "sysv64" fn(*mut Core, &mut ImportFrame, usize) -> bool,
    pub closure_address: usize,
    /// Of a [`Stub`] with which the gate can usually do without `run`, or zero.
    pub stub_address: usize,
}

pub(super) const LOOK_UP: Slot = Slot { run: look_up, closure_address: 0, stub_address: 0 };

/// What an entry of a domain's jump table leads to: the host's code, a [constant](Self::constant), or
/// [another domain](Self::link). Its arguments are the module's to choose: trust none.
///
/// An error or a panic ends the domain's call, and comes out of the host's call into the domain.
#[derive(Clone)]
pub struct HostFunction {
    slot: Slot,
    pub(super) closure: Arc<Closure>,
    pub(super) stub: Option<Arc<Stub>>,
    /// Stands in for [`with_constant`](Self::with_constant), where a constant changes how the other arguments pass.
    pub(crate) remake: Option<Arc<dyn Fn(u64) -> Self + Send + Sync>>,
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
    pub(crate) fn of_loader<F>(function: F) -> Self
    where
        F: Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError> + Send + Sync + 'static,
    {
        let closure = Arc::new(function);
        let slot = Slot { run: run::<F>, closure_address: Arc::as_ptr(&closure).expose_provenance(), stub_address: 0 };
        Self { slot, closure, stub: None, remake: None }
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

    pub(super) fn slot(&self) -> Slot {
        Slot { stub_address: self.stub.as_ref().map_or(0, |stub| Arc::as_ptr(stub).expose_provenance()), ..self.slot }
    }
}

unsafe extern "sysv64" fn run<F>(core: *mut Core, frame: &mut ImportFrame, closure: usize) -> bool
where
    F: Fn(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), HostError>,
{
    // SAFETY: the call in progress lent its `&mut Guest` to the gate. `Slots` keeps the
    // closure alive until no call is in progress.
    let (guest, function): (&mut Guest, &F) = unsafe { (&mut *core, &*ptr::with_exposed_provenance(closure)) };
    if guest.flags != 0 && masks::are_held_back() {
        // SAFETY: passed on. A module with threads has called this one through a link.
        return unsafe { look_up(core, frame, 0) };
    }
    guest.serve_import(frame, |guest, arguments, stack, results| {
        function(guest, arguments, stack, results).map_err(Halt::Host)
    })
}

impl Route {
    pub(super) fn slot(self: &Arc<Self>) -> Slot {
        Slot { run: follow, closure_address: Arc::as_ptr(self).expose_provenance(), stub_address: 0 }
    }
}

unsafe extern "sysv64" fn follow(core: *mut Core, frame: &mut ImportFrame, route: usize) -> bool {
    // SAFETY: as in `run`.
    let (guest, route): (&mut Guest, &Route) = unsafe { (&mut *core, &*ptr::with_exposed_provenance(route)) };
    guest.serve_import(frame, |guest, arguments, stack, results| route.follow(guest, arguments, stack, results))
}

#[inline(never)]
unsafe extern "sysv64" fn look_up(core: *mut Core, frame: &mut ImportFrame, _: usize) -> bool {
    // SAFETY: as in `run`.
    let guest: &mut Guest = unsafe { &mut *core };
    let number = frame.number;
    guest.serve_import(frame, |guest, arguments, stack, results| {
        guest.look_up(number).follow(guest, arguments, stack, results)
    })
}

impl Guest {
    /// Says whether the domain goes on.
    #[inline(always)]
    pub(super) fn serve_import(
        &mut self,
        frame: &mut ImportFrame,
        body: impl FnOnce(&mut Guest, &Arguments, u64, &mut Results) -> Result<(), Halt>,
    ) -> bool {
        if self.flags != 0 {
            self.before_host_function();
        }
        self.share_core();
        let outer = std::mem::replace(&mut self.stack_pointer, frame.stack_pointer);
        let stack = frame.stack_pointer.wrapping_add(8);
        let results = frame.results.write(Results::default());
        let outcome = catch_unwind(AssertUnwindSafe(|| body(self, &frame.arguments, stack, results)));
        self.stack_pointer = outer;
        match outcome {
            Ok(Ok(())) if self.flags == 0 && results.x87_count == 0 => true,
            Ok(Ok(())) => self.after_host_function(frame.stack_pointer, Ok(results)),
            Ok(Err(halt)) => self.after_host_function(frame.stack_pointer, Err(halt)),
            Err(payload) => self.after_host_function(frame.stack_pointer, Err(Halt::Panic(payload))),
        }
    }

    #[cold]
    #[inline(never)]
    fn before_host_function(&mut self) {
        self.has_met_host = true;
        self.leave_module(&mut []);
        supervision::direct_deadline(self);
        Thread::current().watch.set_interruptible(false);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn after_host_function(&mut self, stack_pointer: u64, outcome: Result<&Results, Halt>) -> bool {
        Thread::current().watch.set_interruptible(true);
        if self.has(flag::SHARING) {
            self.memory.end_views();
        }
        let outcome = outcome.and_then(|results| {
            supervision::checkpoint()?;
            if results.x87_count != 0 {
                self.wake_float_state().map_err(|errno| Halt::Host(errno.into()))?;
            }
            self.resume_beside_threads()?;
            Ok(results)
        });
        match outcome {
            Ok(results) if !self.needs_reset() => {
                self.enter_float_state();
                if results.x87_count != 0 {
                    self.float.push(results);
                }
                return true;
            }
            Ok(_) => {}
            Err(halt) => self.halt(halt, &Registers::on_stack(stack_pointer)),
        }
        self.enter_float_state();
        false
    }
}
