//! Making a domain, and the steps of starting and resetting it. `sfi-loader` puts those in order.
//!
//! Each step takes an [`OwnedInstance`], so no host's call can be in progress.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use sfi_memory::{Code, Map, Memory, STACK_BOTTOM};
use sfi_module::{Error, LoadedModule, Offset};
use sfi_os::signals::{chain, mask};
use sfi_os::sync::cancellation;
use sfi_os::{after_fork, claim, random, stack};
use sfi_verifier::layout::{STACK_TOP, THREAD_POINTER};

use crate::arch::float::FloatState;
use crate::arch::gates::GateArea;
use crate::arch::quick_syscalls;
use crate::arch::registers::Registers;
use crate::context::{CallState, Context, Flags, Handlers, ThreadKind};
use crate::debugger::Debugger;
use crate::host::thread::Thread;
use crate::instance::{DomainState, Instance, JumpTable, Kernel, Member, Role, ThreadState};
use crate::owned::OwnedInstance;
use crate::settings::Settings;
use crate::signals::{claim_signals, keep_signals};
use crate::syscall_gate;
use crate::threads::bias::Owner;
use crate::threads::canceller::Canceller;
use crate::threads::group::ThreadGroup;
use crate::threads::task::Task;

/// What a module's domains map and run.
pub struct Prepared {
    gates: GateArea,
    code: Arc<Code>,
}

/// It does the work once for each module.
pub fn prepare(module: &LoadedModule, debugger: Option<&dyn Debugger>) -> Result<Arc<Prepared>, Error> {
    module.attachments().get_or_try_make(|| {
        let _cancellation = cancellation::postpone();
        stack::with_room(|| {
            let (gates, gate_code) = GateArea::build(module.image())?;
            let code = Code::new(module, gate_code, debugger.and_then(|debugger| debugger.code_file()))?;
            Ok(Prepared { gates, code: Arc::new(code) })
        })
    })
}

/// Takes the chance to look again at signal handlers and this thread's signal state.
fn prepare_host(module: &LoadedModule) -> Result<(), Error> {
    // A seccomp filter may refuse these, and they are made where no error could be reported.
    mask::check().map_err(Error::system("hold signals back, with rt_sigprocmask"))?;
    chain::check_wake_signal().map_err(Error::system("stop a running domain, with tgkill or rt_tgsigqueueinfo"))?;
    if module.image().has_threads() {
        claim::force_cancel_handler().map_err(Error::system("start a thread"))?;
    }
    claim_signals()?;
    Thread::current().prepare()
}

impl OwnedInstance {
    /// A domain that is empty and stopped. It needs [`configure`](Self::configure) next.
    pub fn new(
        module: &LoadedModule,
        settings: &Settings,
        kernel: Box<dyn Kernel>,
        table: Box<dyn JumpTable>,
        debugger: Option<&'static dyn Debugger>,
    ) -> Result<Self, Error> {
        prepare_host(module)?;
        let Prepared { gates, code } = &*prepare(module, debugger)?;
        let memory = Memory::new(module, code.clone(), settings.map_options(module))?;
        let announcement = debugger.map(|debugger| debugger.announce(module, gates, memory.base())).transpose()?;
        let member = module.image().has_threads().then(|| Member {
            threads: after_fork::register(ThreadGroup::new(settings.thread_limit)),
            role: Role::First,
            owner: Owner::FIRST_THREAD,
            slots: None,
        });
        let kind = if member.is_some() { ThreadKind::Host } else { ThreadKind::Only };
        let context = Context {
            base: memory.address(Offset(0)),
            flags: Flags::STOPPED,
            has_met_host: false,
            users: Cell::new(1),
            secret: u64::from_le_bytes(random::bytes().map_err(Error::system("get random bytes"))?),
            code: [module.code().start, module.code().end],
            module_id: module.id(),
            enter_integers: memory.address(gates.enter_integers),
            stack_pointer: 0,
            thread_pointer: memory.address(Offset(THREAD_POINTER)),
            entries: table.entries(),
            direct_deadline: Cell::new(0),
            cancel_word: ptr::null(),
            has_views: ptr::null(),
            clock_wrappers: table.clock_wrappers(),
            handlers: Handlers {
                on_syscall: syscall_gate::on_syscall as _,
                on_quick_syscall: quick_syscalls::sfi_quick_syscall as _,
                on_direct_return: table.on_direct_return(),
            },
            calls: CallState::new(Arc::new(settings.clone()), kind),
        };
        let thread = ThreadState::new(Task::first(), kernel.new_thread(None, 0), member);
        let domain =
            DomainState { module: module.clone(), gates: *gates, kernel, debugger, _announcement: announcement, table };
        Ok(Self(Instance::new(context, thread, Arc::new(domain), memory)))
    }

