//! The host's side of the import gate: what comes before and after whatever an entry leads to.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sfi_module::Offset;
use sfi_module::halt::Halt;

use crate::arch::frames::ImportFrame;
use crate::arch::registers::{Arguments, Registers, Results};
use crate::arch::signal_context::RETURN_SITE_LENGTH;
use crate::context::Flags;
use crate::host::checkpoint::checkpoint;
use crate::host::supervision;
use crate::host::thread::Thread;
use crate::instance::Instance;

impl Instance {
    /// Says whether the domain goes on.
    #[inline(always)]
    pub fn serve_import(
        &mut self,
        frame: &mut ImportFrame,
        body: impl FnOnce(&mut Instance, &Arguments, u64, &mut Results) -> Result<(), Halt>,
    ) -> bool {
        if !self.context.flags.is_empty() {
            self.before_host_function();
        }
        self.share_context();
        let outer = std::mem::replace(&mut self.context.stack_pointer, frame.stack_pointer);
        let stack = frame.stack_pointer.wrapping_add(8);
        let results = frame.results.write(Results::default());
        let outcome = catch_unwind(AssertUnwindSafe(|| body(self, &frame.arguments, stack, results)));
        self.context.stack_pointer = outer;
        match outcome {
            Ok(Ok(())) if self.context.flags.is_empty() && results.x87_count == 0 => true,
            Ok(Ok(())) => self.after_host_function(frame.stack_pointer, Ok(results)),
            Ok(Err(halt)) => self.after_host_function(frame.stack_pointer, Err(halt)),
            Err(payload) => self.after_host_function(frame.stack_pointer, Err(Halt::Panic(payload))),
        }
    }

    #[cold]
    #[inline(never)]
    fn before_host_function(&mut self) {
        self.context.has_met_host = true;
        self.leave_module(&mut []);
        supervision::direct_deadline(&self.context);
        Thread::current().gates.watch.set_interruptible(false);
    }

    #[cold]
    #[inline(never)]
    pub fn after_host_function(&mut self, stack_pointer: u64, outcome: Result<&Results, Halt>) -> bool {
        Thread::current().gates.watch.set_interruptible(true);
        if self.has(Flags::SHARING) {
            self.memory.end_views();
        }
        let outcome = outcome.and_then(|results| {
            checkpoint()?;
            if results.x87_count != 0 {
                self.wake_float_state().map_err(|errno| Halt::Host(errno.into()))?;
            }
            if self.thread.task.due() != 0 {
                self.pause_on_return(stack_pointer);
            }
            self.resume_beside_threads()?;
            Ok(results)
        });
        match outcome {
            Ok(results) if !self.needs_reset() => {
                self.enter_float_state();
                if results.x87_count != 0 {
                    self.thread.float.push(results);
                }
                return true;
            }
            Ok(_) => {}
            Err(halt) => self.halt(halt, &Registers::on_stack(stack_pointer)),
        }
        self.enter_float_state();
        false
    }

    /// Has the module take its signals now. Wake signals may never find a loop of host calls in the module's code.
    fn pause_on_return(&mut self, stack_pointer: u64) {
        let site = self.memory.read(stack_pointer).map(u32::from_le_bytes).ok();
        if let Some(site) = site.filter(|&site| self.domain.module.image().is_return_site(site)) {
            self.thread.paused_at = (self.memory.address(Offset(site + RETURN_SITE_LENGTH)).get(), 0);
            self.context.flags |= Flags::PAUSED;
        }
    }
}
