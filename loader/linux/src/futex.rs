//! Futexes, and what a thread's end does to them.
//!
//! The kernel does the waiting, on private futexes at addresses that are the domain's. It never sees a
//! priority-inheriting one, whose word it would take for the id of a real thread.

use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use sfi_core::host::checkpoint::checkpoint;
use sfi_core::host::supervision::check_limits;
use sfi_memory::Map;
use sfi_module::halt::{Failure, Halt, Outcome, refusal};

use crate::kernel;
use crate::state::{Call, deadlock};

pub const LOCK_PI2: c_int = 13;
const WAITERS: u32 = 1 << 31;
const OWNER_DIED: u32 = 1 << 30;
const OWNER: u32 = OWNER_DIED - 1;
/// The kernel's own bound, as the list may be a circle.
const LONGEST_ROBUST_LIST: usize = 2048;

/// When to stop waiting, and whether that is on the real-time clock.
type Deadline = Option<(Duration, bool)>;

impl Call<'_> {
    pub(crate) fn futex(&mut self, [address, operation, value, limit, other, value3]: [u64; 6]) -> Outcome {
        let command = operation as c_int & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
        let is_real = operation as c_int & FUTEX_CLOCK_REALTIME != 0 || command == FUTEX_LOCK_PI;
        let absolute = |this: &Self| Ok::<_, Failure>(this.optional_duration(limit)?.map(|end| (end, is_real)));
        match command {
            _ if operation as c_int & FUTEX_CLOCK_REALTIME != 0
                && ![FUTEX_WAIT, FUTEX_WAIT_BITSET, LOCK_PI2].contains(&command) =>
            {
                Err(Errno::NOSYS.into())
            }
            FUTEX_WAIT => {
                let left = self.optional_duration(limit)?.map(|length| self.left_of(length));
                let now = kernel::clock(CLOCK_MONOTONIC as u64, false)?;
                let deadline = left.map(|left| (now.saturating_add(left), false));
                self.await_wake(address, value as u32, deadline, !0)
            }
            FUTEX_WAIT_BITSET => self.await_wake(address, value as u32, absolute(self)?, value3 as u32),
            // With one thread, only another sharer could be waiting.
            FUTEX_WAKE if self.threads.is_none() && address.is_multiple_of(4) && !self.memory.is_shared(address) => {
                Ok(0)
            }
            FUTEX_WAKE | FUTEX_WAKE_BITSET => {
                kernel::wake(command, &self.memory.futex(address)?, [value, 0, value3], None)
            }
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP => {
                let (first, second) = (self.memory.futex(address)?, self.memory.futex(other)?);
                // These move waiters, who might be another sharer's, and write the second word.
                if first.is_shared() || second.is_shared() {
                    return Err(refusal(Errno::INVAL, "a futex in a shared region can only be waited on and woken"));
                }
                kernel::wake(command, &first, [value, limit, value3], Some(&second))
            }
            FUTEX_LOCK_PI | LOCK_PI2 => self.lock_word(address, Some(absolute(self)?)),
            FUTEX_TRYLOCK_PI => self.lock_word(address, None),
            FUTEX_UNLOCK_PI => self.release_word(address, 0)?.then_some(0).ok_or(Errno::PERM.into()),
            _ => Err(refusal(Errno::NOSYS, "the arbiter does not offer this operation")),
        }
    }

    fn await_wake(&mut self, address: u64, expected: u32, deadline: Deadline, bits: u32) -> Outcome {
        let futex = self.memory.futex(address)?;
        if deadline.is_none() && self.is_alone() && !futex.is_shared() && !self.memory.map(Map::has_other_writers) {
            return match kernel::await_wake(&futex, expected, Some((Duration::ZERO, false)), bits) {
                Err(Failure::Errno(Errno::TIMEDOUT, _)) => Err(deadlock()),
                outcome => outcome,
            };
        }
        let wait = || kernel::await_wake(&futex, expected, deadline, bits);
        let Some(threads) = self.threads.filter(|_| self.task.is_own) else { return wait() };
        // A pool of idle workers should not slow the host's calls.
        threads.bias.note_sleeping();
        let outcome = wait();
        threads.bias.note_waking();
        threads.revoke_bias().map_err(|error| Halt::Host(error.into()))?;
        outcome
    }

    fn wake_one(&mut self, address: u64) -> Outcome {
        kernel::wake(FUTEX_WAKE, &self.memory.futex(address)?, [1, 0, 0], None)
    }

    /// With no deadline at all, it only tries. Priorities are not inherited, as a domain cannot set any.
    fn lock_word(&mut self, address: u64, deadline: Option<Deadline>) -> Outcome {
        let id = self.task.id;
        loop {
            // Others may still be waiting, so the new owner must come back here to unlock.
            let take = |word| Some(if word & OWNER == 0 { word | id | WAITERS } else { word | WAITERS });
            let word = self.memory.update_word(address, take)?;
            match word & OWNER {
                0 => return Ok(0),
                owner if owner == id => return Err(Errno::DEADLK.into()),
                _ => match self.await_wake(address, word | WAITERS, deadline.ok_or(Errno::AGAIN)?, !0) {
                    Ok(_) | Err(Failure::Errno(Errno::AGAIN, _)) => checkpoint()?,
                    failure => return failure,
                },
            }
        }
    }

    /// If this thread owns the word, leaves `mark` in it and wakes a waiter.
    fn release_word(&mut self, address: u64, mark: u32) -> Outcome<bool> {
        let id = self.task.id;
        let release = |word: u32| (word & OWNER == id).then_some(if mark == 0 { 0 } else { word & WAITERS | mark });
        let was_owner = self.memory.update_word(address, release)? & OWNER == id;
        if was_owner {
            self.wake_one(address)?;
        }
        Ok(was_owner)
    }

    /// Marks the robust mutexes that the thread still holds.
    fn abandon_mutexes(&mut self) -> Outcome<()> {
        let head = self.state.robust_list;
        let [mut entry, offset, pending] = self.words(head)?;
        // The low bit of a link says that the mutex inherits priority.
        let word = |entry: u64| (entry & !1).wrapping_add(offset);
        for _ in 0..LONGEST_ROBUST_LIST {
            if entry & !1 == head {
                break;
            }
            check_limits()?;
            let [next] = self.words(entry & !1)?;
            self.release_word(word(entry), OWNER_DIED)?;
            entry = next;
        }
        if pending != 0 && !self.release_word(word(pending), OWNER_DIED)? {
            self.wake_one(word(pending))?;
        }
        Ok(())
    }

    /// Tells whoever is waiting for this thread. As in the kernel, a bad address is ignored.
    pub(crate) fn announce_exit(&mut self) {
        let _ = self.abandon_mutexes();
        let address = self.state.clear_address;
        if self.memory.update_word(address, |_| Some(0)).is_ok() {
            let _ = self.wake_one(address);
        }
    }
}
