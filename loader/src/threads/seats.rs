//! A `Guest` for each host thread that enters a [`SharedDomain`](crate::SharedDomain) with threads.
//!
//! Entering locks only the thread's own *seat*. A reset closes them all. The domain's first thread serves
//! no host: it stays free to get each new seat its stack and thread-local storage.
//!
//! Only a seat's own thread writes its lock. It does so and then reads `is_closed`, and a reset does the opposite. The
//! thread that has the [bias](super::bias) skips the fence between the two, and a reset revokes that first.

use std::cell::{RefCell, UnsafeCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};

use super::bias::Owner;
use super::{Member, Role, Threads};
use crate::guest::{Core, flag};
use crate::host::supervision;
use crate::host::thread::Thread;
use crate::host::waiting::{self, Holders};
use crate::sync::{Mutex, MutexGuard, locked};
use crate::{Error, Guest, loan};

/// A guest with no call in progress, which may therefore change threads.
pub struct Travelling(pub Box<Guest>);

// SAFETY: a `Guest` is tied to a thread only during a call.
unsafe impl Send for Travelling {}

impl Travelling {
    pub fn arrive(self) -> Box<Guest> {
        self.0
    }
}

pub struct Seats {
    threads: Arc<Threads>,
    first: *mut Core,
    /// The lock on `first`, which only a thread with a locked seat takes.
    usher: Holders,
    is_closed: AtomicBool,
    /// That of the last thread to have got the bias, which set this before it left.
    biased_seat: AtomicPtr<Seat>,
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    seats: Vec<Arc<Seat>>,
    /// What new guests are made from. None while the domain is being reset, and once it is closed.
    model: Option<Travelling>,
    /// Those of host threads that have ended.
    leavers: Vec<Travelling>,
}

pub struct Seat {
    threads: Arc<Threads>,
    holder: AtomicUsize,
    is_abandoned: AtomicBool,
    guest: UnsafeCell<Option<Travelling>>,
}

/// A thread's seats, by the address of their domain's `Threads`, which each keeps alive.
pub type Taken = RefCell<BTreeMap<usize, Arc<Seat>>>;

// SAFETY: `first` is used only under `usher`, and `guest` only under `holder`.
unsafe impl Send for Seats {}
// SAFETY: as above.
unsafe impl Sync for Seats {}
// SAFETY: as above.
unsafe impl Sync for Seat {}

impl Seat {
    fn is_free(&self) -> bool {
        self.holder.load(SeqCst) == 0
    }

    /// For the end of its host thread. It runs no code of the module: the domain's next call does that.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
        self.threads.has_leavers.store(true, SeqCst);
    }
}

impl List {
    /// The guests that were never seated go at once.
    fn collect_leavers(&mut self) {
        for seat in self.seats.extract_if(.., |seat| seat.is_abandoned.load(SeqCst) && seat.is_free()) {
            // SAFETY: its thread has ended, and the list no longer has it.
            let guest = unsafe { &mut *seat.guest.get() }.take();
            self.leavers.extend(guest.filter(|guest| guest.0.thread_pointer != 0));
        }
    }
}

impl Seats {
    /// `first` must outlive every seat's guest.
    pub fn new(first: &mut Guest) -> Option<Arc<Self>> {
        let threads = first.threads()?.clone();
        let (usher, is_closed, biased_seat, list) = Default::default();
        let seats = Arc::new(Self { threads, first: first.core(), usher, is_closed, biased_seat, list });
        if seats.threads.check_process().is_ok() {
            seats.threads.state().ushers = 1;
            seats.threads.give_up_bias(Owner::FIRST_THREAD);
            seats.list().model = Some(seats.guest_like(first));
        }
        Some(seats)
    }

    pub fn threads(&self) -> &Threads {
        &self.threads
    }

    /// The id of the thread that is using the domain's first thread, or zero.
    pub fn usher(&self) -> &AtomicUsize {
        &self.usher[0]
    }

