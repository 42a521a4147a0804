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
use sfi_memory::STACK_SIZE;
use sfi_module::halt::{Failure, Halt, Outcome, refusal};
use sfi_module::{Cause, Error, FaultKind};
use sfi_os::spawn::{JoinHandle, spawn};
use sfi_os::sync::{cancellation, fork};
use sfi_verifier::Kind;
use sfi_verifier::layout::{RETURN_GATE, SYSCALL_GATE};

use crate::arch::registers::{RESULT, Registers, STACK_POINTER};
use crate::context::{Flags, ThreadKind};
use crate::host::checkpoint::checkpoint;
use crate::host::masks;
use crate::host::thread::Thread;
use crate::instance::{IdleInstance, Instance, Member, NewThread, Role};
use crate::syscall_gate::PARKING;
use crate::threads::bias::Owner;
use crate::threads::group::ThreadGroup;

/// Host functions run on it.
const HOST_STACK_SIZE: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_micros(200);

/// What `clone` asks for. The addresses are the module's, and zero for none.
pub struct CloneRequest {
    pub stack_pointer: u64,
    pub thread_pointer: Option<u64>,
    pub id_addresses: [u64; 2],
    pub clear_address: u64,
}

impl Instance {
    fn role(&mut self) -> Option<&mut Role> {
        self.thread.member.as_mut().map(|member| &mut member.role)
    }

    fn set_role(&mut self, role: Role) -> Option<Role> {
        self.role().map(|place| std::mem::replace(place, role))
    }

    /// Serves `clone`, for a parent with these registers.
    pub fn clone_thread(&mut self, request: CloneRequest, parent: &Registers) -> Outcome {
        let threads = self.threads().cloned();
        let threads = threads.ok_or_else(|| refusal(Errno::AGAIN, "the module was not built with --threads"))?;
        let is_own = !matches!(self.role(), Some(Role::Spawning(None)));
        let task = (threads.enlist(is_own, &self.thread.task))
            .ok_or_else(|| refusal(Errno::AGAIN, "the domain is at its limit of threads"))?;
        for address in request.id_addresses.into_iter().filter(|&address| address != 0) {
            // The kernel too ignores a bad address.
            let _ = self.memory.write(address, &task.id.to_le_bytes());
        }
        let mut registers = *parent;
        (registers.general[RESULT], registers.general[STACK_POINTER]) = (0, request.stack_pointer);
        let thread_pointer = self.memory.confine(request.thread_pointer.unwrap_or(self.context.thread_pointer.get()));
        let new = NewThread { task: task.clone(), registers, thread_pointer, clear_address: request.clear_address };
        if is_own {
            self.start_own_thread(&threads, new).inspect_err(|_| threads.strike_off(&task))?;
        } else {
            self.set_role(Role::Spawning(Some(Box::new(new))));
        }
        Ok(task.id.into())
    }

    fn become_thread(&mut self, new: &NewThread) {
        self.thread.kernel_state = self.domain.kernel.new_thread(Some(&*self.thread.kernel_state), new.clear_address);
        self.thread.task = new.task.clone();
        self.context.calls.kind = if new.task.is_own { ThreadKind::Own } else { ThreadKind::Host };
        (self.context.cancel_word, self.context.thread_pointer) = (&new.task.call, new.thread_pointer);
    }

    fn start_own_thread(&mut self, threads: &Arc<ThreadGroup>, new: NewThread) -> Outcome<()> {
        let mut child =
            self.sibling(Member { threads: threads.clone(), role: Role::Own, owner: Owner::NOBODY, slots: None });
        child.become_thread(&new);
        child.thread.float = self.thread.float.clone();
        let child = IdleInstance(child);
        let mut state = loop {
            let mut state = threads.state();
            let finished: Vec<_> = state.handles.extract_if(.., |handle| handle.is_finished()).collect();
            // A thread leaves the list of tasks a little before it ends, so this has a bound of its own.
            if finished.is_empty() && state.handles.len() < threads.limit().saturating_mul(2) {
                break state;
            }
            drop(state);
            if finished.is_empty() {
                checkpoint()?;
                cancellation::sleep(PATIENCE);
            }
            finished.into_iter().for_each(JoinHandle::join);
        };
        if threads.is_stopped() {
            return Err(Errno::AGAIN.into());
        }
        threads.bias.note_waking();
        let siblings = threads.clone();
        let handle = spawn(c"sfi-domain", HOST_STACK_SIZE, move || {
            child.into_instance().live(new.registers);
            siblings.bias.note_sleeping();
        });
        let handle = handle.inspect_err(|_| threads.bias.note_sleeping());
        state.handles.push(handle.map_err(|_| refusal(Errno::AGAIN, "the host cannot start another thread"))?);
        Ok(())
    }

