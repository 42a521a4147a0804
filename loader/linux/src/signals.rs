//! The signals that a domain sends to itself. No real signal is involved, and a fault is never
//! offered to the module's handlers. A thread handles one as a system call returns, or is woken or paused for it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use libc::*;
use rustix::io::Errno;
use sfi_core::arch::interrupted::Saved;
use sfi_core::arch::registers::{CONTEXT_INDEXES, R11, RAX, RDI, RDX, RSI, RSP, Registers};
use sfi_core::halt::{Failure, Halt, Outcome, negated, refusal};
use sfi_module::{Cause, FaultKind};
use sfi_os::signals::mask::bit;
use sfi_os::syscall::Syscall;
use sfi_os::watchdog;
use sfi_verifier::layout::IN_USE_BELOW_STACK;

use crate::pending::take_signal;
use crate::state::{Call, Sequel};
use crate::{futex, process};

const UNBLOCKABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);
/// Those that a process survives by default. A domain is not stopped either.
const HARMLESS: [c_int; 8] = [SIGCHLD, SIGURG, SIGWINCH, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];

// A handler's frame, in words: its return address, a `ucontext_t` and a `siginfo_t`.
const CONTEXT: usize = 1;
const SAVED_REGISTERS: usize = CONTEXT + offset_of!(ucontext_t, uc_mcontext) / 8;
const SAVED_MASK: usize = CONTEXT + offset_of!(ucontext_t, uc_sigmask) / 8;
const INFO: usize = CONTEXT + size_of::<ucontext_t>() / 8;
const FRAME_WORDS: usize = INFO + size_of::<siginfo_t>() / 8;

/// Holds a [`Sequel`].
const SEQUEL: usize = SAVED_REGISTERS + REG_TRAPNO as usize;

/// A handler that leaves by `longjmp` never says so. Past this many, the oldest is taken to have done that.
const MOST_INTERRUPTIONS: usize = 32;

fn signal_number(number: u64) -> Outcome<c_int> {
    Ok(Some(number as c_int).filter(|signal| (1..=64).contains(signal)).ok_or(Errno::INVAL)?)
}

fn is_ignored(signal: c_int, [handler, ..]: [u64; 4]) -> bool {
    handler == SIG_IGN as u64 || handler == SIG_DFL as u64 && HARMLESS.contains(&signal)
}

/// The start of a `siginfo_t`.
fn information(signal: c_int) -> [u64; 3] {
    [signal as u64, (SI_TKILL as u32).into(), process::ID | process::USER << 32]
}

fn death(signal: c_int) -> Halt {
    Cause::numbered(if signal == SIGABRT { FaultKind::Abort } else { FaultKind::Signal }, signal as u8).into()
}

/// Whether Linux would make an interrupted call again, after a handler with these flags.
fn is_restarted(Syscall { number, arguments }: Syscall, flags: c_int) -> bool {
    match number as c_long {
        libc::SYS_futex if [FUTEX_LOCK_PI, futex::LOCK_PI2].contains(&(arguments[1] as c_int & 0x7f)) => true,
        libc::SYS_futex if arguments[3] != 0 => false,
        number => {
            let transfers = [SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_futex, SYS_flock, SYS_fcntl];
            flags & SA_RESTART != 0 && transfers.contains(&number)
        }
    }
}

