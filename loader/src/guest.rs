//! The inside of a domain, as its owner and its host functions see it.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use once_cell::race::OnceBox;
use sfi_verifier::ExportKind;
use sfi_verifier::layout::THREAD_POINTER;

use crate::arbiter::Arbiter;
use crate::host::supervision::Canceller;
use crate::host::suspension::{Call, overtaken};
use crate::host::thread::Thread;
use crate::loan::{Loans, StillBorrowed};
use crate::memory::{Map, is_on_own_stack};
use crate::report::{Cause, Trap, debugger};
use crate::table::{Slots, Table};
use crate::threads::bias::Owner;
use crate::threads::{Member, Role, Threads};
use crate::x86::float::FloatState;
use crate::x86::gates::{HANDLERS, Handlers};
use crate::x86::registers::Registers;
use crate::{Config, Error, Fault, HostError, Memory, Module};

/// With none of these set, a crossing takes the quick way.
pub(crate) mod flag {
    /// A call did not return, or the domain has not started.
    pub const STOPPED: u8 = 1;
    /// The lazy pages are executable, so crossings swap the floating-point state.
    pub const FLOAT_LIVE: u8 = 2;
    /// Each call has a time limit, a poll or a canceller, or may reach a domain with a time limit.
    pub const SUPERVISED: u8 = 4;
    /// A call that did not take the quick way is in progress.
    pub const CAREFUL: u8 = 8;
    /// The signal handler has sent the domain to the system call gate.
    pub const PAUSED: u8 = 16;
    /// Others can write some of its memory, so each call ends the views that are copies.
    pub const SHARING: u8 = 32;
    /// Each call sets the signal mask.
    pub const MASKED: u8 = 64;
    /// The table has entries to drop once no call is in progress.
    pub const RETIRING: u8 = 128;
}

/// Calls into a domain, and its memory. A [`Domain`](crate::Domain) dereferences to this, and a
/// host function receives it.
///
/// It is unsized only so that safe code cannot swap it with another in the middle of a call. It stays
/// on its thread, which alone knows of the calls in progress; it is the `Domain` that can move.
///
/// ```compile_fail,E0277
/// sfi_loader::HostFunction::new(|guest, [pointer, ..]| {
///     std::thread::scope(|scope| drop(scope.spawn(|| guest.remove_callback(pointer))));
///     Ok(0)
/// });
/// ```
#[repr(C)]
pub struct Guest<Unsized: ?Sized = [()]> {
    pub(crate) base: u64,
    pub(crate) flags: u8,
    /// Random, and never shown to a module. The gates check `%gs` with it.
    pub(crate) secret: u64,
    /// The offsets of the start and end of the module's code.
    pub(crate) code: [u32; 2],
    pub(crate) module_id: u64,
    pub(crate) enter_integers: u64,
    /// The next call uses the stack below this. The module chose it.
    pub(crate) stack_pointer: u64,
    pub(crate) slots: Slots,
    /// Not zero while the innermost direct call from another domain has terms to keep.
    pub(crate) direct_deadline: Cell<u64>,
    /// The canceller's or the thread's, or null.
    pub(crate) cancel_word: *const AtomicUsize,
    pub(crate) has_timed_callee: bool,
    pub(crate) loans: Loans,
    /// How many of its calls are waiting for the host's code.
    pub(crate) suspended_calls: Cell<u32>,
    /// Points to `Memory::has_views`. A direct link takes the slow path while the host holds a view.
    pub(crate) has_views: *const AtomicBool,
    pub(crate) table: Arc<Table>,
    /// Points into `table`, for the gate.
    pub(crate) clock_wrappers: *const AtomicU64,
    /// What the stubs between domains keep, until the next reset.
    pub(crate) marshalling: Arc<OnceBox<Box<dyn Any + Send + Sync>>>,
    pub(crate) handlers: Handlers,
    /// Dropped before the memory, while a debugger can still take its breakpoints out.
    announcement: Arc<debugger::Announcement>,
    pub(crate) memory: Box<Memory>,
    pub(crate) float: FloatState,
    /// Calls since the lazy pages became executable, or since the last try for the bias.
    pub(crate) float_calls: u32,
    pub(crate) module: Module,
    pub(crate) config: Arc<Config>,
    pub(crate) arbiter: Arbiter,
    /// Only in a module with threads.
    pub(crate) member: Option<Member>,
    /// An address in the domain, or zero for a thread that has none yet.
    pub(crate) thread_pointer: u64,
    pub(crate) canceller: Option<Canceller>,
    /// `%rip` and `%r11` while paused.
    pub(crate) paused_at: (u64, u64),
    /// For a pause that stands for the start of a thread, all of its registers.
    pub(crate) starts_with: Option<Box<Registers>>,
    /// Left by the signal handler.
    pub(crate) trap: Option<Trap>,
    /// Why the calls in progress are ending.
    stop: Option<Stop>,
    /// Whether the domain has had anything from the host that another start might not get.
    pub(crate) has_met_host: bool,
    _unsendable: PhantomData<*const ()>,
    _unsized: Unsized,
}