    /// The whole life of one of the module's own threads.
    fn live(&mut self, registers: Registers) {
        masks::admit_only_ours();
        Thread::current().belongs_to_domain.set(true);
        // A biased call looks for a stop only once the bias is revoked, and this thread may stop the domain before it runs.
        let revoked = self.threads().map_or(Ok(()), |threads| threads.revoke_bias());
        // A host function's panic has stopped the domain by the time that it gets here.
        let outcome = catch_unwind(AssertUnwindSafe(|| revoked.and_then(|()| self.resume(registers))));
        let halt = match outcome {
            Ok(Ok(_)) => {
                Cause::at(FaultKind::WildBranch, self.memory.address(self.domain.gates.gate(RETURN_GATE)).get()).into()
            }
            Ok(Err(error)) if !self.has(Flags::STOPPED) => Halt::Host(error.into()),
            _ => return,
        };
        self.halt(halt, &Registers::default());
    }

    /// Serves `exit`, which ends only one thread.
    pub fn exit_thread(&mut self, status: u64) -> Failure {
        let exit = Halt::Fault(Cause::numbered(FaultKind::Exit, status as u8)).into();
        let Some(threads) = self.threads().cloned() else { return exit };
        let is_program = self.domain.module.kind() == Kind::Program;
        let is_first = match self.role() {
            Some(Role::Own | Role::Exiting) => false,
            Some(Role::First) if is_program => true,
            // A host is waiting for this thread's call to return.
            _ => return exit,
        };
        // The child of a fork must find the thread either listed or announced, or a join there would never end.
        let forks = fork::postpone();
        // Whoever joins the thread may start another at once.
        if !is_first {
            threads.strike_off(&self.thread.task);
        }
        self.with_domain(|domain, instance| domain.kernel.announce_exit(instance));
        drop(forks);
        if !is_first {
            return Halt::ThreadExit.into();
        }
        // The process outlives its first thread.
        self.thread.task.blocked.store(!0, Relaxed);
        self.give_up_signals();
        while threads.count() > 1 {
            if let Err(halt) = checkpoint() {
                return halt.into();
            }
            cancellation::sleep(10 * PATIENCE);
        }
        exit
    }

    /// Has the first thread ask its C library for a thread. Returns that, and its `pthread_t`.
    pub fn spawn_for_host(&mut self) -> Result<(Box<NewThread>, u64), Error> {
        let (create, outer) = (self.domain.module.function("__sfi_pthread_create")?, self.context.stack_pointer);
        let routine = self.memory.address(self.domain.gates.gate(SYSCALL_GATE)).get();
        let place = outer.wrapping_sub(16) & !15;
        self.context.stack_pointer = place;
        self.set_role(Role::Spawning(None));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.call(create, [place, 0, routine, PARKING])));
        let role = self.set_role(Role::First);
        self.context.stack_pointer = outer;
        outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))?;
        match (role, self.threads()) {
            (Some(Role::Spawning(Some(new))), _) => Ok((new, self.memory.read(place).map_or(0, u64::from_le_bytes))),
            (_, Some(threads)) if threads.count() >= threads.limit() => Err(Error::TooManyThreads(threads.limit())),
            _ => Err(Error::OutOfMemory(STACK_SIZE as usize)),
        }
    }

    /// Makes this host thread the one that the first thread got.
    pub fn attach(&mut self, new: &NewThread, handle: u64) -> Result<(), Error> {
        self.set_role(Role::Parking);
        self.become_thread(new);
        let outcome = self.resume(new.registers);
        let Some(Role::Parked(parked)) = self.role().filter(|_| outcome.is_ok()) else {
            let error = outcome.err().unwrap_or_else(|| Error::invalid("the module's `pthread_create` misbehaved"));
            self.halt(Halt::Host(error.into()), &Registers::default());
            return Err(self.stop_error());
        };
        self.context.stack_pointer = parked.general[STACK_POINTER];
        self.call(self.domain.module.function("__sfi_pthread_detach")?, [handle]).map(drop)
    }

    /// Lets a parked thread return from its start routine, so that its C library clears it away.
    pub fn leave(&mut self) -> Result<(), Error> {
        let Some(Role::Parked(mut registers)) = self.set_role(Role::Exiting) else { return Ok(()) };
        let stack_pointer = registers.general[STACK_POINTER];
        registers.rip = self.memory.read(stack_pointer).map_or(0, u64::from_le_bytes);
        (registers.general[RESULT], registers.general[STACK_POINTER]) = (0, stack_pointer.wrapping_add(8));
        let outcome = self.resume(*registers);
        let Some(threads) = self.threads() else { return Ok(()) };
        threads.strike_off(&self.thread.task);
        if threads.is_stopped() { outcome.map(drop) } else { Ok(()) }
    }
}
