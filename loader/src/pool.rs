//! One domain for each module and origin, up to a limit.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::OnceBox;
use sfi_core::host::thread::Thread;
use sfi_core::host::{supervision, waiting};
use sfi_guest::{Module, SharedDomain};
use sfi_module::Error;
use sfi_os::sync::cancellation::HashMap;
use sfi_os::sync::{Mutex, MutexGuard, fork, locked};
use sfi_os::watchdog::Holders;

use crate::config::Config;
use crate::domain::Domain;

/// Keeps a domain for each key: a module, and any bytes that say whose data it handles.
///
/// At the limit, a new key takes the place of the one that has been idle longest. If that has the
/// same module and configuration its domain is reset and used again, with the rebinding, wrappers,
/// regions and canceller of its last tenant undone. Otherwise it is closed.
///
/// In the child of a fork, the leases that other threads took no longer count. A key gets a new domain
/// there if its own cannot be used.
#[derive(Clone)]
pub struct Pool {
    limit: usize,
    is_exclusive: bool,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    module: u64,
    origin: Vec<u8>,
    /// Tells apart the domains that an exclusive pool has for one module and origin. Otherwise it is zero.
    number: usize,
}

impl Key {
    fn first(module: &Module, origin: &[u8]) -> Self {
        Self { module: module.loaded().id(), origin: origin.into(), number: 0 }
    }
}

/// No [`Tenancy`] may be dropped while this is locked, as that runs the host's destructors.
#[derive(Default)]
struct State {
    places: HashMap<Key, Place>,
    /// The keys with no lease, by when their last one ended.
    idle: BTreeMap<u64, Key>,
    clock: u64,
    /// No key has had a higher `number`.
    highest_number: usize,
    /// The generation of forks that the threads named here belong to.
    generation: u64,
}

#[derive(Default)]
struct Place {
    tenancy: Option<Tenancy>,
    /// What was evicted to make room. It is used again or closed before the key gets a domain.
    predecessor: Option<Tenancy>,
    /// The thread that is making or resetting the domain, so that other keys need not wait.
    preparer: Arc<Holders>,
    /// The thread that took each lease, by when it did.
    leases: BTreeMap<u64, usize>,
    /// Its key in `idle`, while it has no lease.
    idle_since: u64,
}

/// One key's use of a domain.
#[derive(Clone)]
struct Tenancy {
    domain: Arc<SharedDomain>,
    /// The stamp of the `Config` that it was made from, if the pool saw it.
    stamp: Option<u64>,
    shared: Arc<SharedByLeases>,
    /// Whether a fork cancelled a lease of it, which may have been handed to the thread that forked.
    may_be_in_use: bool,
}

/// What lasts until a tenancy has left its place and its last lease has ended.
#[derive(Default)]
struct SharedByLeases {
    attachment: OnceBox<Arc<dyn Any + Send + Sync>>,
    /// The domain, if it left its place while leased. Only closing frees one that is in a cycle of links.
    to_close: OnceBox<Arc<SharedDomain>>,
}

impl Drop for SharedByLeases {
    fn drop(&mut self) {
        if let Some(domain) = self.to_close.get() {
            let _ = domain.discard();
        }
    }
}

/// The use of a pool's domain, which is not evicted meanwhile. Keep no clone of the `Arc` any longer.
pub struct Lease {
    // It goes before the claim, so that the next tenant finds nobody else holding the domain.
    tenancy: Tenancy,
    _claim: Claim,
}

/// Keeps a key's place from being evicted.
struct Claim {
    pool: Pool,
    key: Key,
    time: u64,
}

