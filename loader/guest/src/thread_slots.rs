//! An `Instance` for each host thread that enters a `SharedDomain` with threads.
//!
//! Entering locks only the thread's own *slot*. A reset closes them all. The domain's first thread serves
//! no host: it stays free to get each new slot its stack and thread-local storage.
//!
//! Only a slot's own thread writes its lock. It does so and then reads `is_closed`, and a reset does the opposite. The
//! thread that has the [bias](sfi_core::threads::bias) skips the fence between the two, and a reset revokes that first.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};

use sfi_core::context::{Context, Flags};
use sfi_core::host::checkpoint::checkpoint;
use sfi_core::host::thread::{Resource, Thread};
use sfi_core::host::waiting;
use sfi_core::instance::{HostThreads, IdleInstance, Instance, Member, Role};
use sfi_core::threads::bias::Owner;
use sfi_core::threads::group::ThreadGroup;
use sfi_module::Error;
use sfi_os::after_fork::{self, AfterFork};
use sfi_os::lock;
use sfi_os::sync::{Finally, Mutex, MutexGuard, locked};
use sfi_os::watchdog::{Holders, Watch};

pub struct ThreadSlots {
    threads: Arc<ThreadGroup>,
    first: *mut Context,
    /// The lock on `first`, which only a thread with a locked slot takes.
    first_lock: Holders,
    is_closed: AtomicBool,
    /// That of the last thread to have got the bias, which set this before it left.
    biased_slot: AtomicPtr<ThreadSlot>,
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    slots: Vec<Arc<ThreadSlot>>,
    /// What new instances are made from. None while the domain is being reset, and once it is closed.
    model: Option<IdleInstance>,
    /// Those of host threads that have ended.
    exited: Vec<IdleInstance>,
    /// The id of the last thread to have closed the slots.
    closer: usize,
}

pub struct ThreadSlot {
    threads: Arc<ThreadGroup>,
    /// The id of its host thread.
    owner: usize,
    holder: AtomicUsize,
    is_abandoned: AtomicBool,
    instance: UnsafeCell<Option<IdleInstance>>,
}

// SAFETY: `first` is used only under `first_lock`, and `instance` only under `holder`.
unsafe impl Send for ThreadSlots {}
// SAFETY: `first` is used only under `first_lock`, and the list only under its mutex.
unsafe impl Sync for ThreadSlots {}
// SAFETY: its instance is used only by the thread that holds it, or by a reset that has closed the slots.
unsafe impl Sync for ThreadSlot {}

impl ThreadSlot {
    fn is_free(&self) -> bool {
        self.holder.load(SeqCst) == 0
    }
}

impl Resource for ThreadSlot {
    /// It runs no code of the module: the domain's next call does that.
    fn on_thread_exit(&self) {
        // The bias must not outlive the slot.
        self.threads.bias.give_up(Owner::host_thread(self.owner));
        self.is_abandoned.store(true, SeqCst);
        self.threads.has_exited.store(true, SeqCst);
    }
}

impl List {
    /// The instances that were never attached go at once.
    fn collect_exited(&mut self) {
        let is_attached =
            |idle: &IdleInstance| matches!(idle.0.thread().member, Some(Member { role: Role::Parked(_), .. }));
        for slot in self.slots.extract_if(.., |slot| slot.is_abandoned.load(SeqCst) && slot.is_free()) {
            // SAFETY: its thread has ended, and the list no longer has it.
            let instance = unsafe { &mut *slot.instance.get() }.take();
            self.exited.extend(instance.filter(is_attached));
        }
    }
}

impl ThreadSlots {
    /// `first` must outlive every slot's instance.
    pub fn new(first: &mut Instance) -> Option<Arc<Self>> {
        let threads = first.threads()?.clone();
        let (first_lock, is_closed, biased_slot, list) = Default::default();
        let slots = after_fork::register(Self {
            threads,
            first: first.context_pointer(),
            first_lock,
            is_closed,
            biased_slot,
            list,
        });
        if slots.threads.check_process().is_ok() {
            slots.threads.reserve_first_thread();
            slots.list().model = Some(slots.instance_like(first));
        }
        Some(slots)
    }

    pub fn threads(&self) -> &ThreadGroup {
        &self.threads
    }

    /// The id of the thread that is using the domain's first thread, or zero.
    pub fn first_lock(&self) -> &AtomicUsize {
        &self.first_lock[0]
    }

