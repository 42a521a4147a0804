//! What one caller has of one callee, from one call to the next. A reset of either side ends it.
//!
//! No lock here is held while a domain runs.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sfi_module::Error;
use sfi_os::sync::Mutex;
use sfi_os::sync::cancellation::HashMap;

use crate::context::{ResultCopies, SharedContext};

/// Of each of a connection's tables, which take the host's memory.
pub const MOST_ENTRIES: usize = 1 << 18;

pub type SharedConnection = Arc<Mutex<Connection>>;

/// What a token stands for: a handle, or the twin of a struct with state.
#[derive(Clone)]
pub struct Object {
    pub kind: Arc<str>,
    pub address: u64,
    pub context: SharedContext,
    /// For a twin: the block that it lies in.
    pub block: Option<u64>,
    /// Whether it lasts only for a callback, and so has another's context.
    pub is_borrowed: bool,
    pub is_ending: bool,
}

/// A function pointer that the callee has been given.
#[derive(Clone)]
pub struct Thunk {
    pub address: u64,
    /// Of the callback's description.
    pub name: Arc<str>,
    /// The caller's function, or zero if a slot has it.
    pub function: u64,
    pub outlasts_calls: bool,
}

/// A block that the caller's allocator has agreed to.
#[derive(Clone, Copy)]
pub struct Shadow {
    /// The caller's.
    pub block: u64,
    pub size: usize,
    pub source: Source,
}

/// Which of the caller's allocators a block is from. Objects that share a domain may each have their own.
#[derive(Clone, Copy)]
pub struct Source {
    /// Of the context that asked for it.
    pub family: u64,
    /// The slot of the caller's function, and that function.
    pub function: Option<(usize, u64)>,
    /// The first of the caller's pointers that the function was given, or zero.
    pub data: u64,
}

#[derive(Default)]
pub struct Connection {
    /// By token.
    objects: FxHashMap<u64, Object>,
    /// By the address in the callee. A struct and its first field may both have one.
    tokens: HashMap<u64, Vec<u64>>,
    /// By a struct's name and its address in the caller, the block that holds its twin.
    pub(crate) twins: HashMap<(String, u64), u64>,
    pub(crate) results: ResultCopies,
    pub(crate) context: Option<SharedContext>,
    /// How many families of contexts there have been.
    pub(crate) families: u64,
    pub(crate) thunks: Vec<Thunk>,
    /// The caller's own pointers, each of which the callee knows by its place here.
    pub(crate) data: Vec<u64>,
    pub(crate) data_places: FxHashMap<u64, usize>,
    /// By its address in the callee, each block's shadow.
    pub(crate) shadows: HashMap<u64, Shadow>,
    pub(crate) shadows_size: usize,
    /// By its copy, each result that is in such a block. Only a call of the caller's own can free that.
    pub(crate) originals: FxHashMap<u64, u64>,
}

#[cold]
pub fn require_room(count: usize) -> Result<(), Error> {
    if count < MOST_ENTRIES {
        return Ok(());
    }
    Err(Error::Invalid(format!("the caller already has {MOST_ENTRIES} handles, twins or results of the callee's")))
}

impl Connection {
    pub fn has_objects(&self) -> bool {
        !self.objects.is_empty() || !self.twins.is_empty()
    }

    /// For a callee that has no objects left: takes back all that it was lent.
    pub fn take_back_loans(&mut self) {
        self.thunks.clear();
        self.data.clear();
        self.data_places.clear();
        self.shadows.clear();
        self.originals.clear();
        self.shadows_size = 0;
    }

    /// For a callee that has been reset. The caller may still be reading its results.
    pub fn start_again(&mut self) {
        *self = Self { results: std::mem::take(&mut self.results), ..Self::default() };
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn object(&mut self, token: u64) -> Option<&mut Object> {
        self.objects.get_mut(&token)
    }

    pub(crate) fn live(&mut self, kind: &str, token: u64) -> Result<&mut Object, Error> {
        let wrong = || Error::Invalid(format!("{token:#x} is not a live handle of this type from this callee"));
        self.object(token).filter(|object| *object.kind == *kind).ok_or_else(wrong)
    }

    pub(crate) fn token(&self, kind: &str, address: u64) -> Option<u64> {
        self.tokens.get(&address)?.iter().rev().copied().find(|token| *self.objects[token].kind == *kind)
    }

    pub(crate) fn add(&mut self, token: u64, object: Object) {
        self.tokens.entry(object.address).or_default().push(token);
        self.objects.insert(token, object);
    }

    pub(crate) fn remove(&mut self, token: u64) -> Option<Object> {
        let object = self.objects.remove(&token)?;
        let others = self.tokens.get_mut(&object.address)?;
        others.retain(|&other| other != token);
        if others.is_empty() {
            self.tokens.remove(&object.address);
        }
        Some(object)
    }
}
