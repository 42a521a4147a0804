//! The signals that a domain sends to itself. No real signal is involved, and a fault is never
//! offered to the module's handlers.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::*;
use rustix::io::Errno;

use super::{Call, Outcome, process, refusal};
use crate::guest::Halt;
use crate::host::signals::bit;
use crate::report::{Cause, FaultKind};
use crate::x86::registers::{CONTEXT_INDEXES, R11, RAX, RDI, RDX, RSI, RSP, Registers};

const UNBLOCKABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);
/// Those that a process survives by default. A domain is not stopped either.
const HARMLESS: [c_int; 8] = [SIGCHLD, SIGURG, SIGWINCH, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];
const RED_ZONE: u64 = 128;

// A handler's frame, in words: its return address, a `ucontext_t` and a `siginfo_t`.
const CONTEXT: usize = 1;
const SAVED_REGISTERS: usize = CONTEXT + offset_of!(ucontext_t, uc_mcontext) / 8;
const SAVED_MASK: usize = CONTEXT + offset_of!(ucontext_t, uc_sigmask) / 8;
const INFO: usize = CONTEXT + size_of::<ucontext_t>() / 8;
const FRAME_WORDS: usize = INFO + size_of::<siginfo_t>() / 8;

#[derive(Default)]
pub struct State {
    /// The kernel's `struct sigaction`: handler, flags, restorer and mask.
    actions: BTreeMap<c_int, [u64; 4]>,
    blocked: u64,
    pending: u64,
    /// The alternate stack's start and size.
    stack: Option<(u64, u64)>,
}

impl State {
    pub fn raise(&mut self, signal: c_int) {
        self.pending |= bit(signal);
    }
}

fn signal_number(number: u64) -> Outcome<c_int> {
    Ok(Some(number as c_int).filter(|signal| (1..=64).contains(signal)).ok_or(Errno::INVAL)?)
}

