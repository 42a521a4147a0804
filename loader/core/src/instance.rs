//! One thread of a domain, and the parts that it is made of.
//!
//! This file has the data, its accessors, and the traits that the crates above fill in. Each later module adds one job.

use std::any::Any;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use once_cell::race::OnceBox;
use sfi_memory::Memory;
use sfi_module::halt::{Halt, Outcome};
use sfi_module::{DomainAddress, Error, LoadedModule, Refusals};
use sfi_os::syscall::Syscall;

use crate::arch::float::FloatState;
use crate::arch::frames::Resume;
use crate::arch::gates::GateArea;
use crate::arch::interrupted::Saved;
use crate::arch::registers::Registers;
use crate::arch::trap::Trap;
use crate::context::{CallState, Context, Flags, ThreadKind};
use crate::debugger::Debugger;
use crate::host::thread::Thread;
use crate::threads::bias::Owner;
use crate::threads::canceller::Canceller;
use crate::threads::group::ThreadGroup;
use crate::threads::task::Task;

/// One thread of a domain.
///
/// It is unsized only so that safe code cannot swap it with another in the middle of a call. It stays
/// on its host thread, which alone knows of the calls in progress.
#[repr(C)]
pub struct Instance<Unsized: ?Sized = [()]> {
    /// It comes first, so the gates' pointer to it is a pointer to the whole.
    pub(crate) context: Context,
    pub(crate) thread: ThreadState,
    /// Dropped before the memory, while a debugger can still take its breakpoints out.
    pub(crate) domain: Arc<DomainState>,
    pub(crate) memory: Box<Memory>,
    _unsized: Unsized,
}

/// An [`Instance`] behind a thin pointer.
type SizedInstance = Instance<[(); 0]>;

/// What all of a domain's threads share, for its whole life.
pub struct DomainState {
    pub module: LoadedModule,
    pub gates: GateArea,
    pub kernel: Box<dyn Kernel>,
    pub debugger: Option<&'static dyn Debugger>,
    pub _announcement: Option<Box<dyn Any + Send + Sync>>,
    pub table: Box<dyn JumpTable>,
}

/// What one of a domain's threads has besides its context.
pub struct ThreadState {
    pub task: Arc<Task>,
    /// What the layers above keep from one start of the domain until the next reset.
    pub tenancy: Arc<OnceBox<Box<dyn Any + Send + Sync>>>,
    /// The [`Kernel`]'s own.
    pub kernel_state: Box<dyn Any>,
    /// Only in a module with threads.
    pub member: Option<Member>,
    pub canceller: Option<Canceller>,
    pub loans: Loans,
    pub float: FloatState,
    /// Calls since the lazy pages became executable, or since the last try for the bias.
    pub float_calls: u32,
    /// The instruction's address and the scratch register, while paused.
    pub paused_at: (u64, u64),
    /// For a pause at a page of an arena, the fault.
    pub paused_by: Option<Trap>,
    /// For a pause that stands for the start of a thread, all of its registers.
    pub starts_with: Option<Box<Registers>>,
    /// Left by the signal handler.
    pub trap: Option<Trap>,
    /// Why the calls in progress are ending.
    pub stop: Option<Stop>,
}

