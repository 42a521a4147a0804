//! Sharing signals with the host.
//!
//! | module | job |
//! |---|---|
//! | [`mask`] | which signals a thread blocks |
//! | [`alternate_stack`] | where handlers run |
//! | [`chain`] | putting the loader's handlers in front of the host's, and passing signals on |

pub mod alternate_stack;
pub mod chain;
pub mod mask;
