//! Which domain serves a call.
//!
//! An object lives in the *home* where it was made, as do those that are made from it. If the library's objects are
//! independent, a call with none gets a home that has none either. So a fault ends one stream, and streams run in parallel.
//! Otherwise there is only one home.
//!
//! A home is never freed, so a frame can point to it although its call may never go on. Its domain comes and goes.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sfi_loader::sync::{Mutex, locked};
use sfi_marshal::{SharedConnection, SharedContext};

use crate::activation::Activation;
use crate::files::Files;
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
    /// The last function that was called and its context, for callbacks from the library's own threads.
    pub latest: Option<(&'static str, SharedContext)>,
}

#[derive(Default)]
pub struct Home {
    pub connection: SharedConnection,
    pub files: Arc<Files>,
    pub state: Mutex<State>,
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
    fn share(&mut self) -> Option<&'static Home> {
        (0..self.all.len()).find_map(|_| {
            self.next_to_share = (self.next_to_share + 1) % self.all.len();
            let home = self.all[self.next_to_share];
            let mut state = locked(&home.state);
            (state.is_in_use && state.tenant.is_some()).then(|| state.calls += 1).map(|()| home)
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
    pub fn enter(&self, tokens: &[u64]) -> Option<&'static Home> {
        let mut homes = tokens.iter().filter_map(|&token| locked(self.shard(token)).get(&token).copied());
        let Some(home) = homes.next() else { return Some(self.enter_any()) };
        homes.all(|other| std::ptr::eq(home, other)).then(|| self.enter_again(home))
    }

    /// For a home that has objects or calls already.
    pub fn enter_again(&self, home: &'static Home) -> &'static Home {
        locked(&home.state).calls += 1;
        home
    }

    fn enter_any(&self) -> &'static Home {
        let (mut lists, thread) = (locked(&self.lists), this_thread());
        let idle = lists.idle.iter().rposition(|it| it.0 == thread).or(lists.idle.len().checked_sub(1));
        let home = match idle {
            _ if !self.is_independent && !lists.all.is_empty() => lists.all[0],
            Some(index) => lists.idle.remove(index).1,
            None if let Some(home) = lists.vacant.pop() => home,
            None if let Some(home) = (lists.all.len() >= MOST_HOMES).then(|| lists.share()).flatten() => return home,
            None => *lists.all.push_mut(Box::leak(Box::default())),
        };
        let mut state = locked(&home.state);
        (state.calls, state.is_in_use) = (state.calls + 1, true);
        home
    }

    /// `tidy` prepares a domain for its next object, and says whether it could.
    pub fn leave(&self, home: &'static Home, tidy: impl FnOnce(&Tenant) -> bool) {
        let mut state = locked(&home.state);
        state.calls -= 1;
        if let (0, Some((function, _))) = (state.calls, &mut state.latest) {
            // A callback that is only for certain functions is not for the time between calls.
            *function = "";
        }
        if !self.is_independent || state.calls != 0 || locked(&home.connection).has_objects() {
            return;
        }
        (state.is_in_use, state.has_failed, state.latest) = (false, false, None);
        let tenant = state.tenant.clone();
        drop(state);
        let is_usable = tenant.as_deref().is_some_and(tidy);
        let mut lists = locked(&self.lists);
        if is_usable && lists.idle.len() < MOST_IDLE {
            lists.idle.push((this_thread(), home));
            return;
        }
        // `tenant` is dropped after the locks, as that may run the library.
        locked(&home.state).tenant = None;
        locked(&home.connection).start_again();
        lists.vacant.push(home);
        drop(lists);
    }
}
