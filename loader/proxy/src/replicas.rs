//! Objects that never change, such as dictionaries, and that the program uses with streams in other domains.
//!
//! The *original* is made as any object is. The call that made it is remembered as a *recipe*, and is made again in each home
//! that needs a *replica*. So nothing passes from one domain to another, and a fault in one is not felt in the rest.
//!
//! A replica ends with its original, or once its home has nothing but replicas. Whoever takes one out of the table ends it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use sfi_loader::sync::{Mutex, locked};

use crate::homes::Home;
use crate::recipe::Recipe;

pub struct Replica {
    pub token: u64,
    /// The function that ends it.
    pub ended_by: &'static str,
    home: &'static Home,
}

struct Original {
    home: &'static Home,
    recipe: Arc<Recipe>,
    replicas: Vec<Replica>,
}

pub enum Found {
    Token(u64),
    ToBeMade(Arc<Recipe>),
}

#[derive(Default)]
pub struct Replicas {
    /// Most programs never make an original, and their calls take no lock here.
    is_in_use: AtomicBool,
    /// By token.
    originals: Mutex<FxHashMap<u64, Original>>,
}

impl Replicas {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    pub fn add_original(&self, token: u64, home: &'static Home, recipe: Recipe) {
        locked(&self.originals).insert(token, Original { home, recipe: Arc::new(recipe), replicas: Vec::new() });
        self.is_in_use.store(true, Relaxed);
    }

    pub fn is_original(&self, token: u64) -> bool {
        locked(&self.originals).contains_key(&token)
    }

    /// What stands for a token in this home. One that is no original's stands for itself.
    pub fn find(&self, token: u64, home: &'static Home) -> Found {
        let originals = locked(&self.originals);
        let Some(original) = originals.get(&token).filter(|it| !std::ptr::eq(it.home, home)) else {
            return Found::Token(token);
        };
        match original.replicas.iter().find(|it| std::ptr::eq(it.home, home)) {
            Some(replica) => Found::Token(replica.token),
            None => Found::ToBeMade(original.recipe.clone()),
        }
    }

    pub fn add_replica(&self, original: u64, token: u64, home: &'static Home) {
        if let Some(original) = locked(&self.originals).get_mut(&original)
            && let Some(ended_by) = &original.recipe.described.replicas_ended_by
        {
            original.replicas.push(Replica { token, ended_by, home });
        }
    }

    /// For an object that is about to end.
    pub fn take_those_of(&self, token: u64) -> Vec<Replica> {
        locked(&self.originals).remove(&token).map_or_else(Vec::new, |original| original.replicas)
    }

    /// Those of a home that has no other objects.
    pub fn take_unused(&self, home: &'static Home) -> Vec<Replica> {
        let is_here = |replica: &Replica| std::ptr::eq(replica.home, home);
        let mut originals = locked(&self.originals);
        let count = originals.values().flat_map(|it| &it.replicas).filter(|it| is_here(it)).count();
        if count == 0 || count != locked(&home.connection).object_count() {
            return Vec::new();
        }
        originals.values_mut().flat_map(|it| it.replicas.extract_if(.., |it| is_here(it))).collect()
    }
}
