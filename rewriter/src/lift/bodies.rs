//! The bytes that the object itself says are functions, by a symbol's size or an unwind entry.

use crate::elf::{Object, Place};
use crate::read::frames::Frames;

/// Each start, in order, with the furthest end so far.
pub struct Bodies(Vec<(Place, Place)>);

impl Bodies {
    pub fn find(object: &Object, frames: &Frames) -> Self {
        let functions = object.symbols.iter().filter(|symbol| symbol.is_function());
        let extents = functions.filter_map(|symbol| Some((symbol.place()?, symbol.size))).chain(frames.extents());
        let mut bodies: Vec<_> = extents
            .map(|(start, size)| (start, Place { offset: start.offset.saturating_add_unsigned(size), ..start }))
            .collect();
        bodies.sort_unstable();
        for index in 1..bodies.len() {
            bodies[index].1 = bodies[index].1.max(bodies[index - 1].1);
        }
        Self(bodies)
    }

    pub fn cover(&self, place: Place) -> bool {
        self.cover_both(place, place)
    }

    /// Whether one function has both, in this order.
    pub fn cover_both(&self, first: Place, last: Place) -> bool {
        let before = &self.0[..self.0.partition_point(|&(start, _)| start <= first)];
        first <= last && before.last().is_some_and(|&(_, end)| last < end)
    }
}