impl Call<'_> {
    fn block(&self, mask: u64) -> u64 {
        self.task.blocked.swap(mask & !UNBLOCKABLE, SeqCst)
    }

    fn action(&self, signal: c_int) -> [u64; 4] {
        self.common().actions.get(&signal).copied().unwrap_or_default()
    }

    pub(crate) fn raise(&self, signal: c_int) {
        self.task.pending.fetch_or(bit(signal), SeqCst);
    }

    pub(crate) fn sigaction(&mut self, signal: u64, new: u64, old: u64) -> Outcome {
        let signal = signal_number(signal)?;
        let mut previous = self.action(signal);
        if new != 0 {
            if bit(signal) & UNBLOCKABLE != 0 {
                return Err(Errno::INVAL.into());
            }
            let action = self.words(new)?;
            previous = self.common().actions.insert(signal, action).unwrap_or_default();
            while action[0] == SIG_IGN as u64 && take_signal(self.task, bit(signal)).is_some() {}
        }
        self.offer_words(old, &previous)
    }

    pub(crate) fn sigprocmask(&mut self, how: u64, new: u64, old: u64) -> Outcome {
        let previous = self.task.blocked.load(SeqCst);
        if new != 0 {
            let [mask] = self.words(new)?;
            self.block(match how as c_int {
                SIG_BLOCK => previous | mask,
                SIG_UNBLOCK => previous & !mask,
                SIG_SETMASK => mask,
                _ => return Err(Errno::INVAL.into()),
            });
        }
        self.offer_words(old, &[previous])
    }

    pub(crate) fn sigpending(&mut self, address: u64) -> Outcome {
        self.put_words(address, &[self.task.pending.load(SeqCst) | self.task.process_pending.load(SeqCst)])
    }

    pub(crate) fn sigaltstack(&mut self, new: u64, old: u64) -> Outcome {
        let previous = self.state.signal_stack;
        if new != 0 {
            let [start, flags, size] = self.words(new)?;
            self.state.signal_stack = (flags as c_int & SS_DISABLE == 0).then_some((start, size));
        }
        let none = [0, SS_DISABLE as u64, 0];
        self.offer_words(old, &previous.map_or(none, |(start, size)| [start, 0, size]))
    }

    /// Replaces the mask until this system call returns, unless the address is null.
    pub(crate) fn suspend_mask(&mut self, address: u64) -> Outcome<()> {
        if address != 0 {
            let [mask] = self.words(address)?;
            self.state.suspended_mask = Some(self.block(mask));
            self.pass_signals_on();
        }
        Ok(())
    }

    pub(crate) fn sigtimedwait(&mut self, set: u64, info: u64, limit: u64) -> Outcome {
        let ([set], limit) = (self.words(set)?, self.optional_duration(limit)?);
        self.task.awaited.store(set & !UNBLOCKABLE, SeqCst);
        let outcome = self.wait(limit);
        self.task.awaited.store(0, SeqCst);
        if let Err(Failure::Halt(halt)) = outcome {
            return Err(halt.into());
        }
        let signal = take_signal(self.task, set & !UNBLOCKABLE).ok_or(outcome.err().unwrap_or(Errno::AGAIN.into()))?;
        self.offer_words(info, &information(signal)).map(|_| signal as u64)
    }

    pub(crate) fn kill(&mut self, target: u64, signal: u64) -> Outcome {
        if ![0, process::ID as c_int].contains(&(target as c_int)) {
            return Err(refusal(Errno::PERM, "a domain can signal only itself"));
        }
        if signal as c_int == 0 {
            return Ok(0);
        }
        let signal = signal_number(signal)?;
        self.task.process_pending.fetch_or(bit(signal), SeqCst);
        Ok(0)
    }

    /// Wakes another thread for each of the process's signals that this one will not take. It may have been woken for
    /// one, and since have blocked it or ended its call.
    pub(crate) fn pass_signals_on(&self) {
        let own = if self.task.call.load(SeqCst) == 0 { 0 } else { self.task.takes() };
        let left = self.task.process_pending.load(SeqCst) & !own;
        let Some(threads) = self.threads.filter(|threads| left != 0 && !threads.is_stopped()) else { return };
        for signal in (1..=64).map(bit).filter(|signal| left & signal != 0) {
            let taker = threads.find(|task| task.takes() & signal != 0 && task.call.load(SeqCst) != 0);
            taker.inspect(|task| watchdog::rouse(&task.call));
        }
    }

    pub(crate) fn kill_thread(&mut self, id: u64, signal: u64) -> Outcome {
        let task = match self.threads {
            _ if id as u32 == self.task.id => self.task.clone(),
            Some(threads) => threads.find(|task| task.id == id as u32).ok_or(Errno::SRCH)?,
            None => return Err(refusal(Errno::PERM, "a domain can signal only itself")),
        };
        if signal as c_int == 0 {
            return Ok(0);
        }
        let signal = signal_number(signal)?;
        if task.id == self.task.id {
            self.raise(signal);
            return Ok(0);
        }
        let (action, is_blocked) =
            (self.action(signal), (task.blocked.load(SeqCst) | task.awaited.load(SeqCst)) & bit(signal) != 0);
        if is_blocked || !is_ignored(signal, action) {
            if !is_blocked && action[0] == SIG_DFL as u64 {
                return Err(death(signal).into());
            }
            task.pending.fetch_or(bit(signal), SeqCst);
            watchdog::rouse(&task.call);
        }
        Ok(0)
    }

    /// Takes the next pending signal that has a handler.
    fn next_handler(&self) -> Result<Option<(c_int, [u64; 4])>, Halt> {
        while self.task.due() != 0
            && let Some(signal) = take_signal(self.task, !self.task.blocked.load(SeqCst))
        {
            match self.action(signal) {
                action if is_ignored(signal, action) => {}
                [handler, ..] if handler == SIG_DFL as u64 => return Err(death(signal)),
                action => return Ok(Some((signal, action))),
            }
        }
        Ok(None)
    }

    /// Acts on a pending signal, as a system call returns or else between two of the module's instructions.
    pub(crate) fn deliver_signal(&mut self, after: Option<Syscall>, saved: &mut Saved) -> Result<(), Halt> {
        let (suspended, registers) = (after.and_then(|_| self.state.suspended_mask.take()), &mut saved.frame.registers);
        if let Some((signal, action)) = self.next_handler()? {
            let sequel = match after {
                Some(call)
                    if registers.general[RAX] == negated(Errno::INTR) && is_restarted(call, action[1] as c_int) =>
                {
                    registers.general[RAX] = call.number;
                    Sequel::Restart
                }
                Some(_) => Sequel::Return,
                None => Sequel::Resume,
            };
            let mask = suspended.unwrap_or_else(|| self.task.blocked.load(SeqCst));
            self.enter_handler(registers, signal, action, (mask, sequel))?;
            // Without threads the x87 state may still be the host's. But then only the few calls that raise or unblock
            // a signal get here, and the C library has no vector register live across those.
            if self.threads.is_some() {
                let (at, interrupted) = (registers.general[RSP] as u32, &mut self.state.interrupted);
                interrupted.retain(|&(offset, _)| offset != at);
                if interrupted.len() == MOST_INTERRUPTIONS {
                    interrupted.remove(0);
                }
                interrupted.push((at, saved.set_aside()));
            }
        } else if let Some(mask) = suspended {
            self.block(mask);
        }
        self.pass_signals_on();
        Ok(())
    }

    fn enter_handler(
        &mut self,
        registers: &mut Registers,
        signal: c_int,
        [handler, flags, restorer, mask]: [u64; 4],
        (saved_mask, sequel): (u64, Sequel),
    ) -> Result<(), Halt> {
        let has = |flag: c_int| flags as c_int & flag != 0;
        let function = self.module.function_at(handler).map_err(|error| Halt::Host(error.into()))?;
        let mut frame = [0; FRAME_WORDS];
        frame[0] = restorer;
        for (register, index) in registers.general.into_iter().zip(CONTEXT_INDEXES) {
            frame[SAVED_REGISTERS + index] = register;
        }
        frame[SAVED_REGISTERS + REG_RIP as usize] = registers.rip;
        (frame[SAVED_MASK], frame[SEQUEL]) = (saved_mask, sequel as u64);
        frame[INFO..INFO + 3].copy_from_slice(&information(signal));

        let rsp = registers.general[RSP];
        let top = match self.state.signal_stack {
            Some((start, size)) if has(SA_ONSTACK) && rsp.wrapping_sub(start) > size => start.wrapping_add(size),
            _ => rsp.wrapping_sub(IN_USE_BELOW_STACK.into()),
        };
        let at = (top.wrapping_sub(size_of_val(&frame) as u64) & !15).wrapping_sub(8);
        (self.put_words(at, &frame)).map_err(|_| Cause::at(FaultKind::StackOverflow, at))?;
        registers.general[RSP] = self.memory.confine(at).get();
        registers.general[RDI] = signal as u64;
        registers.general[RSI] = at + INFO as u64 * 8;
        registers.general[RDX] = at + CONTEXT as u64 * 8;
        registers.general[RAX] = 0;
        registers.general[R11] = handler;
        registers.rip = self.memory.address(function.entry()).get();

        self.block(self.task.blocked.load(SeqCst) | mask | if has(SA_NODEFER) { 0 } else { bit(signal) });
        if has(SA_RESETHAND) {
            self.common().actions.remove(&signal);
        }
        Ok(())
    }

    /// The gate checks the new `%rip`, like any other.
    pub(crate) fn sigreturn(&mut self, registers: &mut Registers) -> Outcome {
        let at = registers.general[RSP].wrapping_sub(8);
        let frame: [u64; FRAME_WORDS] = self.words(at)?;
        let kept = self.state.interrupted.extract_if(.., |(offset, _)| *offset == at as u32).next().map(|it| it.1);
        let sequel = [Sequel::Restart, Sequel::Resume].into_iter().find(|&sequel| sequel as u64 == frame[SEQUEL]);
        if matches!((sequel, &kept), (Some(Sequel::Resume), None)) {
            return Err(Halt::Fault(Cause::at(FaultKind::StackOverflow, at)).into());
        }
        self.state.handler_return = (sequel.unwrap_or_default(), kept);
        registers.general = CONTEXT_INDEXES.map(|index| frame[SAVED_REGISTERS + index]);
        registers.rip = frame[SAVED_REGISTERS + REG_RIP as usize];
        self.block(frame[SAVED_MASK]);
        Ok(registers.general[RAX])
    }
}