pub enum Stop {
    /// One that can be [passed on](Error::passed_on).
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

/// Who has borrowed an instance from the call that holds its lock. `loan` has the rules.
#[derive(Default)]
pub struct Loans {
    pub borrowers: u32,
    /// While there are borrowers: the lock's word, if there is one, and the stack pointer for the owner's next call.
    pub lock: *const AtomicUsize,
    pub owner_stack_pointer: u64,
    /// The top of a stack that a borrower has given back, which saves the next one several system calls.
    pub spare_stack: Option<u64>,
}

/// A thread's place among the others.
pub struct Member {
    pub threads: Arc<ThreadGroup>,
    pub role: Role,
    pub owner: Owner,
    /// Only for one of the several host threads of a `SharedDomain`.
    pub slots: Option<Weak<dyn HostThreads>>,
}

pub enum Role {
    First,
    /// The first, while it has the module create a thread for a host's. It holds that once the module has called `clone`.
    Spawning(Option<Box<NewThread>>),
    /// One that the module started.
    Own,
    /// A host thread's, which has not called yet.
    Unattached,
    /// The same, on its way from `clone` to its start routine.
    Parking,
    /// The same, with the registers that it had there.
    Parked(Box<Registers>),
    /// The same, on its way from there to `exit`.
    Exiting,
}

/// A thread that has not run yet.
pub struct NewThread {
    pub task: Arc<Task>,
    pub registers: Registers,
    pub thread_pointer: DomainAddress,
    pub clear_address: u64,
}

/// What a call needs of the list of host threads. That list makes calls itself, so it is in the crate above.
pub trait HostThreads {
    /// Clears away the threads of hosts that have ended, and gets this instance a thread if it has none.
    fn prepare_call(&self, instance: &mut Instance) -> Result<(), Error>;

    /// For a thread that is inside. It gets the bias if no other is, and `has_other_writers` finds nobody else.
    fn try_bias(&self, has_other_writers: &dyn Fn() -> bool);
}

/// What a domain's jump table leads to.
///
/// # Safety
///
/// The gates follow what the first three give. It must be as `Context` says, for as long as the table lives, and each
/// [`Slot`](crate::arch::frames::Slot) must be good for as long as a call may be in it.
pub unsafe trait JumpTable: Any + Send + Sync {
    fn entries(&self) -> [usize; 2];

    fn clock_wrappers(&self) -> &AtomicU64;

    /// What the import gate calls when a direct call to another domain has left work to do.
    fn on_direct_return(&self) -> *const ();

    /// Takes a system call through its wrappers to [`Kernel::perform`], and gives the result.
    fn syscall(&self, instance: &mut Instance, syscall: Syscall, registers: &mut Registers) -> Result<u64, Halt>;

    /// Drops the functions that were taken out during a call. It is called while `Flags::RETIRING` is set.
    fn drop_retired(&self, instance: &mut Instance);

    /// For a reset.
    fn remove_callbacks(&self, instance: &mut Instance);
}

/// What a domain's system calls mean. The core checks each address and register that it leaves for the module.
pub trait Kernel: Send + Sync {
    /// Its state for a new thread. With no parent that is the first, of a new start.
    fn new_thread(&self, parent: Option<&dyn Any>, clear_address: u64) -> Box<dyn Any>;

    /// Serves the system call in the registers, and leaves in them the result and where to go on.
    fn serve(&self, instance: &mut Instance, saved: &mut Saved) -> Result<Resume, Halt>;

    /// Applies its own rules to a system call that the wrappers have passed on.
    fn perform(&self, instance: &mut Instance, syscall: Syscall, registers: &mut Registers) -> Outcome;

    /// Sends a thread that is paused at a legal target to the handler of a pending signal, if there is one.
    fn interrupt(&self, instance: &mut Instance, saved: &mut Saved) -> Result<(), Halt>;

    /// Wakes other threads for the signals that this one will no longer take.
    fn pass_signals_on(&self, instance: &mut Instance);

    /// Tells whoever is waiting for this thread that it has ended.
    fn announce_exit(&self, instance: &mut Instance);

    /// Whether a handler of the module's may still return to registers that it has kept.
    fn has_interrupted_code(&self, state: &dyn Any) -> bool;

    fn refusals(&self, state: &dyn Any) -> Refusals;

    /// For a trace, why a system call ended the host's call.
    fn explain(&self, halt: &Halt) -> Option<&'static str>;
}

/// The parts of an instance that a [`Kernel`] works on.
pub struct Caller<'a> {
    pub state: &'a mut dyn Any,
    pub memory: &'a mut Memory,
    pub module: &'a LoadedModule,
    pub task: &'a Arc<Task>,
    pub threads: Option<&'a ThreadGroup>,
    pub thread_pointer: u64,
    /// Whether the domain has had anything from the host that another start might not get.
    pub has_met_host: &'a mut bool,
}

