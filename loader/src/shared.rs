//! A domain that any thread may try to enter, for hosts with no borrow checker.
//!
//! An atomic exchange costs more than the call that it would guard. So once one thread has entered
//! many times in a row, the lock is *biased* to it, and it uses plain stores. Any other thread first
//! takes the bias away, with a `membarrier` that stands in for the fence that the favourite left out.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, compiler_fence};

use crate::crossing::padded;
use crate::guest::Core;
use crate::host::thread::Thread;
use crate::host::waiting::{self, Holders, Interruption};
use crate::host::{barrier, registry};
use crate::loan::{self, Borrowed, HAS_BORROWERS};
use crate::sync::fork;
use crate::threads::seats::Seats;
use crate::{Arguments, Domain, Error, Function, Guest, Module};

const STREAK_FOR_BIAS: u32 = 256;

/// It is not zero, which the quick ways read as the id of a thread that has none yet.
const UNBIASED: usize = usize::MAX;

/// One thread at a time can be inside, unless the module has threads. Then each host thread gets its own
/// [`Guest`], with a stack and thread-local storage that last until that thread ends or a reset.
pub struct SharedDomain {
    pub(crate) core: *mut Core,
    /// The favourite, while it has the bias. Otherwise `UNBIASED`.
    pub(crate) biased_to: AtomicUsize,
    /// The favourite while it is inside, which only it writes, and whoever has the lock proper.
    pub(crate) holders: Holders,
    closed: AtomicBool,
    /// The count of forks when it was last known that no thread that one left behind is inside.
    forks: AtomicU64,
    /// It never changes once chosen: an old favourite could wake and write `favourite_inside`.
    favourite: Cell<usize>,
    /// The last thread to lock, and how often in a row.
    streak: Cell<(usize, u32)>,
    module: Module,
    name: String,
    base: u64,
    has_time_limit: bool,
    /// Only with threads. The lock here is then just for resets.
    seats: Option<Arc<Seats>>,
    domain: UnsafeCell<Option<Domain>>,
}

// SAFETY: a `Guest` is tied to a thread only during a call, which borrows its `Domain`.
unsafe impl Send for Domain {}

// SAFETY: a `Domain` is `Send`. The cells are used only under the lock, and the domain only
// through an `Entered`.
unsafe impl Send for SharedDomain {}
// SAFETY: as above.
unsafe impl Sync for SharedDomain {}

/// Exclusive use of a [`SharedDomain`] by this thread.
pub struct Entered<'a> {
    core: *mut Core,
    claim: Claim<'a>,
    _domain: PhantomData<&'a mut Domain>,
}

enum Claim<'a> {
    /// The word to clear.
    Locked(&'a AtomicUsize),
    Borrowed(Borrowed),
}

impl SharedDomain {
    pub fn new(mut domain: Domain) -> Self {
        Self {
            core: domain.core(),
            biased_to: AtomicUsize::new(UNBIASED),
            holders: Holders::default(),
            closed: AtomicBool::new(false),
            forks: fork::generation().into(),
            favourite: Cell::new(0),
            streak: Cell::new((0, 0)),
            module: domain.module.clone(),
            name: domain.name().into(),
            base: domain.base,
            has_time_limit: domain.config.timeout.is_some(),
            seats: Seats::new(&mut domain),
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

    pub(crate) fn core_address(&self) -> usize {
        self.core.expose_provenance()
    }

    pub(crate) fn has_time_limit(&self) -> bool {
        self.has_time_limit
    }

    #[inline(always)]
    fn favourite_inside(&self) -> &AtomicUsize {
        &self.holders[0]
    }

    /// Like [`enter`](Self::enter), but it waits for whoever is inside.
    #[inline]
    pub(crate) fn enter_unless(&self, stop: waiting::Check) -> Result<Result<Entered<'_>, Error>, Interruption> {
        let attempt = || Some(self.enter()).filter(|outcome| !matches!(outcome, Err(Error::Busy)));
        attempt().map_or_else(
            || match self.is_lost() || self.seats.as_ref().is_some_and(|seats| seats.locked_here().is_some()) {
                true => Err(Interruption::Deadlock),
                false => waiting::wait(&self.holders, attempt, stop),
            },
            Ok,
        )
    }

    /// Whether another thread was inside as the process forked, and so will never leave.
    #[cold]
    pub(crate) fn is_lost(&self) -> bool {
        if self.forks.load(Relaxed) == fork::generation() {
            return false;
        }
        let _one_at_a_time = registry::lock();
        if self.forks.load(Relaxed) == fork::generation() {
            return false;
        }
        let survivor = fork::survivor_since(self.forks.load(Relaxed)).unwrap_or(0);
        let is_lost = |holder: &AtomicUsize| ![0, survivor].contains(&loan::holder(holder.load(Relaxed)));
        if !self.holders.iter().chain(self.seats.iter().map(|seats| seats.usher())).any(is_lost) {
            self.forks.store(fork::generation(), Relaxed);
        }
        self.forks.load(Relaxed) != fork::generation()
    }

    /// # Safety
    ///
    /// The import gate must have entered on this thread, and not left.
    pub(crate) unsafe fn resume_as_favourite(&self) -> Entered<'_> {
        Entered::new(self.core, self.favourite_inside())
    }