/// The right to make or reset a key's domain.
struct Preparing<'a>(&'a Holders);

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self { limit, is_exclusive: false, state: Arc::default() }
    }

    /// A pool whose leases never share a domain, for a host that serves one key from many threads.
    ///
    /// A key gets another domain when all of its own are leased. Each counts against the limit.
    pub fn exclusive(limit: usize) -> Self {
        Self { is_exclusive: true, ..Self::new(limit) }
    }

    /// The key's domain, as it was left, or reset if it had stopped. `config` is for a key that has none.
    ///
    /// If another lease still has the domain that stopped, that lease keeps it and the key gets a new one.
    pub fn get(&self, module: &Module, origin: &[u8], config: &Config) -> Result<Lease, Error> {
        let make = || Ok(Arc::new(SharedDomain::new(Domain::new(module, config)?)));
        self.lease(Key::first(module, origin), Some(config.stamp), make)
    }

    /// Like [`get`](Self::get), for a host that makes the domains. It must make all of one module's alike.
    pub fn get_with(
        &self,
        module: &Module,
        origin: &[u8],
        make: impl FnOnce() -> Result<Arc<SharedDomain>, Error>,
    ) -> Result<Lease, Error> {
        self.lease(Key::first(module, origin), None, make)
    }

    /// Closes the key's domains that have no lease, and says whether there were any.
    pub fn evict(&self, module: &Module, origin: &[u8]) -> bool {
        let evicted = self.state().take_all_idle(&Key::first(module, origin));
        let found = !evicted.is_empty();
        evicted.into_iter().for_each(Tenancy::end);
        found
    }

    /// How many domains count against the limit.
    pub fn len(&self) -> usize {
        self.state().places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = locked(&self.state);
        if state.generation != fork::generation() {
            state.forget_lost_threads();
        }
        state
    }

    fn lease(
        &self,
        mut key: Key,
        stamp: Option<u64>,
        make: impl FnOnce() -> Result<Arc<SharedDomain>, Error>,
    ) -> Result<Lease, Error> {
        let mut state = self.state();
        if self.is_exclusive {
            state.skip_leased(&mut key);
        }
        let (time, preparer) = state.claim(&key, self.limit)?;
        drop(state);
        let claim = Claim { pool: self.clone(), key, time };
        let _preparing = Preparing::start(&preparer)?;
        let (own, predecessor) = claim.with_place(|place| (place.tenancy.clone(), place.predecessor.take()));
        if let Some(tenancy) = own {
            // A reset would leave another lease's pointers leading to fresh memory, so that lease keeps the stopped domain.
            let is_leased = tenancy.is_leased();
            let is_usable = if is_leased { !tenancy.domain.has_stopped() } else { tenancy.revive() };
            if is_usable {
                return Ok(Lease { tenancy, _claim: claim });
            }
            let _in_place = claim.with_place(|place| place.tenancy.take());
            if !is_leased {
                tenancy.end();
            } else if !tenancy.may_be_in_use {
                tenancy.shared.to_close.get_or_init(|| Box::new(tenancy.domain.clone()));
            }
        }
        let domain = predecessor.and_then(|old| old.hand_over(claim.key.module, stamp)).map_or_else(make, Ok)?;
        let tenancy = Tenancy { domain, stamp, shared: Arc::default(), may_be_in_use: false };
        claim.with_place(|place| place.tenancy = Some(tenancy.clone()));
        Ok(Lease { tenancy, _claim: claim })
    }
}

impl<'a> Preparing<'a> {
    /// A module's start-up may call a host function that asks for the same key, which is an error.
    fn start(preparer: &'a Holders) -> Result<Self, Error> {
        let attempt = || preparer[0].compare_exchange(0, Thread::id(), Acquire, Relaxed).ok();
        if attempt().is_none() {
            waiting::wait(preparer, attempt, supervision::check_limits).map_err(|_| Error::Busy)?;
        }
        Ok(Self(preparer))
    }
}

impl Drop for Preparing<'_> {
    fn drop(&mut self) {
        self.0[0].store(0, Release);
    }
}

impl Tenancy {
    /// For a clone of the one in its key's place. Only leases have any others.
    fn is_leased(&self) -> bool {
        Arc::strong_count(&self.shared) > 2
    }

    /// Resets the domain if it has stopped, and says whether it can be used.
    fn revive(&self) -> bool {
        !self.domain.is_lost() && matches!(self.domain.reset_if_stopped(), Ok(()) | Err(Error::Busy))
    }