    /// Takes away every region, and forgets any canceller.
    pub fn configure(&mut self) -> Result<(), Error> {
        self.end_threads();
        self.memory.end_views();
        self.memory.map_mut(|map| map.close_windows())?;
        self.note_windows();
        self.thread.canceller = self.threads().map(|threads| Canceller::new(Some(threads)));
        let Context { flags, cancel_word, calls, .. } = &mut self.context;
        (*cancel_word, calls.has_timed_callee) = (ptr::null(), false);
        let has_limits = calls.settings.timeout.is_some() || calls.settings.poll.is_some();
        flags.set(Flags::SUPERVISED, has_limits || calls.kind != ThreadKind::Only);
        flags.set(Flags::MASKED, calls.settings.block_signals);
        Ok(())
    }

    /// Leaves a domain with threads stopped, with none of its own.
    pub fn end_threads(&mut self) {
        self.threads().inspect(|threads| threads.end());
    }

    /// Ends the module's threads, and makes sure that nobody else is using the memory.
    pub fn stop_for_reset(&mut self) -> Result<(), Error> {
        self.threads().map_or(Ok(()), |threads| threads.check_process())?;
        // One of those threads cannot wait for itself, and would go on in the new start.
        if Thread::current().is_inside(self.base()) {
            return Err(Error::Busy);
        }
        self.memory.end_every_view();
        // A reset that is bound to fail leaves them running. Their host functions may pin until they have ended.
        let is_doomed = !self.needs_reset() && self.memory.map(Map::has_lasting_pin);
        if !is_doomed {
            self.end_threads();
        }
        if is_doomed || self.memory.map(|map| map.is_pinned(&(0..u32::MAX))) {
            return Err(Error::invalid("the host still holds a view of the domain's memory"));
        }
        keep_signals()
    }

    /// Forgets all but memory, and leaves the domain stopped.
    pub fn forget(&mut self) -> Result<(), Error> {
        self.end_threads();
        self.context.flags = self.context.flags & !Flags::PAUSED | Flags::STOPPED;
        (self.thread.stop, self.thread.loans.spare_stack) = (None, None);
        self.context.has_met_host = false;
        self.with_domain(|domain, instance| domain.table.remove_callbacks(instance));
        self.thread.tenancy = Arc::default();
        (self.context.calls.is_overtaken, self.context.calls.deadline) = (false, 0);
        self.memory.end_views();
        self.thread.task = Arc::new(Task::first());
        self.thread.kernel_state = self.domain.kernel.new_thread(None, 0);
        let Some(threads) = self.threads() else {
            self.memory.map_mut(Map::reset_returns)?;
            return self.put_float_state_to_sleep();
        };
        threads.begin(self.thread.task.clone());
        self.context.cancel_word = &self.thread.task.call;
        // The lazy pages cannot be executable for one thread and not for another, so they shut only under a bias.
        self.thread.float = FloatState::new(true);
        self.wake_float_state().map_err(Error::system("protect a domain's code"))
    }

    /// Runs the module from its entry point, with `argc` at `initial_stack`, and returns the stack pointer with which
    /// it reaches the return gate. The domain is left stopped.
    pub fn run_from_entry(&mut self, initial_stack: u64) -> Result<u64, Error> {
        let registers =
            Registers { rip: self.domain.module.image().entry().into(), ..Registers::on_stack(initial_stack) };
        self.context.flags &= !Flags::STOPPED;
        let stack_pointer = self.resume(registers);
        self.context.flags |= Flags::STOPPED;
        if self.context.calls.suspended.get() != 0 {
            // Another coroutine has called the half-started module, which may now be started again.
            Thread::current().suspended().overtake(self.context_pointer());
        }
        stack_pointer
    }

    /// Has calls use the stack below where a library's start-up left it.
    pub fn finish_start(&mut self, stack_pointer: u64) -> Result<(), Error> {
        if !self.memory.offset(stack_pointer).is_some_and(|offset| (STACK_BOTTOM..=STACK_TOP).contains(&offset.0)) {
            return Err(Error::invalid("the module's start-up left its stack"));
        }
        self.context.stack_pointer = stack_pointer;
        if self.needs_float_state() || self.thread.member.is_some() {
            return Ok(());
        }
        self.put_float_state_to_sleep()
    }

    /// The stack pointer of a domain that has just started, if its memory holds all else that start-up did.
    pub fn repeatable_start(&self) -> Option<u64> {
        // A wrapper may have pinned a view, which the second start-up must not run under.
        let is_exposed = self.memory.map(|map| map.has_windows() || map.is_pinned(&(0..u32::MAX)));
        let has_other_state = self.context.has_met_host || is_exposed || self.thread.float.has_own_modes();
        (!has_other_state).then_some(self.context.stack_pointer)
    }

    pub fn allow_calls(&mut self) {
        self.context.flags -= Flags::STOPPED;
    }
}