    /// Fails with [`Error::Busy`] if anyone is inside, unless this thread has [lent](Self::lend) it.
    #[inline(always)]
    pub fn enter(&self) -> Result<Entered<'_>, Error> {
        self.enter_as_favourite().map_or_else(|| self.enter_slowly(), Ok)
    }

    /// Enters, and calls a function that takes any number of integers or pointers.
    #[inline(always)]
    pub fn call(&self, function: &Function, arguments: &[u64]) -> Result<u64, Error> {
        if let Some(mut guest) = self.enter_as_favourite()
            && arguments.len() <= 6
            && guest.is_quick(*function)
        {
            // SAFETY: just checked.
            return unsafe { guest.call_quickly(*function, padded(arguments)) };
        }
        if self.seats.is_some() {
            self.call_with_threads(function, arguments)
        } else {
            self.call_slowly(function, arguments)
        }
    }

    #[inline(never)]
    fn call_with_threads(&self, function: &Function, arguments: &[u64]) -> Result<u64, Error> {
        match (arguments.len() <= 6).then(|| self.enter_biased_seat()).flatten() {
            Some(mut guest) => guest.call_in_line(*function, padded(arguments)),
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

    #[inline(always)]
    fn enter_as_favourite(&self) -> Option<Entered<'_>> {
        let me = Thread::current().known_id.get();
        if self.biased_to.load(Relaxed) == me && self.favourite_inside().load(Relaxed) == 0 {
            self.favourite_inside().store(me, Relaxed);
            compiler_fence(SeqCst);
            if self.biased_to.load(Acquire) == me {
                return Some(Entered::new(self.core, self.favourite_inside()));
            }
            self.favourite_inside().store(0, Release);
        }
        None
    }

    #[inline(always)]
    fn enter_biased_seat(&self) -> Option<Entered<'_>> {
        self.seats.as_ref()?.enter_biased().map(|(core, held)| Entered::new(core, held))
    }

    #[inline(never)]
    fn enter_slowly(&self) -> Result<Entered<'_>, Error> {
        if let Some(entered) = self.enter_biased_seat() {
            return Ok(entered);
        }
        if let Some((core, lock)) = self.held_here() {
            // SAFETY: no other thread can have the guest, and `borrow` changes nothing unless its users have lent it.
            let guest: &mut Guest = unsafe { &mut *core };
            match guest.borrow(lock) {
                Err(Error::Busy) => {}
                outcome => return outcome.map(|it| Entered { core, claim: Claim::Borrowed(it), _domain: PhantomData }),
            }
        }
        let entered = match &self.seats {
            Some(seats) => seats.enter().map(|(core, held)| Entered::new(core, held)),
            None => self.lock(),
        };
        entered.ok_or_else(|| self.refusal())
    }

    /// The guest that this thread is using, if any, and the lock by which it does. The module's own threads have none.
    fn held_here(&self) -> Option<(*mut Core, Option<&AtomicUsize>)> {
        let thread = Thread::current();
        let lock = self.holders.iter().find(|word| loan::holder(word.load(Relaxed)) == Thread::id());
        let held = match &self.seats {
            Some(seats) if lock.is_none() => {
                let seat = seats.locked_here();
                let core = thread.guest_at(self.base).or(seat.map(|seat| seat.0))?;
                (core, seat.filter(|seat| seat.0 == core).map(|seat| seat.1))
            }
            _ => (self.core, Some(lock?)),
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
        if let Some(seats) = &self.seats {
            // SAFETY: the caller vouches for the calls.
            unsafe { seats.abandon_ended() };
        }
        // Only another thread that is doing this can change such a word.
        let take_over = |word: &&AtomicUsize| {
            let seen = word.load(Acquire);
            Thread::has_ended_in_a_call(loan::holder(seen))
                && word.compare_exchange(seen, Thread::id(), Acquire, Relaxed).is_ok()
        };
        if self.closed.load(Acquire) || self.is_lost() {
            return Ok(());
        }
        let orphaned =
            || Some((self.core, Some(self.holders.iter().filter(|_| self.seats.is_none()).find(take_over)?)));
        let held = self.held_here().or_else(orphaned);
        let Some((core, Some(lock))) = held else { return Ok(()) };
        // SAFETY: its thread is this one or has ended, and the caller vouches for its calls.
        let guest: &mut Guest = unsafe { &mut *core };
        let is_starting_threads = self.seats.is_some() && core == self.core;
        if guest.suspended_calls.get() == 0 || is_starting_threads {
            return Err(Error::Busy);
        }
        guest.abandon_calls();
        lock.store(0, Release);
        Ok(())
    }

    fn lock(&self) -> Option<Entered<'_>> {
        let (me, locked) = (Thread::id(), &self.holders[1]);
        if self.forks.load(Relaxed) != fork::generation() {
            // The first to try in a new process looks before any new thread can be inside.
            self.is_lost();
        }
        locked.compare_exchange(0, me, Acquire, Relaxed).ok()?;
        let entered = Entered::new(self.core, locked);
        if self.seats.is_some() {
            // One of the domain's own threads cannot wait for itself to end.
            return (!Thread::current().is_inside(self.base)).then_some(entered);
        }
        let favourite = self.biased_to.load(Relaxed);
        if favourite != UNBIASED && favourite != me {
            self.biased_to.store(UNBIASED, SeqCst);
            if !barrier::on_all_threads() {
                self.biased_to.store(favourite, SeqCst);
                return None;
            }
        }
        if self.favourite_inside().load(Acquire) != 0 {
            return None;
        }
        let (last, count) = self.streak.get();
        let count = if last == me { count + 1 } else { 1 };
        self.streak.set((me, count % STREAK_FOR_BIAS));
        let may_be_favourite = [0, me].contains(&self.favourite.get());
        if favourite == me || count == STREAK_FOR_BIAS && may_be_favourite && barrier::on_all_threads() {
            self.favourite.set(me);
            self.favourite_inside().store(me, Relaxed);
            self.biased_to.store(me, Release);
            return Some(Entered::new(self.core, self.favourite_inside()));
        }
        Some(entered)
    }

    /// See [`Domain::reset`]. A loan is not enough for this.
    pub fn reset(&self) -> Result<(), Error> {
        self.with_domain(Domain::reset)
    }

    pub(crate) fn reset_if_stopped(&self) -> Result<(), Error> {
        if self.seats.as_ref().is_some_and(|seats| !seats.threads().is_stopped()) {
            return Ok(());
        }
        self.with_domain(|domain| if domain.needs_reset() { domain.reset() } else { Ok(()) })
    }

    /// Leaves nothing of the domain's last user.
    pub(crate) fn renew(&self) -> Result<(), Error> {
        self.with_domain(|domain| domain.configure().and_then(|()| domain.reset()))
    }

    fn with_domain(&self, body: impl FnOnce(&mut Domain) -> Result<(), Error>) -> Result<(), Error> {
        self.check_process()?;
        let _entered = self.lock().ok_or_else(|| self.refusal())?;
        // SAFETY: the lock is ours, and not by a loan, as are any seats. So no host's call is in progress.
        let body = || body(unsafe { &mut *self.domain.get() }.as_mut().ok_or(Error::Closed)?);
        match &self.seats {
            Some(seats) => seats.exclusively(body).unwrap_or(Err(Error::Busy)),
            None => body(),
        }
    }

    fn check_process(&self) -> Result<(), Error> {
        self.seats.as_ref().map_or(Ok(()), |seats| seats.threads().check_process())
    }

    /// Frees the domain now, although this value lives on. Later entries fail.
    pub fn close(&self) -> Result<(), Error> {
        if self.closed.load(Acquire) {
            return Ok(());
        }
        if self.is_lost() {
            self.closed.store(true, Release);
            return Ok(());
        }
        let entered = self.lock().ok_or(Error::Busy)?;
        if self.seats.as_ref().is_some_and(|seats| !seats.close()) {
            return Err(Error::Busy);
        }
        self.closed.store(true, Release);
        std::mem::forget(entered);
        // SAFETY: as in `with_domain`. The lock stays held for good.
        drop(unsafe { &mut *self.domain.get() }.take());
        Ok(())
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.closed.load(Acquire) { Error::Closed } else { self.check_process().err().unwrap_or(Error::Busy) }
    }

    /// From a host function, lets `body` [`enter`](Self::enter) the domain that called it. So can any other coroutine
    /// on this thread, until `body` returns. If one is still using the domain then, the host function is unwound.
    #[inline]
    pub fn lend<T>(guest: &mut Guest, body: impl FnOnce() -> T) -> T {
        guest.lend_out(body)
    }
}

impl Drop for SharedDomain {
    fn drop(&mut self) {
        // The host's threads keep their seats, which must not keep the domain's memory.
        self.seats.as_ref().map(|seats| seats.close());
        if self.is_lost() || self.holders.iter().any(|word| word.load(Acquire) != 0) {
            // A thread that a fork left behind may have been half-way through any change, and a suspended call still lists it.
            std::mem::forget(self.domain.get_mut().take());
        }
    }
}

impl<'a> Entered<'a> {
    #[inline(always)]
    fn new(core: *mut Core, held: &'a AtomicUsize) -> Self {
        Self { core, claim: Claim::Locked(held), _domain: PhantomData }
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.claim {
            Claim::Locked(lock) if lock.load(Relaxed) & HAS_BORROWERS == 0 => lock.store(0, Release),
            Claim::Locked(lock) => self.leave_to_borrowers(lock),
            Claim::Borrowed(borrowed) => self.give_back(borrowed),
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Guest;

    #[inline(always)]
    fn deref(&self) -> &Guest {
        // SAFETY: the claim keeps every other user out.
        unsafe { &*self.core }
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Guest {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.core }
    }
}