    fn list(&self) -> MutexGuard<'_, List> {
        locked(&self.list)
    }

    fn guest_like(self: &Arc<Self>, model: &Guest) -> Travelling {
        let (role, owner) = (Role::Unseated(Arc::downgrade(self)), Owner::host_thread(Thread::id()));
        Travelling(model.sibling(Member { threads: self.threads.clone(), role, owner }))
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.threads).addr()
    }

    /// The guest and the lock of this thread's seat, if this thread has locked that.
    pub fn locked_here(&self) -> Option<(*mut Core, &AtomicUsize)> {
        let seat = Thread::current().seats().try_borrow().ok()?.get(&self.key()).map(Arc::as_ptr)?;
        // SAFETY: the thread keeps its seat until it ends or the domain is closed, and neither happens while it is locked.
        let seat = Some(unsafe { &*seat }).filter(|seat| loan::holder(seat.holder.load(Relaxed)) == Thread::id())?;
        // SAFETY: it is locked, and this takes only the guest's address.
        let guest = unsafe { &mut *seat.guest.get() }.as_mut()?;
        Some(((&raw mut *guest.0).cast(), &seat.holder))
    }

    /// For a thread that is inside. It gets the bias if no other is, and `has_other_writers` finds nobody else.
    pub fn try_bias(&self, has_other_writers: impl Fn() -> bool) {
        let (id, taken) = (Thread::id(), Thread::current().seats().borrow());
        let is_another_s = |seat: &Arc<Seat>| ![0, id].contains(&loan::holder(seat.holder.load(SeqCst)));
        let has_company = || self.list().seats.iter().any(is_another_s) || has_other_writers();
        if let Some(seat) = taken.get(&self.key())
            && self.threads.try_bias(Owner::host_thread(id), has_company)
        {
            self.biased_seat.store(Arc::as_ptr(seat).cast_mut(), Release);
        }
    }

    /// Like [`enter`](Self::enter), with no atomic instruction. None unless this thread has the bias.
    #[inline(always)]
    pub fn enter_biased(&self) -> Option<(*mut Core, &AtomicUsize)> {
        let thread = Thread::current();
        let (id, seat) = (thread.known_id.get(), self.biased_seat.load(Acquire));
        if id == 0 || !self.threads.is_biased_to(Owner::host_thread(id)) || !thread.is_ready() {
            return None;
        }
        // SAFETY: no other thread has had the bias since this one set the pointer, and it keeps its seat until it ends.
        let seat = unsafe { &*seat };
        if !seat.is_free() || self.threads.check_process().is_err() {
            return None;
        }
        seat.holder.store(id, Relaxed);
        if !self.threads.is_biased_to(Owner::host_thread(id)) {
            seat.holder.store(0, Release);
            return None;
        }
        // SAFETY: it is locked. The thread got the bias in a call of this guest, and only a reset takes that away.
        Some((unsafe { &mut *seat.guest.get() }.as_mut()?.0.core(), &seat.holder))
    }

    /// Locks this thread's seat. Returns its guest, and the word to clear afterwards.
    pub fn enter(self: &Arc<Self>) -> Option<(*mut Core, &AtomicUsize)> {
        let thread = Thread::current();
        // A signal handler may have interrupted any of this.
        if self.threads.check_process().is_err() || thread.admit().is_err_and(|why| !matches!(why, Error::TooDeep)) {
            return None;
        }
        let known = thread.seats().borrow().get(&self.key()).map(Arc::as_ptr);
        // SAFETY: the thread keeps its seat until it ends or the domain is closed, which this borrow and
        // then the seat's lock prevent.
        let seat = unsafe { &*known.or_else(|| self.add_seat(thread))? };
        if !seat.is_free() {
            return None;
        }
        if !self.lock(seat) {
            // A reset that is about to fail as busy has closed the seats too, but only while it has the list.
            let _list = self.list();
            self.lock(seat).then_some(())?;
        }
        let is_biased_here = self.threads.is_biased_to(Owner::host_thread(Thread::id()));
        // SAFETY: it is locked.
        let guest = unsafe { &mut *seat.guest.get() };
        if guest.is_none() {
            *guest = self.list().model.as_ref().map(|model| self.guest_like(&model.0));
        }
        if guest.is_none() || !is_biased_here && self.threads.revoke_bias().is_err() {
            seat.holder.store(0, Release);
            return None;
        }
        Some((guest.as_mut()?.0.core(), &seat.holder))
    }

    fn lock(&self, seat: &Seat) -> bool {
        seat.holder.store(Thread::id(), Relaxed);
        fence(SeqCst);
        let is_closed = self.is_closed.load(Acquire);
        if is_closed {
            seat.holder.store(0, Release);
        }
        !is_closed
    }

    fn add_seat(&self, thread: &Thread) -> Option<*const Seat> {
        let mut list = self.list();
        list.model.as_ref()?;
        list.collect_leavers();
        let (holder, is_abandoned, guest) = Default::default();
        let seat = Arc::new(Seat { threads: self.threads.clone(), holder, is_abandoned, guest });
        list.seats.push(seat.clone());
        drop(list);
        let mut taken = thread.seats().borrow_mut();
        if taken.len().is_power_of_two() {
            taken.retain(|_, seat| Arc::strong_count(seat) > 1);
        }
        Some(Arc::as_ptr(taken.entry(self.key()).or_insert(seat)))
    }

    /// Runs `body` on the first thread with the seats closed, unless a host thread is inside.
    pub fn exclusively<T>(self: &Arc<Self>, body: impl FnOnce() -> T) -> Option<T> {
        struct Reopen<'a>(&'a Arc<Seats>, Vec<Arc<Seat>>, Option<Travelling>);
        impl Drop for Reopen<'_> {
            fn drop(&mut self) {
                let Self(seats, locked, model) = self;
                // SAFETY: no seat can be entered, so nobody is using the first thread.
                let first: &Guest = unsafe { &*seats.first };
                if !model.as_ref().is_some_and(|model| model.0.arbiter.is_sibling_of(&first.arbiter)) {
                    seats.empty(locked);
                }
                seats.list().model = Some(seats.guest_like(first));
                seats.is_closed.store(false, Release);
            }
        }
        let (locked, model) = self.lock_all()?;
        let _reopen = Reopen(self, locked, model);
        Some(body())
    }

    /// Unlocks the seats of threads that have ended in the middle of a call.
    ///
    /// # Safety
    ///
    /// As for [`SharedDomain::abandon`](crate::SharedDomain::abandon).
    pub unsafe fn abandon_ended(&self) {
        if self.threads.check_process().is_err() {
            return;
        }
        // A reset, which has the model out, may be using any seat on the list.
        let mut list = self.list();
        let has_model = list.model.is_some();
        let is_stuck =
            |seat: &mut Arc<Seat>| has_model && seat.is_abandoned.load(SeqCst) && seat.holder.load(Acquire) != 0;
        let stuck: Vec<_> = list.seats.extract_if(.., is_stuck).collect();
        drop(list);
        for seat in stuck {
            // SAFETY: its thread has ended, and no list has it.
            if let Some(mut guest) = unsafe { &mut *seat.guest.get() }.take() {
                guest.0.abandon_calls();
            }
        }
    }

    /// Keeps everyone out for good, unless a host thread is inside.
    pub fn close(&self) -> bool {
        if self.threads.check_process().is_err() {
            return true;
        }
        let Some((locked, _model)) = self.lock_all() else { return false };
        self.empty(&locked);
        self.list().seats.clear();
        true
    }

    fn lock_all(&self) -> Option<(Vec<Arc<Seat>>, Option<Travelling>)> {
        let mut list = self.list();
        list.collect_leavers();
        self.is_closed.store(true, SeqCst);
        // A thread that is seen inside now keeps its bias.
        let is_empty = || list.seats.iter().all(|seat| seat.is_free());
        fence(SeqCst);
        self.threads.give_up_bias(Owner::host_thread(Thread::id()));
        if !(is_empty() && self.threads.revoke_bias().is_ok() && is_empty()) {
            self.is_closed.store(false, Release);
            return None;
        }
        let locked = list.seats.clone();
        // SAFETY: the seats are closed, and each is free.
        let guests = locked.iter().filter_map(|seat| unsafe { &mut *seat.guest.get() }.as_mut());
        guests.chain(&mut list.leavers).for_each(|guest| guest.0.memory.end_every_view());
        Some((locked, list.model.take()))
    }

    fn empty(&self, locked: &[Arc<Seat>]) {
        // SAFETY: the seats are closed, and each is free.
        locked.iter().for_each(|seat| unsafe { *seat.guest.get() = None });
        let _leavers = std::mem::take(&mut self.list().leavers);
    }
}

