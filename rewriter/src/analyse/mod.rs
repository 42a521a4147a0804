//! The third phase: facts about lifted code that let guards do less.

pub mod anchors;
pub mod leaves;
pub mod liveness;

use crate::lift::Program;
use crate::policy::Policy;

use anchors::Anchors;
use liveness::Liveness;

/// An object's code, and all that guarding it takes.
#[derive(Clone, Copy)]
pub struct Analysis<'a> {
    pub program: &'a Program,
    pub liveness: &'a Liveness,
    pub anchors: Option<&'a Anchors>,
    pub policy: Policy,
}