    fn list(&self) -> MutexGuard<'_, List> {
        locked(&self.list)
    }

    fn instance_like(self: &Arc<Self>, model: &Instance) -> IdleInstance {
        let (owner, slots) = (Owner::host_thread(Thread::id()), Arc::<Self>::downgrade(self));
        IdleInstance(model.sibling(Member {
            threads: self.threads.clone(),
            role: Role::Unattached,
            owner,
            slots: Some(slots),
        }))
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.threads).addr()
    }

    /// None in a signal handler that has interrupted a change to the thread's list.
    fn own_slot(&self) -> Option<*const ThreadSlot> {
        let resources = Thread::current().resources().try_borrow().ok()?;
        let resource: &dyn Any = &**resources.get(&self.key())?;
        resource.downcast_ref().map(ptr::from_ref)
    }

    /// The instance and the lock of this thread's slot, if this thread has locked that.
    pub fn locked_here(&self) -> Option<(*mut Context, &AtomicUsize)> {
        let slot = self.own_slot()?;
        // SAFETY: the thread keeps its slot until it ends or the domain is closed, and neither happens while it is locked.
        let slot = Some(unsafe { &*slot }).filter(|slot| lock::holder(slot.holder.load(Relaxed)) == Thread::id())?;
        // SAFETY: it is locked, and this takes only the instance's address.
        let instance = unsafe { &mut *slot.instance.get() }.as_mut()?;
        Some(((&raw mut *instance.0).cast(), &slot.holder))
    }

    /// Like [`enter`](Self::enter), with no atomic instruction. None unless this thread has the bias.
    #[inline(always)]
    pub fn enter_biased(&self) -> Option<(*mut Context, &AtomicUsize)> {
        let thread = Thread::current();
        let (id, slot) = (thread.gates.known_id.get(), self.biased_slot.load(Acquire));
        if id == 0 || !self.threads.bias.is_held_by(Owner::host_thread(id)) || !thread.is_ready() {
            return None;
        }
        // SAFETY: no other thread has had the bias since this one set the pointer, and it loses the bias before its slot.
        let slot = unsafe { &*slot };
        if !slot.is_free() || self.threads.check_process().is_err() {
            return None;
        }
        slot.holder.store(id, Relaxed);
        if !self.threads.bias.is_held_by(Owner::host_thread(id)) {
            slot.holder.store(0, Release);
            return None;
        }
        // SAFETY: this thread holds the slot. The thread got the bias in a call of this instance, and only a reset takes that away.
        Some((unsafe { &mut *slot.instance.get() }.as_mut()?.0.context_pointer(), &slot.holder))
    }

    /// Locks this thread's slot. Returns its instance, and the word to clear afterwards.
    pub fn enter(self: &Arc<Self>) -> Option<(*mut Context, &AtomicUsize)> {
        let thread = Thread::current();
        // A signal handler may have interrupted any of this.
        if self.threads.check_process().is_err() || thread.admit().is_err_and(|why| !matches!(why, Error::TooDeep)) {
            return None;
        }
        // SAFETY: the thread keeps its slot until it ends or the domain is closed, which this borrow and
        // then the slot's lock prevent.
        let slot = unsafe { &*self.own_slot().or_else(|| self.add_slot(thread))? };
        if !slot.is_free() {
            return None;
        }
        if !self.lock(slot) {
            // A reset that is about to fail as busy has closed the slots too, but only while it has the list.
            let _list = self.list();
            self.lock(slot).then_some(())?;
        }
        let is_biased_here = self.threads.bias.is_held_by(Owner::host_thread(Thread::id()));
        // SAFETY: this thread holds the slot, and no reset has closed it.
        let instance = unsafe { &mut *slot.instance.get() };
        if instance.is_none() {
            *instance = self.list().model.as_ref().map(|model| self.instance_like(&model.0));
        }
        if instance.is_none() || !is_biased_here && self.threads.revoke_bias().is_err() {
            slot.holder.store(0, Release);
            return None;
        }
        Some((instance.as_mut()?.0.context_pointer(), &slot.holder))
    }

    fn lock(&self, slot: &ThreadSlot) -> bool {
        slot.holder.store(Thread::id(), Relaxed);
        fence(SeqCst);
        let is_closed = self.is_closed.load(Acquire);
        if is_closed {
            slot.holder.store(0, Release);
        }
        !is_closed
    }

    fn add_slot(&self, thread: &Thread) -> Option<*const ThreadSlot> {
        let mut list = self.list();
        list.model.as_ref()?;
        list.collect_exited();
        let (holder, is_abandoned, instance) = Default::default();
        let slot =
            Arc::new(ThreadSlot { threads: self.threads.clone(), owner: Thread::id(), holder, is_abandoned, instance });
        list.slots.push(slot.clone());
        drop(list);
        let mut taken = thread.resources().borrow_mut();
        if taken.len().is_power_of_two() {
            taken.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        taken.insert(self.key(), slot.clone());
        Some(Arc::as_ptr(&slot))
    }

    /// Runs `body` on the first thread with the slots closed, unless a host thread is inside.
    pub fn exclusively<T>(self: &Arc<Self>, body: impl FnOnce() -> T) -> Option<T> {
        struct Reopen<'a>(&'a Arc<ThreadSlots>, Vec<Arc<ThreadSlot>>, Option<IdleInstance>);
        impl Drop for Reopen<'_> {
            fn drop(&mut self) {
                let Self(slots, locked, model) = self;
                // SAFETY: no slot can be entered, so nobody is using the first thread.
                let first = unsafe { Instance::at(slots.first) };
                if !model.as_ref().is_some_and(|model| Arc::ptr_eq(&model.0.thread().tenancy, &first.thread().tenancy))
                {
                    slots.empty(locked);
                }
                slots.list().model = Some(slots.instance_like(first));
                slots.is_closed.store(false, Release);
            }
        }
        let (locked, model) = self.lock_all()?;
        let _reopen = Reopen(self, locked, model);
        Some(body())
    }

    /// Unlocks the slots of threads that have ended in the middle of a call.
    ///
    /// # Safety
    ///
    /// As for `SharedDomain::abandon`.
    pub unsafe fn abandon_ended(&self) {
        if self.threads.check_process().is_err() {
            return;
        }
        // A reset, which has the model out, may be using any slot on the list.
        let mut list = self.list();
        let has_model = list.model.is_some();
        let is_stuck =
            |slot: &mut Arc<ThreadSlot>| has_model && slot.is_abandoned.load(SeqCst) && slot.holder.load(Acquire) != 0;
        let stuck: Vec<_> = list.slots.extract_if(.., is_stuck).collect();
        drop(list);
        for slot in stuck {
            // SAFETY: its thread has ended, and no list has it.
            if let Some(mut instance) = unsafe { &mut *slot.instance.get() }.take() {
                instance.0.abandon_calls();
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
        self.list().slots.clear();
        true
    }

    fn lock_all(&self) -> Option<(Vec<Arc<ThreadSlot>>, Option<IdleInstance>)> {
        let mut list = self.list();
        list.collect_exited();
        self.is_closed.store(true, SeqCst);
        list.closer = Thread::id();
        // A thread that is seen inside now keeps its bias.
        let is_empty = || list.slots.iter().all(|slot| slot.is_free());
        fence(SeqCst);
        self.threads.bias.give_up(Owner::host_thread(Thread::id()));
        if !(is_empty() && self.threads.revoke_bias().is_ok() && is_empty()) {
            self.is_closed.store(false, Release);
            return None;
        }
        let locked = list.slots.clone();
        // SAFETY: the slots are closed, and each is free.
        let instances = locked.iter().filter_map(|slot| unsafe { &mut *slot.instance.get() }.as_mut());
        instances.chain(&mut list.exited).for_each(|instance| instance.0.memory_mut().end_every_view());
        Some((locked, list.model.take()))
    }

    fn empty(&self, locked: &[Arc<ThreadSlot>]) {
        // SAFETY: the slots are closed, and each is free.
        locked.iter().for_each(|slot| unsafe { *slot.instance.get() = None });
        let _exited = std::mem::take(&mut self.list().exited);
    }
}

impl AfterFork for ThreadSlots {
    /// To the module, the host threads that were outside have ended.
    fn in_child(&self, survivor: &Watch) {
        let (list, survivor) = (self.list(), survivor.id.load(Relaxed));
        let lost = || list.slots.iter().filter(|slot| slot.owner != survivor);
        if self.is_closed.load(Relaxed) && list.closer != survivor || !lost().all(|slot| slot.is_free()) {
            self.threads.refuse_process();
        } else {
            lost().for_each(|slot| slot.on_thread_exit());
        }
    }
}

impl HostThreads for ThreadSlots {
    fn try_bias(&self, has_other_writers: &dyn Fn() -> bool) {
        let id = Thread::id();
        let is_another_s = |slot: &Arc<ThreadSlot>| ![0, id].contains(&lock::holder(slot.holder.load(SeqCst)));
        let has_company = || self.list().slots.iter().any(is_another_s) || has_other_writers();
        if let Some(slot) = self.own_slot()
            && self.threads.bias.try_take(Owner::host_thread(id), has_company)
        {
            self.biased_slot.store(slot.cast_mut(), Release);
        }
    }

    fn prepare_call(&self, instance: &mut Instance) -> Result<(), Error> {
        instance.refuse_if_stopped()?;
        self.threads.has_exited.store(false, SeqCst);
        let mut list = self.list();
        list.collect_exited();
        let exited = std::mem::take(&mut list.exited);
        drop(list);
        // The module's code runs on those threads and the first, but in this call's time.
        let deadline = instance.context().calls.deadline;
        for mut other in exited.into_iter().map(IdleInstance::into_instance) {
            other.set_deadline(deadline);
            other.leave()?;
        }
        if !matches!(instance.thread().member, Some(Member { role: Role::Unattached, .. })) {
            return Ok(());
        }
        let wait = |instance: &mut Instance| {
            let attempt = || self.first_lock[0].compare_exchange(0, Thread::id(), Acquire, Relaxed).ok();
            instance.unless_interrupted(waiting::wait(&self.first_lock, attempt, checkpoint))
        };
        let unlock = instance.supervised(wait)?.map(|_| Finally(|| self.first_lock[0].store(0, Release)));
        if instance.has(Flags::STOPPED) {
            return Err(instance.stop_error());
        }
        let unlock = unlock.ok_or(Error::Busy)?;
        // SAFETY: the first thread's lock is ours, and this thread's slot keeps a reset out.
        let first = unsafe { Instance::at(self.first) };
        first.set_deadline(deadline);
        let (new, handle) = first.spawn_for_host()?;
        drop(unlock);
        instance.attach(&new, handle)
    }
}
