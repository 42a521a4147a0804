//! Which domain serves a call.
//!
//! An object lives in the *home* where it was made, as do those that are made from it. If the library's objects are
//! independent, a call with none gets a home that has none either. So a fault ends one stream, and streams run in parallel.
//! Otherwise there is only one home.
//!
//! A home is never freed, so a frame can point to it although its call may never go on. Its domain comes and goes.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sfi_loader::sync::{Mutex, MutexGuard, locked};
use sfi_marshal::{SharedConnection, SharedContext};

use crate::activation::Activation;
use crate::files::Files;
use crate::getters::Changes;
use crate::tenant::Tenant;

/// Past this many, new objects share the domains that there are.
const MOST_HOMES: usize = 1024;
/// Of those with no object, which keep their domains for the next.
const MOST_IDLE: usize = 32;
const SHARDS: usize = 32;

#[derive(Default)]
pub struct State {
    /// None until it has been started, and again once it has failed.
    pub tenant: Option<Arc<Tenant>>,
    pub has_failed: bool,
    /// Whether it has calls or objects.
    is_in_use: bool,
    /// With those that are suspended.
    calls: usize,
    #[expect(clippy::vec_box, reason = "one comes and goes with each callback, and is large")]
    pub suspended: Vec<Box<Activation>>,
    /// One that has ended, for the next call to use again.
    pub spare: Option<Box<Activation>>,
    /// The last function that was called and its context, for callbacks from the library's own threads.
    pub latest: Option<(&'static str, SharedContext)>,
}

impl State {
    #[must_use = "it must not be dropped under the lock"]
    pub fn take_tenant(&mut self) -> Option<Arc<Tenant>> {
        self.latest = None;
        self.tenant.take()
    }
}

#[derive(Default)]
pub struct Home {
    pub connection: SharedConnection,
    pub files: Arc<Files>,
    pub changes: Changes,
    pub state: Mutex<State>,
}

/// A home that has just been entered, with its state still locked.
pub type Entered = (&'static Home, MutexGuard<'static, State>);

impl Home {
    /// For one that has objects or calls already. The call must then [leave](Homes::leave).
    #[inline]
    pub fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = locked(&self.state);
        state.calls += 1;
        state
    }

    pub fn take_suspended(&self, number: u64) -> Option<Box<Activation>> {
        let suspended = &mut locked(&self.state).suspended;
        suspended.iter().rposition(|it| it.number == number).map(|index| suspended.remove(index))
    }
}

/// All that a step needs of its home's state, so that it locks that only once.
pub struct Entry {
    pub home: &'static Home,
    pub tenant: Option<Arc<Tenant>>,
    pub spare: Option<Box<Activation>>,
    pub has_suspended_calls: bool,
}

impl Entry {
    /// For a new call.
    #[inline]
    pub fn new(home: &'static Home, mut state: MutexGuard<State>) -> Self {
        Self { spare: state.spare.take(), ..Self::again(home, &state) }
    }

    #[inline]
    pub fn again(home: &'static Home, state: &State) -> Self {
        Self { home, tenant: state.tenant.clone(), spare: None, has_suspended_calls: !state.suspended.is_empty() }
    }
}

#[derive(Default)]
struct Lists {
    all: Vec<&'static Home>,
    /// Each with the thread that used it last, for which it is the quickest to enter.
    idle: Vec<(usize, &'static Home)>,
    /// Those with no domain.
    vacant: Vec<&'static Home>,
    next_to_share: usize,
}

impl Lists {
    /// Enters the next home that is in use, and has not failed.
    fn share(&mut self) -> Option<Entered> {
        (0..self.all.len()).find_map(|_| {
            self.next_to_share = (self.next_to_share + 1) % self.all.len();
            let home = self.all[self.next_to_share];
            let mut state = locked(&home.state);
            (state.is_in_use && state.tenant.is_some()).then(|| state.calls += 1).map(|()| (home, state))
        })
    }
}

pub struct Homes {
    is_independent: bool,
    lists: Mutex<Lists>,
    tokens: [Mutex<FxHashMap<u64, &'static Home>>; SHARDS],
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Homes {
    pub fn new(is_independent: bool) -> Self {
        Self { is_independent, lists: Mutex::default(), tokens: Default::default() }
    }

    fn shard(&self, token: u64) -> &Mutex<FxHashMap<u64, &'static Home>> {
        &self.tokens[(token >> 4 ^ token >> 12) as usize % SHARDS]
    }

    pub fn add_token(&self, token: u64, home: &'static Home) {
        locked(self.shard(token)).insert(token, home);
    }

    pub fn remove_token(&self, token: u64) {
        locked(self.shard(token)).remove(&token);
    }

    /// For a call with these tokens, which must then [leave](Self::leave). None if they are in different homes.
    #[inline]
    pub fn enter(&self, tokens: &[u64]) -> Option<Entered> {
        let mut homes = tokens.iter().filter_map(|&token| locked(self.shard(token)).get(&token).copied());
        let Some(home) = homes.next() else { return Some(self.enter_any()) };
        homes.all(|other| std::ptr::eq(home, other)).then(|| (home, home.enter()))
    }

    fn enter_any(&self) -> Entered {
        let (mut lists, thread) = (locked(&self.lists), this_thread());
        let idle = lists.idle.iter().rposition(|it| it.0 == thread).or(lists.idle.len().checked_sub(1));
        let home = match idle {
            _ if !self.is_independent && !lists.all.is_empty() => lists.all[0],
            Some(index) => lists.idle.remove(index).1,
            None if let Some(home) = lists.vacant.pop() => home,
            None if let Some(shared) = (lists.all.len() >= MOST_HOMES).then(|| lists.share()).flatten() => {
                return shared;
            }
            None => *lists.all.push_mut(Box::leak(Box::default())),
        };
        let mut state = home.enter();
        state.is_in_use = true;
        (home, state)
    }

    /// `may_be_empty` is false if the call knows of an object that lives on. `is_fresh` resets a domain that has none.
    #[inline]
    pub fn leave(&self, home: &'static Home, spare: Option<Box<Activation>>, may_be_empty: bool, is_fresh: bool) {
        let mut state = locked(&home.state);
        state.calls -= 1;
        if spare.is_some() {
            state.spare = spare;
        }
        if let (0, Some((function, _))) = (state.calls, &mut state.latest) {
            // A callback that is only for certain functions is not for the time between calls.
            *function = "";
        }
        if self.is_independent && state.calls == 0 && may_be_empty {
            self.vacate_if_empty(home, state, is_fresh);
        }
    }

    fn vacate_if_empty(&self, home: &'static Home, mut state: MutexGuard<State>, is_fresh: bool) {
        let mut connection = locked(&home.connection);
        if connection.has_objects() {
            return;
        }
        connection.take_back_loans();
        if is_fresh {
            connection.start_again();
        }
        (state.is_in_use, state.has_failed, state.latest) = (false, false, None);
        let (has_domain, to_reset) = (state.tenant.is_some(), is_fresh.then(|| state.tenant.clone()).flatten());
        drop(connection);
        drop(state);
        let is_usable = has_domain && to_reset.is_none_or(|tenant| tenant.reset().is_ok());
        let mut lists = locked(&self.lists);
        if is_usable && lists.idle.len() < MOST_IDLE {
            lists.idle.push((this_thread(), home));
            return;
        }
        let tenant = locked(&home.state).take_tenant();
        locked(&home.connection).start_again();
        lists.vacant.push(home);
        drop(lists);
        // That may run the library, so no lock is held.
        drop(tenant);
    }
}
