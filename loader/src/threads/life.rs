//! How a domain's threads start and end.
//!
//! The module's C library makes every thread's stack and thread-local storage, and asks for the thread
//! with `clone`. For one of the module's own, the loader starts a host thread. For a host's, it has
//! itself called `pthread_create`, and runs the new thread only as far as its start routine: the
//! thread is then *parked*, and the host's calls use its stack below that point.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sfi_verifier::layout::{RETURN_GATE, SYSCALL_GATE};

use super::bias::Owner;
use super::seats::Travelling;
use super::{Member, Role, Task, Threads};
use crate::arbiter::{Failure, Outcome, refusal};
use crate::guest::{Halt, flag};
use crate::host::spawn::{JoinHandle, spawn};
use crate::host::thread::Thread;
use crate::host::{masks, supervision};
use crate::report::{Cause, FaultKind};
use crate::sync::cancellation;
use crate::x86::registers::{RAX, RDI, RSP, Registers};
use crate::{Error, Guest};

/// Host functions run on it.
const HOST_STACK_SIZE: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_micros(200);

/// The start routine of a host's thread is the system call gate, and this is its argument.
const PARKING: u64 = u64::from_le_bytes(*b"sfi-park");

/// What `clone` asks for. The addresses are the module's, and zero for none.
pub struct CloneRequest {
    pub stack_pointer: u64,
    pub thread_pointer: Option<u64>,
    pub id_addresses: [u64; 2],
    pub clear_address: u64,
}

/// A thread that has not run yet.
pub struct Birth {
    task: Arc<Task>,
    registers: Registers,
    thread_pointer: u64,
    clear_address: u64,
}

impl Guest {
    fn role(&mut self) -> Option<&mut Role> {
        self.member.as_mut().map(|member| &mut member.role)
    }

    fn set_role(&mut self, role: Role) -> Option<Role> {
        self.role().map(|place| std::mem::replace(place, role))
    }

    pub(crate) fn clone_thread(&mut self, request: CloneRequest, parent: &Registers) -> Outcome {
        let threads = self.threads().cloned();
        let threads = threads.ok_or_else(|| refusal(Errno::AGAIN, "the module was not built with --threads"))?;
        let is_own = !matches!(self.role(), Some(Role::Usher(None)));
        let task = (threads.enlist(is_own, self.arbiter.task.blocked.load(Relaxed)))
            .ok_or_else(|| refusal(Errno::AGAIN, "the domain is at its limit of threads"))?;
        for address in request.id_addresses.into_iter().filter(|&address| address != 0) {
            // The kernel too ignores a bad address.
            let _ = self.memory.write(address, &task.id.to_le_bytes());
        }
        let mut registers = *parent;
        (registers.general[RAX], registers.general[RSP]) = (0, request.stack_pointer);
        let thread_pointer = self.memory.address(request.thread_pointer.unwrap_or(self.thread_pointer) as u32);
        let birth = Birth { task: task.clone(), registers, thread_pointer, clear_address: request.clear_address };
        if is_own {
            self.spawn(&threads, birth).inspect_err(|_| threads.strike_off(&task))?;
        } else {
            self.set_role(Role::Usher(Some(Box::new(birth))));
        }
        Ok(task.id.into())
    }

    fn become_thread(&mut self, birth: &Birth) {
        self.arbiter = self.arbiter.sibling(birth.task.clone(), birth.clear_address);
        (self.cancel_word, self.thread_pointer) = (&birth.task.call, birth.thread_pointer);
    }

    fn spawn(&mut self, threads: &Arc<Threads>, birth: Birth) -> Outcome<()> {
        let mut child = self.sibling(Member { threads: threads.clone(), role: Role::Own, owner: Owner::NOBODY });
        child.become_thread(&birth);
        child.float = self.float.clone();
        let child = Travelling(child);
        let mut state = loop {
            let mut state = threads.state();
            let finished: Vec<_> = state.handles.extract_if(.., |handle| handle.is_finished()).collect();
            // A thread leaves the list of tasks a little before it ends, so this has a bound of its own.
            if finished.is_empty() && state.handles.len() < threads.limit.saturating_mul(2) {
                break state;
            }
            drop(state);
            if finished.is_empty() {
                supervision::checkpoint()?;
                cancellation::sleep(PATIENCE);
            }
            finished.into_iter().for_each(JoinHandle::join);
        };
        if threads.is_stopped() {
            return Err(Errno::AGAIN.into());
        }
        threads.note_waking();
        let siblings = threads.clone();
        let handle = spawn(c"sfi-domain", HOST_STACK_SIZE, move || {
            child.arrive().live(birth.registers);
            siblings.note_sleeping();
        });
        let handle = handle.inspect_err(|_| threads.note_sleeping());
        state.handles.push(handle.map_err(|_| refusal(Errno::AGAIN, "the host cannot start another thread"))?);
        Ok(())
    }