impl<'a> Caller<'a> {
    #[inline]
    pub fn of(instance: &'a mut Instance) -> Self {
        Self {
            state: &mut *instance.thread.kernel_state,
            memory: &mut instance.memory,
            module: &instance.domain.module,
            task: &instance.thread.task,
            threads: instance.thread.member.as_ref().map(|member| &*member.threads),
            thread_pointer: instance.context.thread_pointer.get(),
            has_met_host: &mut instance.context.has_met_host,
        }
    }
}

/// The task of the innermost call that is running on this thread, for a [`Kernel`] that is about to block.
pub fn with_running_task<T>(body: impl FnOnce(&Task) -> T) -> Option<T> {
    let context = Thread::current().contexts().next()?;
    // SAFETY: the call keeps its instance alive, and nothing replaces the task during a call.
    Some(body(unsafe { &(*context.cast::<SizedInstance>()).thread.task }))
}

impl ThreadState {
    pub fn new(task: Task, kernel_state: Box<dyn Any>, member: Option<Member>) -> Self {
        Self {
            task: Arc::new(task),
            tenancy: Arc::default(),
            kernel_state,
            float: FloatState::new(member.is_some()),
            member,
            canceller: None,
            loans: Loans::default(),
            float_calls: 0,
            paused_at: (0, 0),
            paused_by: None,
            starts_with: None,
            trap: None,
            stop: None,
        }
    }
}

impl Instance {
    /// What errors call the domain. It is escaped.
    pub fn name(&self) -> &str {
        self.context.calls.settings.name.as_deref().unwrap_or(self.domain.module.name())
    }

    pub fn module(&self) -> &LoadedModule {
        &self.domain.module
    }

