//! A domain that any thread may try to enter, for hosts with no borrow checker.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sfi_core::arch::gates::GateArea;
use sfi_core::arch::registers::Arguments;
use sfi_core::call::padded;
use sfi_core::context::Context;
use sfi_core::host::thread::Thread;
use sfi_core::host::waiting;
use sfi_core::host::waiting::Interruption;
use sfi_core::instance::Instance;
use sfi_core::loan::Borrowed;
use sfi_core::owned::OwnedInstance;
use sfi_module::{Error, Function, HostAddress};
use sfi_os::lock::{BiasedLock, HAS_BORROWERS};
use sfi_os::sync::fork;
use sfi_os::{lock, watchdog};

use crate::guest::{Guest, guest_of, guest_of_mut};
use crate::module::Module;
use crate::thread_slots::ThreadSlots;

/// What a [`SharedDomain`] needs of the `Domain` that it owns.
#[doc(hidden)]
pub trait Lifecycle: Send + 'static {
    /// It must always be the same one.
    fn owned_instance(&mut self) -> &mut OwnedInstance;

    fn reset(&mut self) -> Result<(), Error>;

    /// Also undoes what the host has changed since it made the domain.
    fn renew(&mut self) -> Result<(), Error>;

    /// The last flush, with the host's code still in place.
    fn finish(&mut self) -> Result<(), Error>;
}

/// One thread at a time can be inside, unless the module has threads. Then each host thread gets its own
/// [`Guest`], with a stack and thread-local storage that last until that thread ends or a reset.
pub struct SharedDomain {
    pub(crate) context: *mut Context,
    pub(crate) lock: BiasedLock,
    closed: AtomicBool,
    /// The count of forks when it was last known that no thread that one left behind is inside.
    forks: AtomicU64,
    module: Module,
    name: String,
    base: u64,
    pub(crate) gates: GateArea,
    has_time_limit: bool,
    /// Only with threads. The lock here is then just for resets.
    slots: Option<Arc<ThreadSlots>>,
    domain: UnsafeCell<Option<Box<dyn Lifecycle>>>,
}

// SAFETY: its domain is `Send`. The cells are used only under the lock, and the domain only
// through an `Entered`.
unsafe impl Send for SharedDomain {}
// SAFETY: the lock lets one thread at a time use the cells and the domain.
unsafe impl Sync for SharedDomain {}

/// Exclusive use of a [`SharedDomain`] by this thread.
pub struct Entered<'a> {
    context: *mut Context,
    claim: Claim<'a>,
    _domain: PhantomData<&'a mut Guest>,
}

enum Claim<'a> {
    /// The word to clear.
    Locked(&'a AtomicUsize),
    Borrowed(Borrowed),
}

impl SharedDomain {
    pub fn new(domain: impl Lifecycle) -> Self {
        let mut domain = Box::new(domain);
        let guest = guest_of_mut(domain.owned_instance());
        Self {
            context: guest.0.context_pointer(),
            lock: BiasedLock::default(),
            closed: AtomicBool::new(false),
            forks: fork::generation().into(),
            module: guest.module().clone(),
            name: guest.name().into(),
            base: guest.base(),
            gates: guest.0.domain().gates,
            has_time_limit: guest.0.context().calls.settings.timeout.is_some(),
            slots: ThreadSlots::new(&mut guest.0),
            domain: UnsafeCell::new(Some(domain)),
        }
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// See [`Guest::name`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The domain's first address.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub(crate) fn context_address(&self) -> HostAddress {
        HostAddress::of(self.context)
    }

    pub(crate) fn has_time_limit(&self) -> bool {
        self.has_time_limit
    }