/// A [`Guest`] behind a thin pointer.
pub(crate) type Core = Guest<[(); 0]>;

impl<Unsized: ?Sized> Drop for Guest<Unsized> {
    fn drop(&mut self) {
        if self.suspended_calls.get() != 0 {
            Thread::current().suspended().abandon(std::ptr::from_mut(self).cast());
        }
    }
}

/// A reason to end the calls in progress.
pub(crate) enum Halt {
    Fault(Cause),
    Host(HostError),
    /// It ends only one of a domain's threads.
    ThreadExit,
    Panic(Box<dyn Any + Send>),
}

enum Stop {
    /// One that can be [passed on](Error::passed_on).
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], Error> {
    const { assert!(N <= 256, "the kernel may give only part of a longer request") };
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}

impl Guest {
    /// A domain that has not started.
    pub(crate) fn new(module: &Module, config: &Config) -> Result<Box<Self>, Error> {
        let memory = Memory::new(module, config)?;
        let announcement = Arc::new(debugger::Announcement::new(module, memory.base()));
        let (config, arbiter) = (Arc::new(config.clone()), Arbiter::new(config));
        let mut guest = Self::assemble(module, config, memory, arbiter, announcement);
        guest.secret = u64::from_le_bytes(random()?);
        guest.thread_pointer = guest.memory.address(THREAD_POINTER);
        if module.image().has_threads() {
            let threads = Arc::new(Threads::new(guest.config.thread_limit));
            guest.member = Some(Member { threads, role: Role::First, owner: Owner::FIRST_THREAD });
        }
        guest.configure()?;
        Ok(guest)
    }

    /// For another thread of a domain with threads. It has no stack and no thread pointer yet.
    pub(crate) fn sibling(&self, member: Member) -> Box<Self> {
        let (memory, arbiter) = (self.memory.sibling(), self.arbiter.sibling(Arc::default(), 0));
        let mut guest = Self::assemble(&self.module, self.config.clone(), memory, arbiter, self.announcement.clone());
        guest.flags = self.flags & !(flag::CAREFUL | flag::PAUSED);
        (guest.secret, guest.member, guest.canceller) = (self.secret, Some(member), self.canceller.clone());
        (guest.table, guest.marshalling) = (self.table.clone(), self.marshalling.clone());
        guest.clock_wrappers = self.clock_wrappers;
        guest
    }

    fn assemble(
        module: &Module,
        config: Arc<Config>,
        memory: Box<Memory>,
        arbiter: Arbiter,
        announcement: Arc<debugger::Announcement>,
    ) -> Box<Self> {
        let table = Arc::<Table>::default();
        Box::new(Core {
            base: memory.base(),
            flags: flag::STOPPED,
            secret: 0,
            code: [module.code().start, module.code().end],
            module_id: module.0.id,
            enter_integers: memory.address(module.0.gates.enter_integers),
            stack_pointer: 0,
            slots: Slots::default(),
            direct_deadline: Cell::new(0),
            cancel_word: std::ptr::null(),
            has_timed_callee: false,
            loans: Loans::default(),
            suspended_calls: Cell::new(0),
            has_views: &memory.has_views,
            clock_wrappers: table.clock_wrappers(),
            table,
            marshalling: Arc::default(),
            handlers: HANDLERS,
            announcement,
            memory,
            float: FloatState::new(module.image().has_threads()),
            float_calls: 0,
            module: module.clone(),
            config,
            arbiter,
            member: None,
            thread_pointer: 0,
            canceller: None,
            paused_at: (0, 0),
            starts_with: None,
            trap: None,
            stop: None,
            has_met_host: false,
            _unsendable: PhantomData,
            _unsized: [],
        })
    }

