//! What every way into a module, and every way out, must do besides the gate's work.
//!
//! The floating-point state is swapped only once the module has run into its *lazy pages*, which hold all the code that can
//! see or change it. With threads, each way in also checks the [bias](crate::threads::bias).

use sfi_memory::{Map, is_on_own_stack};
use sfi_module::halt::Halt;
use sfi_module::{Error, Offset};

use crate::arch::float::FloatState;
use crate::context::Flags;
use crate::host::masks;
use crate::host::thread::Thread;
use crate::instance::Instance;

impl Instance {
    /// Brings what the gates know of the windows up to date.
    pub fn note_windows(&mut self) {
        let is_sharing = self.memory.map(Map::has_windows) || self.thread.member.is_some();
        self.context.flags.set(Flags::SHARING, is_sharing);
    }

    /// Makes the lazy pages executable. It is safe in a signal handler.
    pub(crate) fn wake_float_state(&mut self) -> rustix::io::Result<()> {
        if !self.has(Flags::FLOAT_LIVE) {
            self.memory.set_lazy_code_executable(true)?;
            self.context.flags |= Flags::FLOAT_LIVE;
        }
        Ok(())
    }

    /// Whether the module has modes of its own, or a handler whose return would load floating-point state and flags.
    pub(crate) fn needs_float_state(&self) -> bool {
        self.thread.float.has_own_modes() || self.domain.kernel.has_interrupted_code(&*self.thread.kernel_state)
    }

    /// Makes the lazy pages unexecutable. No call of this domain may be in progress.
    pub(crate) fn put_float_state_to_sleep(&mut self) -> Result<(), Error> {
        if self.has(Flags::FLOAT_LIVE) {
            (self.memory.set_lazy_code_executable(false)).map_err(Error::system("protect a domain's code"))?;
            self.context.flags &= !Flags::FLOAT_LIVE;
            self.thread.float = FloatState::new(self.thread.member.is_some());
            self.thread.float_calls = 0;
        }
        if self.domain.debugger.is_some_and(|debugger| debugger.is_attached()) {
            // It would stop at the fault that wakes the state.
            self.wake_float_state().map_err(Error::system("protect a domain's code"))?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn enter_float_state(&mut self) {
        if self.has(Flags::FLOAT_LIVE) {
            self.thread.float.enter();
        }
    }

    /// For each way out of the module.
    #[inline]
    pub(crate) fn leave_module(&mut self, x87: &mut [[u64; 2]]) {
        self.thread.task.stop_running_biased();
        if self.has(Flags::FLOAT_LIVE) {
            self.thread.float.leave(x87);
        }
    }

    /// For each way into a module with threads. False if another of them has stopped it.
    #[inline(always)]
    pub(crate) fn resume_beside_threads(&mut self) -> Result<bool, Halt> {
        let Some(member) = &self.thread.member else { return Ok(true) };
        // A revocation could not pause a thread that has blocked the wake signal.
        let is_biased = !(self.memory.has_new_writer || Thread::current().may_block_signals())
            && member.threads.bias.start_running(member.owner, &self.thread.task);
        let is_admitted = is_biased || self.guard_against_other_threads().map_err(|error| Halt::Host(error.into()))?;
        self.keep_signals_coming();
        Ok(is_admitted)
    }

    #[inline(never)]
    fn guard_against_other_threads(&mut self) -> Result<bool, Error> {
        if let Some(member) = &self.thread.member {
            member.threads.bias.give_up(member.owner);
            member.threads.revoke_bias()?;
        }
        self.memory.has_new_writer = false;
        self.wake_float_state().map_err(Error::system("protect a domain's code"))?;
        masks::hold_back(&self.context)?;
        Ok(self.threads().is_some_and(|threads| threads.admits_call()))
    }

    /// Before the loader itself gives `%rsp` a value, does what the module's guard would.
    #[inline]
    pub(crate) fn admit_stack_pointer(&mut self, stack_pointer: u64) -> Result<(), Error> {
        if self.thread.member.is_some() || is_on_own_stack(Offset::truncating(stack_pointer)) {
            return Ok(());
        }
        self.memory.map_mut(Map::allow_other_stacks)
    }
}