    /// The domain as new for another key, or none if it had to be closed.
    fn hand_over(mut self, module: u64, stamp: Option<u64>) -> Option<Arc<SharedDomain>> {
        // Whoever still holds the domain, such as a link, must not reach its next tenant.
        let is_reusable = (self.domain.module().loaded().id(), self.stamp) == (module, stamp)
            && Arc::get_mut(&mut self.domain).is_some();
        if is_reusable && self.domain.renew().is_ok() {
            return Some(self.domain);
        }
        self.end();
        None
    }

    /// If someone is inside without a lease, the domain lasts until they let go of it.
    fn end(self) {
        if !self.may_be_in_use {
            let _ = self.domain.discard();
        }
    }
}

impl State {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Moves to the lowest number with no lease, so that a few domains do most of the work and stay in the caches.
    fn skip_leased(&mut self, key: &mut Key) {
        while self.places.get(key).is_some_and(|place| !place.leases.is_empty()) {
            key.number += 1;
        }
        self.highest_number = self.highest_number.max(key.number);
    }

    /// Records a lease. Returns its time, and the lock for preparing its domain.
    fn claim(&mut self, key: &Key, limit: usize) -> Result<(u64, Arc<Holders>), Error> {
        let mut predecessor = None;
        if !self.places.contains_key(key) && self.places.len() >= limit {
            let oldest = self.idle.values().next().ok_or(Error::PoolFull(limit))?.clone();
            predecessor = self.take_idle(&oldest);
        }
        let time = self.tick();
        let place = self.places.entry(key.clone()).or_insert_with(|| Place { predecessor, ..Place::default() });
        place.leases.insert(time, Thread::id());
        self.idle.remove(&place.idle_since);
        Ok((time, place.preparer.clone()))
    }

    /// Ends the lease that was taken at `time`, unless a fork has.
    fn release(&mut self, key: &Key, time: u64) {
        let now = self.tick();
        let Some(place) = self.places.get_mut(key) else { return };
        if place.leases.remove(&time).is_none() || !place.leases.is_empty() {
            return;
        }
        if place.tenancy.is_none() && place.predecessor.is_none() {
            // Its domain could not be made.
            self.places.remove(key);
        } else {
            place.idle_since = now;
            self.idle.insert(now, key.clone());
        }
    }

    fn take_idle(&mut self, key: &Key) -> Option<Tenancy> {
        self.idle.remove(&self.places.get(key)?.idle_since)?;
        self.places.remove(key).and_then(|place| place.tenancy.or(place.predecessor))
    }

    fn take_all_idle(&mut self, key: &Key) -> Vec<Tenancy> {
        (0..=self.highest_number).filter_map(|number| self.take_idle(&Key { number, ..key.clone() })).collect()
    }

    #[cold]
    fn forget_lost_threads(&mut self) {
        let survivor = fork::survivor_since(std::mem::replace(&mut self.generation, fork::generation()));
        let mut lost_leases = Vec::new();
        for (key, place) in &mut self.places {
            if Some(place.preparer[0].load(Relaxed)) != survivor {
                place.preparer[0].store(0, Relaxed);
            }
            for (&time, _) in place.leases.iter().filter(|&(_, &thread)| Some(thread) != survivor) {
                place.tenancy.iter_mut().for_each(|tenancy| tenancy.may_be_in_use = true);
                lost_leases.push((time, key.clone()));
            }
        }
        lost_leases.sort_by_key(|&(time, _)| time);
        lost_leases.iter().for_each(|(time, key)| self.release(key, *time));
    }
}

impl Claim {
    /// Only for the thread that took it.
    fn with_place<T>(&self, body: impl FnOnce(&mut Place) -> T) -> T {
        body(self.pool.state().places.get_mut(&self.key).expect("a claimed place is not evicted"))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.pool.state().release(&self.key, self.time);
    }
}

impl Lease {
    /// A value of the host's that lasts for as long as the key keeps this domain. The first lease to ask makes it.
    pub fn attachment(&self, make: impl FnOnce() -> Arc<dyn Any + Send + Sync>) -> &Arc<dyn Any + Send + Sync> {
        self.tenancy.shared.attachment.get_or_init(|| Box::new(make()))
    }
}

impl Deref for Lease {
    type Target = Arc<SharedDomain>;

    fn deref(&self) -> &Arc<SharedDomain> {
        &self.tenancy.domain
    }
}
