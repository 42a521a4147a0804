//! The signals that a domain sends to itself. No real signal is involved, and a fault is never
//! offered to the module's handlers. A thread handles one as a system call returns, or is woken or paused for it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use libc::*;
use rustix::io::Errno;
use sfi_core::arch::interrupted::Saved;
use sfi_core::arch::registers::{CONTEXT_INDEXES, R11, RAX, RDI, RDX, RSI, RSP, Registers};
use sfi_module::halt::{Failure, Halt, Outcome, negated, refusal};
use sfi_module::{Cause, FaultKind, Offset};
use sfi_os::signals::mask::bit;
use sfi_os::syscall::Syscall;
use sfi_os::watchdog;
use sfi_verifier::layout::{IN_USE_BELOW_STACK, PAGE_SIZE, SPILL_PAGE};

use crate::modes::USER;
use crate::pending::{Information, is_ignored};
use crate::state::{Call, Interruption, Sequel};
use crate::{futex, process};

pub const MASK_SIZE: u64 = 8;
const UNBLOCKABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);

// A handler's frame, in words: its return address, a `ucontext_t` and a `siginfo_t`.
const CONTEXT: usize = 1;
const SAVED_STACK: usize = CONTEXT + offset_of!(ucontext_t, uc_stack) / 8;
const SAVED_REGISTERS: usize = CONTEXT + offset_of!(ucontext_t, uc_mcontext) / 8;
const SAVED_MASK: usize = CONTEXT + offset_of!(ucontext_t, uc_sigmask) / 8;
const INFO: usize = CONTEXT + size_of::<ucontext_t>() / 8;
const FRAME_WORDS: usize = INFO + size_of::<siginfo_t>() / 8;

/// Holds a [`Sequel`].
const SEQUEL: usize = SAVED_REGISTERS + REG_TRAPNO as usize;
/// Holds `%rip` as the handler first saw it.
const SHOWN_RIP: usize = SAVED_REGISTERS + REG_CR2 as usize;

/// Linux shows a handler a call that is to be made again with `%rip` on the `syscall`, this far before its end. From
/// 2.41, glibc cancels a blocked thread only then.
const SYSCALL_LENGTH: u64 = 2;

/// A handler that leaves by `longjmp` never says so. Past this many, the oldest is taken to have done that.
const MOST_INTERRUPTIONS: usize = 32;

fn rewind(sequel: Sequel) -> u64 {
    if matches!(sequel, Sequel::Restart) { SYSCALL_LENGTH } else { 0 }
}

fn signal_number(number: u64) -> Outcome<c_int> {
    Ok(Some(number as c_int).filter(|signal| (1..=64).contains(signal)).ok_or(Errno::INVAL)?)
}