impl Guest {
    /// Before a call of a module with threads: clears away the threads of hosts that have ended, and gets
    /// this one a thread if it has none.
    #[inline]
    pub(crate) fn find_seat(&mut self) -> Result<(), Error> {
        let Some(Member { threads, role, .. }) = &self.member else { return Ok(()) };
        match role {
            Role::Unseated(seats) => self.tend_seats(seats.upgrade(), true),
            Role::Seated(seats, _) if threads.has_leavers.load(Relaxed) => self.tend_seats(seats.upgrade(), false),
            _ => Ok(()),
        }
    }

    #[cold]
    fn tend_seats(&mut self, seats: Option<Arc<Seats>>, is_unseated: bool) -> Result<(), Error> {
        let seats = seats.ok_or(Error::Closed)?;
        self.refuse_if_stopped()?;
        seats.threads.has_leavers.store(false, SeqCst);
        let mut list = seats.list();
        list.collect_leavers();
        let leavers = std::mem::take(&mut list.leavers);
        drop(list);
        leavers.into_iter().try_for_each(|leaver| leaver.arrive().leave())?;
        if !is_unseated {
            return Ok(());
        }
        let wait = |guest: &mut Guest| {
            let attempt = || seats.usher[0].compare_exchange(0, Thread::id(), Acquire, Relaxed).ok();
            guest.unless_interrupted(waiting::wait(&seats.usher, attempt, supervision::checkpoint))
        };
        struct Unlock<'a>(&'a AtomicUsize);
        impl Drop for Unlock<'_> {
            fn drop(&mut self) {
                self.0.store(0, Release);
            }
        }
        let unlock = self.supervised(wait)?.map(|_| Unlock(&seats.usher[0]));
        if self.has(flag::STOPPED) {
            return Err(self.stop_error());
        }
        let unlock = unlock.ok_or(Error::Busy)?;
        // SAFETY: the usher's lock is ours, and this thread's seat keeps a reset out.
        let first: &mut Guest = unsafe { &mut *seats.first };
        let (birth, handle) = first.usher()?;
        drop(unlock);
        self.sit_down(&birth, handle)
    }
}
