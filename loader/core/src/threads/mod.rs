//! What the threads of a domain share, for modules that passed the verifier's stricter rules.
//!
//! Each thread has an `Instance` of its own, and they have one map, table and kernel between them.

pub mod bias;
pub mod canceller;
pub mod group;
pub mod task;
