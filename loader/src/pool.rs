//! One domain for each module and origin, up to a limit.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::host::supervision;
use crate::host::thread::Thread;
use crate::host::waiting::{self, Holders};
use crate::mutex::locked;
use crate::{Config, Domain, Error, Module, SharedDomain};

/// Keeps a domain for each key: a module, and any bytes that say whose data it handles.
///
/// At the limit, a new key takes the place of the one that has been idle longest. If that has the
/// same module and configuration its domain is reset and used again, with the rebinding, wrappers,
/// regions and canceller of its last tenant undone. Otherwise it is closed.
#[derive(Clone)]
pub struct Pool {
    limit: usize,
    state: Arc<Mutex<State>>,
}

type Key = (u64, Vec<u8>);

#[derive(Default)]
struct State {
    places: HashMap<Key, Arc<Place>>,
    /// The keys with no lease, by when their last one ended.
    idle: BTreeMap<u64, Key>,
    /// For each key, its number of leases and its place in `idle`.
    uses: HashMap<Key, (usize, u64)>,
    clock: u64,
}

/// Locked while its domain is made or reset, so that other keys need not wait.
#[derive(Default)]
struct Place {
    tenancy: Mutex<Option<Tenancy>>,
    holders: Holders,
}

/// A locked [`Place`].
struct Occupied<'a>(MutexGuard<'a, Option<Tenancy>>, &'a Holders);

struct Tenancy {
    domain: Arc<SharedDomain>,
    /// The stamp of the `Config` that it was made from, if the pool saw it.
    stamp: Option<u64>,
}

/// The use of a pool's domain, which is not evicted meanwhile. Keep no clone of the `Arc` any longer.
pub struct Lease {
    // It goes before the claim, so that the next tenant finds nobody else holding the domain.
    domain: Arc<SharedDomain>,
    _claim: Claim,
}

struct Claim {
    state: Arc<Mutex<State>>,
    key: Key,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Arc::default() }
    }

    /// The key's domain, as it was left, or reset if it had stopped. `config` is for a key that has none.
    pub fn get(&self, module: &Module, origin: &[u8], config: &Config) -> Result<Lease, Error> {
        let make = || Ok(Arc::new(SharedDomain::new(Domain::new(module, config)?)));
        self.lease((module.0.id, origin.into()), Some(config.stamp), make)
    }

    /// Like [`get`](Self::get), for a host that makes the domains. It must make all of one module's alike.
    pub fn get_with(
        &self,
        module: &Module,
        origin: &[u8],
        make: impl FnOnce() -> Result<Arc<SharedDomain>, Error>,
    ) -> Result<Lease, Error> {
        self.lease((module.0.id, origin.into()), None, make)
    }

    /// Closes the key's domain, and says whether it had one with no lease.
    pub fn evict(&self, module: &Module, origin: &[u8]) -> bool {
        let place = locked(&self.state).take_idle(&(module.0.id, origin.into()));
        place.and_then(|place| locked(&place.tenancy).take()).map(Tenancy::end).is_some()
    }

    /// How many keys have a domain.
    pub fn len(&self) -> usize {
        locked(&self.state).places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn lease(
        &self,
        key: Key,
        stamp: Option<u64>,
        make: impl FnOnce() -> Result<Arc<SharedDomain>, Error>,
    ) -> Result<Lease, Error> {
        let (place, evicted) = locked(&self.state).claim(&key, self.limit)?;
        let claim = Claim { state: self.state.clone(), key };
        let mut evicted = evicted.and_then(|evicted| locked(&evicted.tenancy).take());
        let mut place = place.occupy().inspect_err(|_| _ = evicted.take().map(Tenancy::end))?;
        if let Some(mut old) = evicted {
            // Whoever still holds the domain, such as a link, must not reach its next tenant.
            let is_reusable = place.is_none()
                && (old.domain.module().0.id, old.stamp) == (claim.key.0, stamp)
                && Arc::get_mut(&mut old.domain).is_some();
            if is_reusable && old.domain.renew().is_ok() { *place = Some(old) } else { old.end() }
        }
        if let Some(tenancy) = place.take() {
            match tenancy.domain.reset_if_stopped() {
                Ok(()) | Err(Error::Busy) => *place = Some(tenancy),
                Err(_) => tenancy.end(),
            }
        }
        let domain = match &*place {
            Some(tenancy) => tenancy.domain.clone(),
            None => place.insert(Tenancy { domain: make()?, stamp }).domain.clone(),
        };
        drop(place);
        Ok(Lease { domain, _claim: claim })
    }
}

impl Place {
    /// A module's start-up runs under this lock, and may call a host function that wants it.
    fn occupy(&self) -> Result<Occupied<'_>, Error> {
        let attempt = || self.holders[0].compare_exchange(0, Thread::id(), Relaxed, Relaxed).ok();
        if attempt().is_none() {
            waiting::wait(&self.holders, attempt, supervision::limits).map_err(|_| Error::Busy)?;
        }
        Ok(Occupied(locked(&self.tenancy), &self.holders))
    }
}

impl Drop for Occupied<'_> {
    fn drop(&mut self) {
        self.1[0].store(0, Relaxed);
    }
}

impl Deref for Occupied<'_> {
    type Target = Option<Tenancy>;

    fn deref(&self) -> &Option<Tenancy> {
        &self.0
    }
}

impl DerefMut for Occupied<'_> {
    fn deref_mut(&mut self) -> &mut Option<Tenancy> {
        &mut self.0
    }
}

impl Tenancy {
    /// If someone is inside without a lease, the domain lasts until they let go of it.
    fn end(self) {
        let _ = self.domain.close();
    }
}

impl State {
    /// The key's place, and the one that had to go.
    fn claim(&mut self, key: &Key, limit: usize) -> Result<(Arc<Place>, Option<Arc<Place>>), Error> {
        let mut evicted = None;
        if !self.places.contains_key(key) && self.places.len() >= limit {
            let oldest = self.idle.values().next().ok_or(Error::PoolFull(limit))?.clone();
            evicted = self.take_idle(&oldest);
        }
        let (leases, since) = self.uses.entry(key.clone()).or_default();
        *leases += 1;
        self.idle.remove(since);
        Ok((self.places.entry(key.clone()).or_default().clone(), evicted))
    }

    fn take_idle(&mut self, key: &Key) -> Option<Arc<Place>> {
        self.idle.remove(&self.uses.get(key)?.1)?;
        self.uses.remove(key);
        self.places.remove(key)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let state = &mut *locked(&self.state);
        let Some((leases, since)) = state.uses.get_mut(&self.key) else { return };
        *leases -= 1;
        if *leases == 0 {
            state.clock += 1;
            *since = state.clock;
            state.idle.insert(state.clock, self.key.clone());
            // Its domain could not be made.
            if locked(&state.places[&self.key].tenancy).is_none() {
                state.take_idle(&self.key);
            }
        }
    }
}

impl Deref for Lease {
    type Target = Arc<SharedDomain>;

    fn deref(&self) -> &Arc<SharedDomain> {
        &self.domain
    }
}