    /// The domain's first address.
    pub fn base(&self) -> u64 {
        self.context.base.get()
    }

    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline]
    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.memory
    }

    #[inline]
    pub fn needs_reset(&self) -> bool {
        self.has(Flags::STOPPED) || self.threads().is_some_and(|threads| threads.is_stopped())
    }

    #[inline]
    pub fn has(&self, flags: Flags) -> bool {
        self.context.flags.intersects(flags)
    }

    pub(crate) fn new(
        context: Context,
        thread: ThreadState,
        domain: Arc<DomainState>,
        memory: Box<Memory>,
    ) -> Box<Self> {
        let context = Context { has_views: &memory.has_views, ..context };
        Box::new(SizedInstance { context, thread, domain, memory, _unsized: [] })
    }

    /// For another thread of a domain with threads. It has no stack and no thread pointer yet.
    pub fn sibling(&self, member: Member) -> Box<Self> {
        let (own, thread) = (&self.context, &self.thread);
        let context = Context {
            flags: own.flags - (Flags::CAREFUL | Flags::PAUSED),
            has_met_host: false,
            users: Cell::new(1),
            stack_pointer: 0,
            thread_pointer: own.base,
            direct_deadline: Cell::new(0),
            cancel_word: ptr::null(),
            calls: CallState::new(own.calls.settings.clone(), ThreadKind::Host),
            ..*own
        };
        let kernel_state = self.domain.kernel.new_thread(Some(&*thread.kernel_state), 0);
        let state = ThreadState::new(thread.task.sibling(), kernel_state, Some(member));
        let state = ThreadState { tenancy: thread.tenancy.clone(), canceller: thread.canceller.clone(), ..state };
        Self::new(context, state, self.domain.clone(), self.memory.sibling())
    }

    /// # Safety
    ///
    /// The pointer must have come from [`context_pointer`](Self::context_pointer), and nothing else may be using that instance.
    #[inline(always)]
    pub unsafe fn at<'a>(context: *mut Context) -> &'a mut Self {
        // SAFETY: the context is the instance's first field, and the pointer was made from the whole.
        unsafe { &mut *context.cast::<SizedInstance>() }
    }

    /// # Safety
    ///
    /// The pointer must have come from [`context_pointer`](Self::context_pointer), and nothing may be changing that instance.
    #[inline(always)]
    pub unsafe fn shared_at<'a>(context: *mut Context) -> &'a Self {
        // SAFETY: the context is the instance's first field, and the pointer was made from the whole.
        unsafe { &*context.cast::<SizedInstance>() }
    }

    #[inline(always)]
    pub fn context_pointer(&mut self) -> *mut Context {
        std::ptr::from_mut(self).cast()
    }

    /// The same, before code that reaches the instance by other pointers, as other calls do. The compiler would
    /// otherwise take it that `&mut self` keeps the fields as they are.
    #[inline(always)]
    pub fn share_context(&mut self) -> *mut Context {
        std::hint::black_box(self.context_pointer())
    }

    #[inline]
    pub fn threads(&self) -> Option<&Arc<ThreadGroup>> {
        self.thread.member.as_ref().map(|member| &member.threads)
    }

    #[inline]
    pub fn is_in_a_call(&self) -> bool {
        Thread::current().is_calling(&self.context)
    }

    /// Runs `body` with the domain's kernel and table, which may change this instance.
    #[inline(always)]
    pub fn with_domain<T>(&mut self, body: impl FnOnce(&DomainState, &mut Self) -> T) -> T {
        let domain = Arc::as_ptr(&self.domain);
        // SAFETY: an instance keeps the same state for its whole life, and never has it mutably.
        body(unsafe { &*domain }, self)
    }

    #[inline(always)]
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// # Safety
    ///
    /// They must be as [`JumpTable::entries`] would give them.
    pub unsafe fn set_entries(&mut self, entries: [usize; 2]) {
        self.context.entries = entries;
    }

    /// Has [`JumpTable::drop_retired`] called as calls end, or no longer.
    pub fn set_retiring(&mut self, is_retiring: bool) {
        self.context.flags.set(Flags::RETIRING, is_retiring);
    }

    /// The table now has a link to a domain with a time limit.
    pub fn note_timed_callee(&mut self) {
        self.context.calls.has_timed_callee = true;
        self.context.flags |= Flags::SUPERVISED;
    }

    /// Of the calls that start from now on, by the watchdog's clock. Zero is none. The gate leaves such calls to `carefully`.
    pub fn set_deadline(&mut self, deadline: u64) {
        self.context.calls.deadline = deadline;
        self.context.flags.set(Flags::MASKED, deadline != 0 || self.context.calls.settings.block_signals);
    }

    /// The domain has had something that another start might not get.
    pub fn note_host_contact(&mut self) {
        self.context.has_met_host = true;
    }

    /// The next call uses the stack below this. Any value is safe, as each call confines it.
    pub fn replace_stack_pointer(&mut self, stack_pointer: u64) -> u64 {
        std::mem::replace(&mut self.context.stack_pointer, stack_pointer)
    }

    #[inline]
    pub fn domain(&self) -> &Arc<DomainState> {
        &self.domain
    }

    #[inline]
    pub fn thread(&self) -> &ThreadState {
        &self.thread
    }

    /// For each way back into the module. A checkpoint may have used up the wake signal that announced a signal for the module.
    #[inline(always)]
    pub(crate) fn keep_signals_coming(&self) {
        if self.thread.task.due() != 0 {
            Thread::current().gates.watch.repeats_wake.store(true, SeqCst);
        }
    }
}

impl<Unsized: ?Sized> Drop for Instance<Unsized> {
    fn drop(&mut self) {
        if self.context.calls.suspended.get() != 0 {
            Thread::current().abandon(ptr::from_mut(self).cast());
        }
    }
}

/// An instance with no call in progress, which may therefore change threads.
pub struct IdleInstance(pub Box<Instance>);

// SAFETY: an `Instance` is tied to a thread only during a call, and a call borrows it, so it cannot be moved in here.
unsafe impl Send for IdleInstance {}

impl IdleInstance {
    pub fn into_instance(self) -> Box<Instance> {
        self.0
    }
}
