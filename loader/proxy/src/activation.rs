//! A call in progress.

use std::time::Duration;

use sfi_marshal::{Call, Callback};

use crate::recipe::Recipe;
use crate::tenant::Stack;

/// While the program is in a callback, its home has this. If that callback never returns, it stays there until the object
/// that the call was about has ended.
pub struct Activation {
    /// No other in the process has had it.
    pub number: u64,
    pub name: &'static str,
    pub call: Call<'static>,
    /// The address of the stub's frame.
    pub frame: usize,
    pub stack: Option<Stack>,
    pub callback: Option<Callback<'static>>,
    /// For a call whose result may need replicas.
    pub recipe: Option<Box<Recipe>>,
    pub has_windows: bool,
    /// How long the library has run, if it has a limit.
    pub spent: Duration,
}