    /// Like [`enter`](Self::enter), but it waits for whoever is inside.
    #[inline]
    pub(crate) fn enter_unless(&self, stop: waiting::Check) -> Result<Result<Entered<'_>, Error>, Interruption> {
        let attempt = || Some(self.enter()).filter(|outcome| !matches!(outcome, Err(Error::Busy)));
        attempt().map_or_else(
            || match self.is_lost() || self.slots.as_ref().is_some_and(|slots| slots.locked_here().is_some()) {
                true => Err(Interruption::Deadlock),
                false => waiting::wait(&self.lock.holders, attempt, stop),
            },
            Ok,
        )
    }

    /// Whether another thread was inside as the process forked, and so will never leave.
    #[cold]
    #[doc(hidden)]
    pub fn is_lost(&self) -> bool {
        if self.forks.load(Relaxed) == fork::generation() {
            return false;
        }
        let _one_at_a_time = watchdog::watches();
        if self.forks.load(Relaxed) == fork::generation() {
            return false;
        }
        let survivor = fork::survivor_since(self.forks.load(Relaxed)).unwrap_or(0);
        let is_lost = |holder: &AtomicUsize| ![0, survivor].contains(&lock::holder(holder.load(Relaxed)));
        if self.slots.is_some() && self.check_process().is_ok() {
            // A reset that was left behind had not yet closed the slots, or had opened them again.
            self.lock.holders.iter().filter(|word| is_lost(word)).for_each(|word| word.store(0, Release));
            self.forks.store(fork::generation(), Relaxed);
        } else if !self.lock.holders.iter().chain(self.slots.iter().map(|slots| slots.first_lock())).any(is_lost) {
            self.forks.store(fork::generation(), Relaxed);
        }
        self.forks.load(Relaxed) != fork::generation()
    }

    /// # Safety
    ///
    /// The import gate must have entered on this thread, and not left.
    pub(crate) unsafe fn resume_biased(&self) -> Entered<'_> {
        Entered::new(self.context, self.lock.biased_word())
    }

    /// Fails with [`Error::Busy`] if anyone is inside, unless this thread has [lent](Self::lend) it.
    #[inline(always)]
    pub fn enter(&self) -> Result<Entered<'_>, Error> {
        self.enter_biased().map_or_else(|| self.enter_slowly(), Ok)
    }

    /// Enters, and calls a function that takes any number of integers or pointers.
    #[inline(always)]
    pub fn call(&self, function: &Function, arguments: &[u64]) -> Result<u64, Error> {
        if let Some(mut guest) = self.enter_biased()
            && arguments.len() <= 6
            && guest.0.is_quick(*function)
        {
            // SAFETY: `is_quick` holds.
            return unsafe { guest.0.call_quickly(*function, padded(arguments)) };
        }
        if self.slots.is_some() {
            self.call_with_threads(function, arguments)
        } else {
            self.call_slowly(function, arguments)
        }
    }

    #[inline(never)]
    fn call_with_threads(&self, function: &Function, arguments: &[u64]) -> Result<u64, Error> {
        match (arguments.len() <= 6).then(|| self.enter_biased_slot()).flatten() {
            Some(mut guest) => guest.0.call_carefully_inline(*function, padded(arguments)),
            None => self.call_slowly(function, arguments),
        }
    }

    #[inline(never)]
    fn call_slowly(&self, function: &Function, arguments: &[u64]) -> Result<u64, Error> {
        let (mut guest, integer) = (self.enter()?, padded(arguments));
        if arguments.len() <= integer.len() {
            return guest.call(*function, integer);
        }
        let stack: Vec<_> = arguments[integer.len()..].iter().flat_map(|word| word.to_le_bytes()).collect();
        let registers = Arguments { integer, ..Arguments::default() };
        Ok(guest.call_with(*function, &registers, &stack, 0)?.integer[0])
    }

    /// The quick part of [`enter`](Self::enter), for the one thread that uses a domain without threads.
    #[inline(always)]
    #[doc(hidden)]
    pub fn enter_biased(&self) -> Option<Entered<'_>> {
        self.lock.lock_biased(Thread::current().gates.known_id.get()).map(|word| Entered::new(self.context, word))
    }

    #[inline(always)]
    fn enter_biased_slot(&self) -> Option<Entered<'_>> {
        self.slots.as_ref()?.enter_biased().map(|(context, held)| Entered::new(context, held))
    }

    #[inline(never)]
    fn enter_slowly(&self) -> Result<Entered<'_>, Error> {
        if let Some(entered) = self.enter_biased_slot() {
            return Ok(entered);
        }
        if let Some((context, lock)) = self.held_here() {
            // SAFETY: no other thread can have the guest, and `borrow` changes nothing unless its users have lent it.
            let guest = unsafe { guest_of_mut(Instance::at(context)) };
            match guest.0.borrow(lock) {
                Err(Error::Busy) => {}
                outcome => {
                    return outcome.map(|it| Entered { context, claim: Claim::Borrowed(it), _domain: PhantomData });
                }
            }
        }
        let entered = match &self.slots {
            Some(slots) => slots.enter().map(|(context, held)| Entered::new(context, held)),
            None => self.lock(),
        };
        entered.ok_or_else(|| self.refusal())
    }

    /// The guest that this thread is using, if any, and the lock by which it does. The module's own threads have none.
    fn held_here(&self) -> Option<(*mut Context, Option<&AtomicUsize>)> {
        let thread = Thread::current();
        let lock = self.lock.holders.iter().find(|word| lock::holder(word.load(Relaxed)) == Thread::id());
        let held = match &self.slots {
            Some(slots) if lock.is_none() => {
                let slot = slots.locked_here();
                let context = thread.context_at(self.base).or(slot.map(|slot| slot.0))?;
                (context, slot.filter(|slot| slot.0 == context).map(|slot| slot.1))
            }
            _ => (self.context, Some(lock?)),
        };
        // Closing keeps the lock for good. A signal handler may have interrupted an attempt to take it.
        (!self.closed.load(Acquire) && !thread.is_in_signal_handler()).then_some(held)
    }

    /// Gives up this thread's calls of the domain that are waiting for a host function, as after a `longjmp` out of
    /// one, or when their coroutine is gone. Those of a thread that has ended go too. The domain then needs a reset.
    ///
    /// # Safety
    ///
    /// None of those calls may ever go on, and nothing that one has, such as an [`Entered`], may be used or dropped.
    pub unsafe fn abandon(&self) -> Result<(), Error> {
        if let Some(slots) = &self.slots {
            // SAFETY: the caller vouches for the calls.
            unsafe { slots.abandon_ended() };
        }
        // Only another thread that is doing this can change such a word.
        let take_over = |word: &&AtomicUsize| {
            let seen = word.load(Acquire);
            Thread::has_ended_in_a_call(lock::holder(seen))
                && word.compare_exchange(seen, Thread::id(), Acquire, Relaxed).is_ok()
        };
        if self.closed.load(Acquire) || self.is_lost() {
            return Ok(());
        }
        let orphaned =
            || Some((self.context, Some(self.lock.holders.iter().filter(|_| self.slots.is_none()).find(take_over)?)));
        let held = self.held_here().or_else(orphaned);
        let Some((context, Some(lock))) = held else { return Ok(()) };
        // SAFETY: its thread is this one or has ended, and the caller vouches for its calls.
        let guest = unsafe { guest_of_mut(Instance::at(context)) };
        let is_starting_threads = self.slots.is_some() && context == self.context;
        if guest.0.context().calls.suspended.get() == 0 || is_starting_threads {
            return Err(Error::Busy);
        }
        guest.0.abandon_calls();
        lock.store(0, Release);
        Ok(())
    }

    fn lock(&self) -> Option<Entered<'_>> {
        if self.forks.load(Relaxed) != fork::generation() {
            // The first to try in a new process looks before any new thread can be inside.
            self.is_lost();
        }
        let word = match self.slots {
            // One of the domain's own threads cannot wait for itself to end.
            Some(_) if Thread::current().is_inside(self.base) => None,
            Some(_) => self.lock.lock_plainly(Thread::id()),
            None => self.lock.lock(Thread::id()),
        };
        word.map(|word| Entered::new(self.context, word))
    }

    /// See `Domain::reset`. A loan is not enough for this.
    pub fn reset(&self) -> Result<(), Error> {
        self.with_domain(|domain| domain.reset())
    }

    /// Whether it is known to take no more calls. One that another thread is inside may have stopped all the same.
    #[doc(hidden)]
    pub fn has_stopped(&self) -> bool {
        let needs_reset = || match &self.slots {
            Some(slots) => slots.threads().is_stopped(),
            None => self.lock().is_some_and(|guest| guest.needs_reset()),
        };
        self.closed.load(Acquire) || self.is_lost() || needs_reset()
    }

    #[doc(hidden)]
    pub fn reset_if_stopped(&self) -> Result<(), Error> {
        if self.slots.as_ref().is_some_and(|slots| !slots.threads().is_stopped()) {
            return Ok(());
        }
        self.with_domain(|domain| if domain.owned_instance().needs_reset() { domain.reset() } else { Ok(()) })
    }

    /// Leaves nothing of the domain's last user.
    #[doc(hidden)]
    pub fn renew(&self) -> Result<(), Error> {
        self.with_domain(|domain| domain.renew())
    }

    fn with_domain(&self, body: impl FnOnce(&mut dyn Lifecycle) -> Result<(), Error>) -> Result<(), Error> {
        self.check_process()?;
        let _entered = self.lock().ok_or_else(|| self.refusal())?;
        // SAFETY: the lock is ours, and not by a loan, as are any slots. So no host's call is in progress.
        let body = || body(unsafe { &mut *self.domain.get() }.as_deref_mut().ok_or(Error::Closed)?);
        match &self.slots {
            Some(slots) => slots.exclusively(body).unwrap_or(Err(Error::Busy)),
            None => body(),
        }
    }

    fn check_process(&self) -> Result<(), Error> {
        self.slots.as_ref().map_or(Ok(()), |slots| slots.threads().check_process())
    }

    /// Does what `Domain::close` does, although this value lives on. Later entries fail.
    ///
    /// With [`Error::Busy`] nothing has been done. With any other error the domain is closed all the same. But if another
    /// coroutine starts a call during the flush and has not ended it, the domain is only stopped, and this is an error.
    pub fn close(&self) -> Result<(), Error> {
        self.end(|domain| domain.finish())
    }

    /// The same, but as if the domain were dropped, so none of the host's functions runs.
    #[doc(hidden)]
    pub fn discard(&self) -> Result<(), Error> {
        self.end(|_| Ok(()))
    }

    #[doc(hidden)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    fn end(&self, finish: fn(&mut dyn Lifecycle) -> Result<(), Error>) -> Result<(), Error> {
        if self.closed.load(Acquire) {
            return Ok(());
        }
        if self.is_lost() {
            self.closed.store(true, Release);
            return Ok(());
        }
        let entered = self.lock().ok_or(Error::Busy)?;
        if self.slots.as_ref().is_some_and(|slots| !slots.close()) {
            return Err(Error::Busy);
        }
        // SAFETY: the lock is ours, and not by a loan, as are any slots. So no host's call is in progress.
        let outcome = unsafe { &mut *self.domain.get() }.as_deref_mut().map_or(Ok(()), finish);
        // The flush lends the domain to the host's code, which may have switched to another coroutine.
        if self.lock.holders.iter().any(|word| word.load(Relaxed) & HAS_BORROWERS != 0) {
            return outcome.and(Err(Error::Busy));
        }
        self.closed.store(true, Release);
        std::mem::forget(entered);
        // SAFETY: the lock is ours, and not by a loan, as are any slots. So no host's call is in progress. The lock stays held for good.
        drop(unsafe { &mut *self.domain.get() }.take());
        outcome
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.closed.load(Acquire) { Error::Closed } else { self.check_process().err().unwrap_or(Error::Busy) }
    }

    /// From a host function, lets `body` [`enter`](Self::enter) the domain that called it. So can any other coroutine
    /// on this thread, until `body` returns. If one is still using the domain then, the host function is unwound.
    #[inline]
    pub fn lend<T>(guest: &mut Guest, body: impl FnOnce() -> T) -> T {
        guest.0.lend_out(body)
    }
}