    /// The whole life of one of the module's own threads.
    fn live(&mut self, registers: Registers) {
        masks::admit_only_ours();
        Thread::current().belongs_to_domain.set(true);
        // A host function's panic has stopped the domain by the time that it gets here.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.resume(registers)));
        let halt = match outcome {
            Ok(Ok(_)) => {
                Cause::at(FaultKind::WildBranch, self.memory.address(self.module.0.gates.gate(RETURN_GATE))).into()
            }
            Ok(Err(error)) if !self.has(flag::STOPPED) => Halt::Host(error.into()),
            _ => return,
        };
        self.halt(halt, &Registers::default());
    }

    /// Serves `exit`, which ends only one thread.
    pub(crate) fn exit_thread(&mut self, status: u64) -> Failure {
        let exit = Halt::Fault(Cause::numbered(FaultKind::Exit, status as u8)).into();
        let Some(threads) = self.threads().cloned() else { return exit };
        let is_program = self.module.kind() == crate::Kind::Program;
        let is_first = match self.role() {
            Some(Role::Own | Role::Leaving) => false,
            Some(Role::First) if is_program => true,
            // A host is waiting for this thread's call to return.
            _ => return exit,
        };
        // Whoever joins the thread may start another at once.
        if !is_first {
            threads.strike_off(&self.arbiter.task);
        }
        crate::arbiter::announce_exit(self);
        if !is_first {
            return Halt::ThreadExit.into();
        }
        // The process outlives its first thread.
        self.arbiter.task.blocked.store(!0, Relaxed);
        crate::arbiter::give_up_signals(self);
        while threads.count() > 1 {
            if let Err(halt) = supervision::checkpoint() {
                return halt.into();
            }
            cancellation::sleep(10 * PATIENCE);
        }
        exit
    }

    /// At the system call gate, says whether this is a host's thread that has reached its start routine.
    pub(crate) fn parks(&mut self, registers: &Registers) -> bool {
        let Some(Role::Parking(seats)) = self.role().filter(|_| registers.general[RDI] == PARKING) else {
            return false;
        };
        let (seats, core) = (seats.clone(), self.core());
        // A nested call would return to the host with the loader's registers for its results.
        if self.suspended_calls.get() != 0 || Thread::current().guests().filter(|&guest| guest == core).count() != 1 {
            return false;
        }
        self.set_role(Role::Seated(seats, Box::new(*registers)));
        true
    }

    /// Has the first thread ask its C library for a thread. Returns that, and its `pthread_t`.
    pub(super) fn usher(&mut self) -> Result<(Box<Birth>, u64), Error> {
        let (create, outer) = (self.module.function("__sfi_pthread_create")?, self.stack_pointer);
        let routine = self.memory.address(self.module.0.gates.gate(SYSCALL_GATE));
        let place = outer.wrapping_sub(16) & !15;
        self.stack_pointer = place;
        self.set_role(Role::Usher(None));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.call(create, [place, 0, routine, PARKING])));
        let role = self.set_role(Role::First);
        self.stack_pointer = outer;
        outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))?;
        match (role, self.threads()) {
            (Some(Role::Usher(Some(birth))), _) => Ok((birth, self.memory.read(place).map_or(0, u64::from_le_bytes))),
            (_, Some(threads)) if threads.count() >= threads.limit => Err(Error::TooManyThreads(threads.limit)),
            _ => Err(Error::OutOfMemory(crate::memory::STACK_SIZE as usize)),
        }
    }

    /// Makes this host thread the one that the usher got.
    pub(super) fn sit_down(&mut self, birth: &Birth, handle: u64) -> Result<(), Error> {
        let Some(Role::Unseated(seats)) = self.set_role(Role::Leaving) else { unreachable!("it has a seat") };
        self.set_role(Role::Parking(seats));
        self.become_thread(birth);
        let outcome = self.resume(birth.registers);
        let Some(Role::Seated(_, parked)) = self.role().filter(|_| outcome.is_ok()) else {
            let error = outcome.err().unwrap_or_else(|| Error::invalid("the module's `pthread_create` misbehaved"));
            self.halt(Halt::Host(error.into()), &Registers::default());
            return Err(self.stop_error());
        };
        self.stack_pointer = parked.general[RSP];
        self.call(self.module.function("__sfi_pthread_detach")?, [handle]).map(drop)
    }

    /// Lets a parked thread return from its start routine, so that its C library clears it away.
    pub(super) fn leave(&mut self) -> Result<(), Error> {
        let Some(Role::Seated(_, mut registers)) = self.set_role(Role::Leaving) else { return Ok(()) };
        let stack_pointer = registers.general[RSP];
        registers.rip = self.memory.read(stack_pointer).map_or(0, u64::from_le_bytes);
        (registers.general[RAX], registers.general[RSP]) = (0, stack_pointer.wrapping_add(8));
        let outcome = self.resume(*registers);
        let Some(threads) = self.threads() else { return Ok(()) };
        threads.strike_off(&self.arbiter.task);
        if threads.is_stopped() { outcome.map(drop) } else { Ok(()) }
    }
}