/// What the sender has given, or else what Linux would say of it.
fn information(signal: c_int, code: c_int, given: Option<Information>) -> Information {
    let mut words = given.unwrap_or([0, (code as u32).into(), process::ID | USER << 32, 0, 0, 0]);
    words[0] = words[0] & !u64::from(u32::MAX) | signal as u64;
    words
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

    pub(crate) fn raise(&self, signal: c_int) -> Outcome<()> {
        self.common().signals.send(self.task, Some(self.task), information(signal, SI_USER, None))
    }

    pub(crate) fn sigaction(&mut self, signal: u64, new: u64, old: u64) -> Outcome {
        let signal = signal_number(signal)?;
        let mut previous = self.action(signal);
        if new != 0 {
            if bit(signal) & UNBLOCKABLE != 0 {
                return Err(Errno::INVAL.into());
            }
            let mut action: [u64; 4] = self.words(new)?;
            action[3] &= !UNBLOCKABLE;
            previous = self.common().actions.insert(signal, action).unwrap_or_default();
            if is_ignored(signal, action) {
                self.common().signals.discard(self.task, signal);
            }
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

    pub(crate) fn sigpending(&mut self, address: u64, size: u64) -> Outcome {
        let pending = self.task.pending.load(SeqCst) | self.task.process_pending.load(SeqCst);
        let bytes = (pending & self.task.blocked.load(SeqCst)).to_le_bytes();
        self.memory.write(address, bytes.get(..size as usize).ok_or(Errno::INVAL)?)?;
        Ok(0)
    }

    pub(crate) fn sigaltstack(&mut self, [new, old, ..]: [u64; 6], registers: &Registers) -> Outcome {
        let previous = self.state.signal_stack.describe(registers.general[RSP]);
        if new != 0 {
            let new = self.words(new)?;
            self.state.signal_stack.set(new, registers.general[RSP])?;
        }
        self.offer_words(old, &previous)
    }

    /// Replaces the mask until this system call returns, unless the address is null.
    pub(crate) fn suspend_mask(&mut self, address: u64, size: u64) -> Outcome<()> {
        if address != 0 {
            if size != MASK_SIZE {
                return Err(Errno::INVAL.into());
            }
            let [mask] = self.words(address)?;
            let previous = self.block(mask);
            // A call that is made again has replaced it already.
            self.state.suspended_mask.get_or_insert(previous);
            self.pass_signals_on();
        }
        Ok(())
    }

    pub(crate) fn sigtimedwait(&mut self, set: u64, info: u64, limit: u64) -> Outcome {
        let ([set], limit) = (self.words(set)?, self.optional_duration(limit)?);
        let limit = limit.map(|limit| self.left_of(limit));
        self.task.awaited.store(set & !UNBLOCKABLE, SeqCst);
        let outcome = self.wait(limit);
        self.task.awaited.store(0, SeqCst);
        if let Err(Failure::Halt(halt)) = outcome {
            return Err(halt.into());
        }
        let taken = self.common().signals.take(self.task, set & !UNBLOCKABLE);
        let taken = taken.ok_or(outcome.err().unwrap_or(Errno::AGAIN.into()))?;
        let mut whole = [0; FRAME_WORDS - INFO];
        whole[..taken.len()].copy_from_slice(&taken);
        self.offer_words(info, &whole).map(|_| (taken[0] as u32).into())
    }

    pub(crate) fn kill(&mut self, target: u64, signal: u64, given: Option<Information>) -> Outcome {
        if ![0, process::ID as c_int].contains(&(target as c_int)) {
            return Err(refusal(Errno::PERM, "a domain can signal only itself"));
        }
        if signal as c_int == 0 {
            return Ok(0);
        }
        let signal = signal_number(signal)?;
        self.common().signals.send(self.task, None, information(signal, SI_USER, given))?;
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
            taker.map(|task| watchdog::rouse(&task.call));
        }
    }

    pub(crate) fn kill_thread(&mut self, id: u64, signal: u64, given: Option<Information>) -> Outcome {
        let task = match self.task_with_id(id as u32) {
            Some(task) => task,
            None if id as c_int <= 0 => return Err(Errno::INVAL.into()),
            None if self.threads.is_some() => return Err(Errno::SRCH.into()),
            None => return Err(refusal(Errno::PERM, "a domain can signal only itself")),
        };
        if signal as c_int == 0 {
            return Ok(0);
        }
        let signal = signal_number(signal)?;
        let send = || self.common().signals.send(self.task, Some(&task), information(signal, SI_TKILL, given));
        if task.id == self.task.id {
            return send().map(|()| 0);
        }
        let (action, is_blocked) =
            (self.action(signal), (task.blocked.load(SeqCst) | task.awaited.load(SeqCst)) & bit(signal) != 0);
        if is_blocked || !is_ignored(signal, action) {
            if !is_blocked && action[0] == SIG_DFL as u64 {
                return Err(death(signal).into());
            }
            send()?;
            watchdog::rouse(&task.call);
        }
        Ok(0)
    }

    /// Whether a call was interrupted for a signal that another thread has since taken, so that it must be made again.
    pub(crate) fn has_lost_signal(&self, outcome: &Outcome) -> bool {
        matches!(outcome, Err(Failure::Errno(Errno::INTR, _)))
            && self.threads.is_some_and(|threads| !threads.is_stopped())
            && !self.common().signals.claim(self.task)
    }

    /// Takes the next pending signal that has a handler.
    fn next_handler(&self) -> Result<Option<(Information, [u64; 4])>, Halt> {
        while self.task.due() != 0 {
            let Some(taken) = self.common().signals.take(self.task, !self.task.blocked.load(SeqCst)) else { break };
            let signal = taken[0] as c_int;
            match self.action(signal) {
                action if is_ignored(signal, action) => {}
                [handler, ..] if handler == SIG_DFL as u64 => return Err(death(signal)),
                action => return Ok(Some((taken, action))),
            }
        }
        Ok(None)
    }

    /// Acts on a pending signal, as a system call returns or else between two of the module's instructions.
    pub(crate) fn deliver_signal(&mut self, after: Option<Syscall>, saved: &mut Saved) -> Result<(), Halt> {
        let (suspended, registers) = (after.and_then(|_| self.state.suspended_mask.take()), &mut saved.frame.registers);
        if let Some((information, action)) = self.next_handler()? {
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
            self.enter_handler(registers, information, action, (mask, sequel))?;
            // Even a `syscall` changes no vector register, so code that has one in line may keep values in them.
            let spill_page =
                self.threads.is_none().then(|| self.memory.read_vec(self.spill_page(), PAGE_SIZE as usize));
            let spill_page = spill_page.transpose().map_err(|error| Halt::Host(error.into()))?;
            let (at, interrupted) = (registers.general[RSP] as u32, &mut self.state.interrupted);
            interrupted.retain(|interruption| interruption.frame != at);
            if interrupted.len() == MOST_INTERRUPTIONS {
                interrupted.remove(0);
            }
            interrupted.push(Interruption { frame: at, processor: saved.set_aside(), spill_page });
        } else if let Some(mask) = suspended {
            self.block(mask);
        }
        self.pass_signals_on();
        Ok(())
    }

    fn spill_page(&self) -> u64 {
        self.memory.address(Offset(SPILL_PAGE)).get()
    }

    fn enter_handler(
        &mut self,
        registers: &mut Registers,
        information: Information,
        [handler, flags, restorer, mask]: [u64; 4],
        (saved_mask, sequel): (u64, Sequel),
    ) -> Result<(), Halt> {
        let signal = information[0] as c_int;
        let has = |flag: c_int| flags as c_int & flag != 0;
        let function = self.module.function_at(handler).map_err(|error| Halt::Host(error.into()))?;
        let mut frame = [0; FRAME_WORDS];
        frame[0] = restorer;
        for (register, index) in registers.general.into_iter().zip(CONTEXT_INDEXES) {
            frame[SAVED_REGISTERS + index] = register;
        }
        frame[SHOWN_RIP] = registers.rip.wrapping_sub(rewind(sequel));
        frame[SAVED_REGISTERS + REG_RIP as usize] = frame[SHOWN_RIP];
        (frame[SAVED_MASK], frame[SEQUEL]) = (saved_mask, sequel as u64);
        frame[INFO..][..information.len()].copy_from_slice(&information);

        let (rsp, stack) = (registers.general[RSP], self.state.signal_stack);
        frame[SAVED_STACK..][..3].copy_from_slice(&stack.describe(rsp));
        let top = stack.top(rsp).filter(|_| has(SA_ONSTACK)).unwrap_or(rsp.wrapping_sub(IN_USE_BELOW_STACK.into()));
        let at = (top.wrapping_sub(size_of_val(&frame) as u64) & !15).wrapping_sub(8);
        if stack.overflows(rsp, at) {
            return Err(Cause::at(FaultKind::StackOverflow, at).into());
        }
        self.state.signal_stack.note_handler();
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
            self.common().actions.entry(signal).and_modify(|action| action[0] = SIG_DFL as u64);
        }
        Ok(())
    }

    /// The gate checks the new `%rip`, like any other.
    pub(crate) fn sigreturn(&mut self, registers: &mut Registers) -> Outcome {
        let at = registers.general[RSP].wrapping_sub(8);
        let frame: [u64; FRAME_WORDS] = self.words(at)?;
        let kept = self.state.interrupted.extract_if(.., |it| it.frame == at as u32).next();
        let sequel = [Sequel::Restart, Sequel::Resume].into_iter().find(|&sequel| sequel as u64 == frame[SEQUEL]);
        if matches!((sequel, &kept), (Some(Sequel::Resume), None)) {
            return Err(Halt::Fault(Cause::at(FaultKind::StackOverflow, at)).into());
        }
        let rip = frame[SAVED_REGISTERS + REG_RIP as usize];
        let sequel = match sequel {
            // The handler has sent the thread past the call, or elsewhere.
            Some(Sequel::Restart) if rip != frame[SHOWN_RIP] => Sequel::Return,
            sequel => sequel.unwrap_or_default(),
        };
        if let Some(spill_page) = kept.as_ref().and_then(|kept| kept.spill_page.as_ref()) {
            self.memory.write(self.spill_page(), spill_page)?;
        }
        self.state.handler_return = (sequel, kept.map(|kept| kept.processor));
        registers.general = CONTEXT_INDEXES.map(|index| frame[SAVED_REGISTERS + index]);
        registers.rip = rip.wrapping_add(rewind(sequel));
        // As in Linux, a stack that cannot be set is no error here.
        let stack = std::array::from_fn(|word| frame[SAVED_STACK + word]);
        let _ = self.state.signal_stack.set(stack, at);
        self.block(frame[SAVED_MASK]);
        Ok(registers.general[RAX])
    }
}
