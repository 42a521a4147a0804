//! A host thread's side of its calls. These modules know a domain only by its `Context`.
//!
//! | module | job |
//! |---|---|
//! | `suspended` | the list of calls that are waiting for the host's code |
//! | `thread` | what the loader keeps for each thread, and whether a call may start |
//! | `masks` | which signals a call blocks |
//! | `supervision` | time limits and cancellation |
//! | `suspension` | running the host's code, which may switch to another coroutine |
//! | `checkpoint` | deciding whether a call goes on |
//! | `waiting` | waiting for another thread, but never in a circle |
//! | `forks` | what a `fork` must put right |

pub mod checkpoint;
pub mod forks;
pub mod masks;
pub mod supervision;
pub mod suspended;
pub mod suspension;
pub mod thread;
pub mod waiting;