impl Drop for SharedDomain {
    fn drop(&mut self) {
        // The host's threads keep their slots, which must not keep the domain's memory.
        self.slots.as_ref().map(|slots| slots.close());
        if self.is_lost() || self.lock.holders.iter().any(|word| word.load(Acquire) != 0) {
            // A thread that a fork left behind may have been half-way through any change, and a suspended call still lists it.
            std::mem::forget(self.domain.get_mut().take());
        }
    }
}

impl<'a> Entered<'a> {
    fn instance(&mut self) -> &mut Instance {
        &mut self.deref_mut().0
    }

    #[inline(always)]
    fn new(context: *mut Context, held: &'a AtomicUsize) -> Self {
        Self { context, claim: Claim::Locked(held), _domain: PhantomData }
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.claim {
            Claim::Locked(lock) if lock.load(Relaxed) & HAS_BORROWERS == 0 => lock.store(0, Release),
            Claim::Locked(lock) => self.instance().leave_to_borrowers(lock),
            Claim::Borrowed(borrowed) => self.instance().give_back(borrowed),
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Guest;

    #[inline(always)]
    fn deref(&self) -> &Guest {
        // SAFETY: the claim keeps every other user out.
        unsafe { guest_of(Instance::shared_at(self.context)) }
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Guest {
        // SAFETY: the claim keeps every other user out.
        unsafe { guest_of_mut(Instance::at(self.context)) }
    }
}