impl Call<'_> {
    pub(super) fn sigaction(&mut self, signal: u64, new: u64, old: u64) -> Outcome {
        let signal = signal_number(signal)?;
        let previous = self.state.signals.actions.get(&signal).copied().unwrap_or_default();
        if new != 0 {
            if bit(signal) & UNBLOCKABLE != 0 {
                return Err(Errno::INVAL.into());
            }
            let action = self.words(new)?;
            self.state.signals.actions.insert(signal, action);
            if action[0] == SIG_IGN as u64 {
                self.state.signals.pending &= !bit(signal);
            }
        }
        self.offer_words(old, &previous)
    }

    pub(super) fn sigprocmask(&mut self, how: u64, new: u64, old: u64) -> Outcome {
        let previous = self.state.signals.blocked;
        if new != 0 {
            let [mask] = self.words(new)?;
            let blocked = match how as c_int {
                SIG_BLOCK => previous | mask,
                SIG_UNBLOCK => previous & !mask,
                SIG_SETMASK => mask,
                _ => return Err(Errno::INVAL.into()),
            };
            self.state.signals.blocked = blocked & !UNBLOCKABLE;
        }
        self.offer_words(old, &[previous])
    }

    pub(super) fn sigpending(&mut self, address: u64) -> Outcome {
        self.put_words(address, &[self.state.signals.pending])
    }

    pub(super) fn sigaltstack(&mut self, new: u64, old: u64) -> Outcome {
        let previous = self.state.signals.stack;
        if new != 0 {
            let [start, flags, size] = self.words(new)?;
            self.state.signals.stack = (flags as c_int & SS_DISABLE == 0).then_some((start, size));
        }
        let none = [0, SS_DISABLE as u64, 0];
        self.offer_words(old, &previous.map_or(none, |(start, size)| [start, 0, size]))
    }

    pub(super) fn kill(&mut self, target: u64, signal: u64) -> Outcome {
        if ![0, process::ID as c_int].contains(&(target as c_int)) {
            return Err(refusal(Errno::PERM, "a domain can signal only itself"));
        }
        if signal as c_int != 0 {
            self.state.signals.raise(signal_number(signal)?);
        }
        Ok(0)
    }

    /// Acts on a pending signal, as a system call returns.
    ///
    /// A handler's frame has no vector registers. They are dead across the C library's functions
    /// that can get here.
    pub(super) fn deliver_signal(&mut self, registers: &mut Registers) -> Result<(), Halt> {
        loop {
            let signals = &mut self.state.signals;
            let due = signals.pending & !signals.blocked;
            if due == 0 {
                return Ok(());
            }
            let signal = due.trailing_zeros() as c_int + 1;
            signals.pending &= !bit(signal);
            let action = signals.actions.get(&signal).copied().unwrap_or_default();
            let kind = if signal == SIGABRT { FaultKind::Abort } else { FaultKind::Signal };
            match action[0] as usize {
                SIG_IGN => {}
                SIG_DFL if HARMLESS.contains(&signal) => {}
                SIG_DFL => return Err(Cause::numbered(kind, signal as u8).into()),
                _ => return self.enter_handler(registers, signal, action),
            }
        }
    }

    fn enter_handler(
        &mut self,
        registers: &mut Registers,
        signal: c_int,
        [handler, flags, restorer, mask]: [u64; 4],
    ) -> Result<(), Halt> {
        let has = |flag: c_int| flags as c_int & flag != 0;
        let function = self.module.function_at(handler).map_err(|error| Halt::Host(error.into()))?;
        let mut frame = [0; FRAME_WORDS];
        frame[0] = restorer;
        for (register, index) in registers.general.into_iter().zip(CONTEXT_INDEXES) {
            frame[SAVED_REGISTERS + index] = register;
        }
        frame[SAVED_REGISTERS + REG_RIP as usize] = registers.rip;
        frame[SAVED_MASK] = self.state.signals.blocked;
        let sender = process::ID | process::USER << 32;
        frame[INFO..INFO + 3].copy_from_slice(&[signal as u64, (SI_TKILL as u32).into(), sender]);

        let rsp = registers.general[RSP];
        let top = match self.state.signals.stack {
            Some((start, size)) if has(SA_ONSTACK) && rsp.wrapping_sub(start) > size => start.wrapping_add(size),
            _ => rsp.wrapping_sub(RED_ZONE),
        };
        let at = (top.wrapping_sub(size_of_val(&frame) as u64) & !15).wrapping_sub(8);
        // Having been written, the frame is known to be in the domain.
        (self.put_words(at, &frame)).map_err(|_| Cause::at(FaultKind::StackOverflow, at))?;
        registers.general[RSP] = at;
        registers.general[RDI] = signal as u64;
        registers.general[RSI] = at + INFO as u64 * 8;
        registers.general[RDX] = at + CONTEXT as u64 * 8;
        registers.general[RAX] = 0;
        registers.general[R11] = handler;
        registers.rip = self.memory.address(function.entry);

        let signals = &mut self.state.signals;
        signals.blocked |= (mask | if has(SA_NODEFER) { 0 } else { bit(signal) }) & !UNBLOCKABLE;
        if has(SA_RESETHAND) {
            signals.actions.remove(&signal);
        }
        Ok(())
    }

    /// The gate checks the new `%rip`, like any other.
    pub(super) fn sigreturn(&mut self, registers: &mut Registers) -> Outcome {
        let frame: [u64; FRAME_WORDS] = self.words(registers.general[RSP].wrapping_sub(8))?;
        registers.general = CONTEXT_INDEXES.map(|index| frame[SAVED_REGISTERS + index]);
        registers.rip = frame[SAVED_REGISTERS + REG_RIP as usize];
        self.state.signals.blocked = frame[SAVED_MASK] & !UNBLOCKABLE;
        Ok(registers.general[RAX])
    }
}
