//! The calls that have no object, and that have made a callback.
//!
//! If a later one has the same frame, the program has most likely left the earlier by `longjmp`. But coroutines that copy
//! their stacks, as greenlets do, have the same frames too. So the oldest is given up only once there are many.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use sfi_loader::sync::{Mutex, locked};

use crate::homes::Home;

/// Each has a stack in a domain, or a whole domain.
const MOST_WITH_ONE_FRAME: usize = 128;

/// By its frame's address, each one's home and number.
#[derive(Default)]
pub struct Waiting(Mutex<FxHashMap<usize, VecDeque<(&'static Home, u64)>>>);

impl Waiting {
    /// Gives any that it crowds out.
    pub fn add(&self, frame: usize, home: &'static Home, number: u64) -> Option<(&'static Home, u64)> {
        let mut all = locked(&self.0);
        let calls = all.entry(frame).or_default();
        calls.push_back((home, number));
        (calls.len() > MOST_WITH_ONE_FRAME).then(|| calls.pop_front()).flatten()
    }

    pub fn remove(&self, frame: usize, number: u64) {
        let mut all = locked(&self.0);
        let Some(calls) = all.get_mut(&frame) else { return };
        calls.retain(|call| call.1 != number);
        if calls.is_empty() {
            all.remove(&frame);
        }
    }
}
