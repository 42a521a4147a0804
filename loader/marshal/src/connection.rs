//! What lasts from one call to the next. A reset of either side ends it.
//!
//! No lock here is held while a domain runs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::cancellation::HashMap;
use sfi_os::sync::{Mutex, locked};

/// Of each of a connection's tables, which take the host's memory.
const MOST_ENTRIES: usize = 1 << 18;

/// Stands for a domain from one reset to the next.
type Tenant = Weak<State>;

/// A domain's, from one reset to the next.
#[derive(Default)]
pub struct State {
    /// Blocks for a [`Scratch`](super::Scratch).
    spares: Mutex<Vec<u64>>,
    /// One more, or zero. Most calls need only this one, and so take no lock.
    first_spare: AtomicU64,
    callees: Mutex<Vec<(Tenant, Arc<Mutex<Connection>>)>>,
    /// It counts for all callees, so that a token never comes to mean something else.
    tokens: Arc<AtomicU64>,
}

impl State {
    pub fn take_spare(&self) -> Option<u64> {
        Some(self.first_spare.swap(0, Acquire)).filter(|&block| block != 0).or_else(|| locked(&self.spares).pop())
    }

    pub fn keep_spare(&self, block: u64) {
        if self.first_spare.compare_exchange(0, block, Release, Relaxed).is_err() {
            locked(&self.spares).push(block);
        }
    }

    #[inline]
    pub fn of(guest: &Guest) -> &Self {
        guest.marshalling_state::<Arc<Self>>()
    }
}

/// What one caller has of one callee.
#[derive(Default)]
pub struct Connection {
    tokens: Arc<AtomicU64>,
    /// By token, each handle's kind and its address in the callee.
    handles: HashMap<u64, (String, u64)>,
    issued: HashMap<(String, u64), u64>,
    /// By a struct's name and its address in the caller, the block that holds its twin.
    pub twins: HashMap<(String, u64), u64>,
    /// By a result's address in the callee, the address and size of the block that holds its copy.
    pub results: HashMap<u64, (u64, usize)>,
}

impl Connection {
    pub fn between(caller: &Guest, callee: &Guest) -> Arc<Mutex<Self>> {
        let (state, callee_state) = (State::of(caller), callee.marshalling_state::<Arc<State>>());
        let mut callees = locked(&state.callees);
        if let Some((_, found)) = callees.iter().find(|(each, _)| each.as_ptr() == Arc::as_ptr(callee_state)) {
            return found.clone();
        }
        callees.retain(|(each, _)| each.strong_count() > 0);
        let made = Arc::new(Mutex::new(Self { tokens: state.tokens.clone(), ..Self::default() }));
        callees.push((Arc::downgrade(callee_state), made.clone()));
        made
    }

    pub fn require_room(&self) -> Result<(), Error> {
        if self.handles.len().max(self.twins.len()).max(self.results.len()) < MOST_ENTRIES {
            return Ok(());
        }
        Err(Error::Invalid(format!("the caller already has {MOST_ENTRIES} handles, twins or results of the callee's")))
    }

    /// What the caller holds in place of the callee's pointer. Following it faults.
    pub fn token(&mut self, kind: &str, address: u64) -> Result<u64, Error> {
        let handle = (kind.to_owned(), address);
        if let Some(&token) = self.issued.get(&handle) {
            return Ok(token);
        }
        self.require_room()?;
        let token = (self.tokens.fetch_add(1, Relaxed) + 1).rotate_left(32);
        self.handles.insert(token, handle.clone());
        self.issued.insert(handle, token);
        Ok(token)
    }

    pub fn handle(&self, kind: &str, token: u64) -> Result<u64, Error> {
        let found = self.handles.get(&token).filter(|(known, _)| known == kind);
        let wrong = || Error::Invalid(format!("{token:#x} is not a live handle of this type from this callee"));
        found.map(|&(_, address)| address).ok_or_else(wrong)
    }

    pub fn end_handle(&mut self, token: u64) {
        if let Some(handle) = self.handles.remove(&token) {
            self.issued.remove(&handle);
        }
    }
}