    /// Makes the table, the regions and the terms of calls what the configuration says, and no more.
    pub(crate) fn configure(&mut self) -> Result<(), Error> {
        let config = self.config.clone();
        self.end_threads();
        self.memory.end_views();
        self.memory.map_mut(|map| map.close_windows())?;
        (self.canceller, self.cancel_word, self.has_timed_callee) = (None, std::ptr::null(), false);
        self.flags &= !flag::SUPERVISED;
        self.note_windows();
        if let Some(threads) = self.threads() {
            self.canceller = Some(Canceller::new(Some(threads)));
            self.flags |= flag::SUPERVISED;
        }
        self.flags |= if config.timeout.is_some() || config.poll.is_some() { flag::SUPERVISED } else { 0 };
        self.flags |= if config.block_signals { flag::MASKED } else { 0 };
        self.fill_table(&config)?;
        config.regions.iter().try_for_each(|(region, grant)| self.share(region, *grant).map(drop))
    }

    /// What errors call the domain. It is escaped.
    pub fn name(&self) -> &str {
        self.config.name.as_deref().unwrap_or(self.module.name())
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The domain's first address.
    pub fn base(&self) -> u64 {
        self.base
    }

    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline]
    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.memory
    }

    /// The address of an exported variable.
    pub fn variable(&self, name: &str) -> Result<u64, Error> {
        Ok((self.memory).address(self.module.export(name, ExportKind::Data)?))
    }

    /// Calls the module's `malloc`, and checks its answer.
    pub fn allocate(&mut self, size: usize) -> Result<u64, Error> {
        match self.call(self.module.function("__sfi_malloc")?, [size as u64])? {
            0 => Err(Error::OutOfMemory(size)),
            address if is_on_own_stack(address as u32) => {
                Err(Error::BadRange { address, length: size, wanted: "heap" })
            }
            address => self.memory.check_range(address, size, true).map(|_| address),
        }
    }

    pub fn free(&mut self, address: u64) -> Result<(), Error> {
        (self.call(self.module.function("__sfi_free")?, [address])).map(drop)
    }

    /// Writes out what the module's C library has buffered. Nothing else does, as it never exits.
    pub fn flush(&mut self) -> Result<(), Error> {
        (self.call(self.module.function("__sfi_fflush")?, [0])).map(drop)
    }

    #[inline]
    pub fn needs_reset(&self) -> bool {
        self.has(flag::STOPPED) || self.threads().is_some_and(|threads| threads.is_stopped())
    }

    /// If one of the domain's own threads stopped it between calls, the next call is told why.
    #[inline]
    pub(crate) fn refuse_if_stopped(&self) -> Result<(), Error> {
        if self.needs_reset() { Err(self.refusal()) } else { Ok(()) }
    }

    /// A nested call leaves the reason to the outer one.
    #[cold]
    fn refusal(&self) -> Error {
        let is_outermost = !Thread::current().is_inside(self.base);
        is_outermost.then(|| self.error_from_threads()).flatten().unwrap_or(Error::NeedsReset)
    }

    fn error_from_threads(&self) -> Option<Error> {
        self.threads()?.take_error(&self.arbiter.task)
    }

    /// A handle with which another thread can end this domain's later calls.
    pub fn canceller(&mut self) -> Canceller {
        self.flags |= flag::SUPERVISED;
        let canceller = self.canceller.get_or_insert_with(|| Canceller::new(None)).clone();
        if self.member.is_none() {
            self.cancel_word = canceller.word();
        }
        canceller
    }

    #[inline]
    pub(crate) fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Stops the domain, which was at `registers`. The first reason stands, unless this is a panic.
    pub(crate) fn halt(&mut self, halt: Halt, registers: &Registers) {
        self.flags |= flag::STOPPED;
        let is_late = self.stop.is_some() || self.threads().is_some_and(|threads| threads.is_stopped());
        let error = match halt {
            Halt::Panic(payload) if payload.is::<StillBorrowed>() => Error::Host(Arc::new(overtaken())),
            Halt::Panic(payload) => {
                self.stop = Some(Stop::Panic(payload));
                Error::Host(HostError::from("it panicked").into())
            }
            Halt::ThreadExit => return,
            _ if is_late => return,
            Halt::Fault(cause) => Error::Fault(Arc::new(Fault::new(self, cause, registers))),
            // It may be what ended a nested call.
            Halt::Host(error) => {
                error.downcast_ref().and_then(Error::passed_on).unwrap_or_else(|| Error::Host(error.into()))
            }
        };
        match self.threads() {
            Some(threads) => threads.stop(&error, &self.arbiter.task),
            None => _ = self.stop.get_or_insert(Stop::Error(error)),
        }
    }

    /// Stops this guest too, for the reason that its own trap or another thread gives.
    #[cold]
    pub(crate) fn learn_why_stopped(&mut self) {
        self.flags |= flag::STOPPED;
        if let Some(trap) = self.trap.take() {
            self.halt(Halt::Fault(trap.cause(self)), &trap.registers);
        }
        if let Some(error) = self.error_from_threads() {
            self.stop.get_or_insert(Stop::Error(error));
        }
    }

    /// Why the call ended. A host function's panic carries on from here.
    pub(crate) fn stop_error(&mut self) -> Error {
        self.learn_why_stopped();
        let error = match self.stop.take_if(|stop| matches!(stop, Stop::Panic(_))) {
            Some(Stop::Panic(payload)) => std::panic::resume_unwind(payload),
            _ => match &self.stop {
                Some(Stop::Error(error)) => error.passed_on().unwrap_or(Error::NeedsReset),
                _ => Error::NeedsReset,
            },
        };
        // A host's error may own this very domain, as a Python traceback does. And it is no other coroutine's affair.
        if !self.is_in_a_call() || matches!(error.root(), Error::Host(_)) && self.has_calls_of_other_coroutines() {
            self.stop = None;
        }
        error
    }

    fn has_calls_of_other_coroutines(&self) -> bool {
        let is_own = |call: &&Call| std::ptr::addr_eq(call.core, self);
        let enclosing = Thread::current().with_enclosing_calls(|calls| calls.filter(is_own).count());
        self.suspended_calls.get() as usize > enclosing
    }

    /// Forgets all but memory, and leaves the domain stopped.
    pub(crate) fn forget(&mut self) -> Result<(), Error> {
        self.end_threads();
        self.flags = self.flags & !flag::PAUSED | flag::STOPPED;
        (self.stop, self.loans.spare_stack) = (None, None);
        self.has_met_host = false;
        self.remove_callbacks();
        self.marshalling = Arc::default();
        self.memory.end_views();
        self.arbiter = Arbiter::new(&self.config);
        let Some(threads) = self.threads() else {
            self.memory.map_mut(Map::reset_returns)?;
            return self.put_float_state_to_sleep();
        };
        threads.begin(self.arbiter.task.clone());
        self.cancel_word = &self.arbiter.task.call;
        // The lazy pages cannot be executable for one thread and not for another, so they shut only under a bias.
        self.float = FloatState::new(true);
        self.wake_float_state().map_err(Error::system("protect a domain's code"))
    }

    /// Leaves a domain with threads stopped, with none of its own. Only its first thread may call this.
    pub(crate) fn end_threads(&self) {
        self.threads().inspect(|threads| threads.end());
    }

    /// Makes the lazy pages executable. It is safe in a signal handler.
    pub(crate) fn wake_float_state(&mut self) -> rustix::io::Result<()> {
        if !self.has(flag::FLOAT_LIVE) {
            self.memory.set_lazy_code_executable(true)?;
            self.flags |= flag::FLOAT_LIVE;
        }
        Ok(())
    }

    /// Makes the lazy pages unexecutable. No call of this domain may be in progress.
    pub(crate) fn put_float_state_to_sleep(&mut self) -> Result<(), Error> {
        if self.has(flag::FLOAT_LIVE) {
            (self.memory.set_lazy_code_executable(false)).map_err(Error::system("protect a domain's code"))?;
            self.flags &= !flag::FLOAT_LIVE;
            self.float = FloatState::new(self.member.is_some());
            self.float_calls = 0;
        }
        if debugger::is_attached() {
            // It would stop at the fault that wakes the state.
            self.wake_float_state().map_err(Error::system("protect a domain's code"))?;
        }
        Ok(())
    }
}
