//! The arbiter, as the core sees it.

use std::any::Any;
use std::ffi::c_long;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sfi_core::arch::frames::Resume;
use sfi_core::arch::interrupted::Saved;
use sfi_core::arch::registers::{RAX, Registers, SYSCALL_ARGUMENTS};
use sfi_core::host::checkpoint::checkpoint;
use sfi_core::instance::{Instance, Kernel};
use sfi_module::halt::{Failure, Halt, Outcome, returned};
use sfi_module::{Error, Refusals};
use sfi_os::stack;
use sfi_os::sync::{cancellation, locked};
use sfi_os::syscall::Syscall;
use sfi_verifier::layout::CPUID_SYSCALL;

use crate::grants::Grants;
use crate::process::MisplacedThreadPointer;
use crate::state::{Call, Sequel, ThreadState};
use crate::timer_calls::may_start_timer;
use crate::{kernel, namespace, timer_thread};

pub struct Arbiter(Arc<Grants>);

impl Arbiter {
    pub fn new(grants: Arc<Grants>) -> Result<Self, Error> {
        if grants.has_files() {
            kernel::check_writes_are_safe()?;
        }
        let _cancellation = cancellation::postpone();
        namespace::check_names(&grants)?;
        Ok(Self(grants))
    }

    #[inline]
    fn call<'a>(&'a self, instance: &'a mut Instance) -> Call<'a> {
        Call::new(&self.0, instance)
    }

    /// Tries again if the call was broken for a signal that another thread then took.
    fn dispatch(&self, instance: &mut Instance, syscall: Syscall) -> Outcome {
        let mut call = self.call(instance);
        loop {
            let outcome = call.dispatch(syscall);
            if !call.has_lost_signal(&outcome) {
                return outcome;
            }
            let wait_end = call.wait_end;
            checkpoint()?;
            call = Call { wait_end, ..self.call(instance) };
        }
    }

    #[cold]
    fn dispatch_with_timers(&self, instance: &mut Instance, syscall: Syscall) -> Outcome {
        // In the child of a fork any call starts the thread again, but need not fail for want of it.
        timer_thread::ensure(instance)
            .or_else(|failure| if may_start_timer(syscall) { Err(failure) } else { Ok(()) })?;
        let outcome = match instance.threads() {
            Some(_) => self.dispatch(instance, syscall),
            None => timer_thread::within_reach(&instance.thread().task.clone(), || self.dispatch(instance, syscall)),
        };
        // The thread may be late, and a module that has slept past a timer's end expects its signal.
        self.call(instance).common().expire_timers();
        outcome
    }

    /// Its frame is large, and must not be part of its caller's.
    #[inline(never)]
    fn apply_rules(&self, instance: &mut Instance, syscall: Syscall, registers: &mut Registers) -> Outcome {
        let _cancellation = cancellation::postpone();
        let outcome = match syscall.number as c_long {
            libc::SYS_rt_sigreturn => self.call(instance).sigreturn(registers),
            libc::SYS_sigaltstack => self.call(instance).sigaltstack(syscall.arguments, registers),
            libc::SYS_exit => Err(instance.exit_thread(syscall.arguments[0])),
            libc::SYS_clone | libc::SYS_clone3 => {
                self.call(instance).clone_request(syscall).and_then(|request| instance.clone_thread(request, registers))
            }
            _ if self.call(instance).has_timers() || may_start_timer(syscall) => {
                self.dispatch_with_timers(instance, syscall)
            }
            _ => self.dispatch(instance, syscall),
        };
        let call = self.call(instance);
        *call.has_met_host |= call.state.is_unrepeatable || !Call::is_repeatable(syscall.number);
        if let Err(Failure::Errno(errno, Some(reason))) = outcome {
            call.note_refusal(syscall, errno, reason);
        }
        outcome
    }
}

impl Kernel for Arbiter {
    fn new_thread(&self, parent: Option<&dyn Any>, clear_address: u64) -> Box<dyn Any> {
        Box::new(match parent {
            Some(parent) => ThreadState::of(parent).sibling(clear_address),
            None => ThreadState::first(&self.0),
        })
    }

    fn serve(&self, instance: &mut Instance, saved: &mut Saved) -> Result<Resume, Halt> {
        loop {
            let registers = &mut saved.frame.registers;
            let syscall = Syscall {
                // The kernel too looks only at %eax.
                number: (registers.general[RAX] as u32).into(),
                arguments: SYSCALL_ARGUMENTS.map(|register| registers.general[register]),
            };
            if syscall.number == u64::from(CPUID_SYSCALL) {
                registers.general[RAX] = returned(self.call(instance).cpuid(syscall.arguments))?;
                // A wake signal would seldom find a thread that keeps asking in its own code.
                if self.call(instance).threads.is_some() {
                    self.call(instance).deliver_signal(Some(syscall), saved)?;
                }
                return Ok(Resume::AtRcx);
            }
            // This call may be one that a wrapper makes after an outer call's `sigreturn`.
            let outer = std::mem::take(&mut self.call(instance).state.handler_return);
            let result = instance.with_domain(|domain, instance| domain.table.syscall(instance, syscall, registers));
            let (sequel, kept) = std::mem::replace(&mut self.call(instance).state.handler_return, outer);
            registers.general[RAX] = result?;
            kept.inspect(|kept| saved.put_back(kept));
            match sequel {
                Sequel::Return => {
                    return self.call(instance).deliver_signal(Some(syscall), saved).map(|()| Resume::AtRcx);
                }
                Sequel::Resume => return Ok(Resume::AtRip),
                // A forged frame can ask for `sigreturn` again and again.
                Sequel::Restart => checkpoint()?,
            }
        }
    }

    fn perform(&self, instance: &mut Instance, syscall: Syscall, registers: &mut Registers) -> Outcome {
        stack::with_room_for_system_call(|| self.apply_rules(instance, syscall, registers))
    }

    fn interrupt(&self, instance: &mut Instance, saved: &mut Saved) -> Result<(), Halt> {
        self.call(instance).deliver_signal(None, saved)
    }

    fn pass_signals_on(&self, instance: &mut Instance) {
        self.call(instance).pass_signals_on();
    }

    fn announce_exit(&self, instance: &mut Instance) {
        self.call(instance).announce_exit();
    }

    fn has_interrupted_code(&self, state: &dyn Any) -> bool {
        !ThreadState::of(state).interrupted.is_empty()
    }

    fn refusals(&self, state: &dyn Any) -> Refusals {
        let process = &ThreadState::of(state).process;
        Refusals { last: locked(&process.refusals).clone(), has_code: process.refused_code.load(Relaxed) }
    }

    fn explain(&self, halt: &Halt) -> Option<&'static str> {
        let starts_again = matches!(halt, Halt::Host(error) if error.is::<MisplacedThreadPointer>());
        starts_again.then_some("start-up begins again if it can, with the first break moved")
    }
}
