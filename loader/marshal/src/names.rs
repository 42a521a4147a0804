//! Names in a description. Each is looked up when it is first used, and goes by its number from then on.

use std::ops::Deref;

use once_cell::race::{OnceBox, OnceNonZeroUsize};
use rustc_hash::FxHashSet;
use serde::Deserialize;

/// Of a struct.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Name {
    text: String,
    /// Its place in the table, counted from 1.
    #[serde(skip)]
    pub(crate) number: OnceNonZeroUsize,
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl Clone for Name {
    fn clone(&self) -> Self {
        Self { text: self.text.clone(), number: OnceNonZeroUsize::new() }
    }
}

/// Of functions.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Names {
    pub(crate) texts: FxHashSet<String>,
    /// For each function's number, whether it is one of these.
    #[serde(skip)]
    pub(crate) flags: OnceBox<Vec<bool>>,
}

impl Names {
    pub fn contains(&self, name: &str) -> bool {
        self.texts.contains(name)
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }
}
