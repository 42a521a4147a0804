//! Living in someone else's process. Nothing here knows what a domain is.
//!
//! The host may fork, cancel threads, close descriptors, install signal handlers or run on a small stack at any time.
//! Each module makes one of those harmless.
//!
//! | module | job |
//! |---|---|
//! | [`sync`] | locks that a fork cannot split, and holding off `pthread_cancel` |
//! | [`after_fork`] | records that name threads, which a child lacks |
//! | [`barrier`], [`random`], [`spawn`] | a fence on every thread, random bytes, and threads of the loader's own |
//! | [`stack`] | the bounds of the host's stack, and a spare one |
//! | [`descriptor`], [`record_locks`] | descriptors that the host may close, and files that it may lock |
//! | [`sealed`] | files in memory that nothing can change |
//! | [`syscall`], [`syscall_names`] | Linux's system calls, and one that a signal can break |
//! | [`cpuid`] | what a module is told of the processor |
//! | [`signals`] | sharing handlers with the host |
//! | `interpose`, [`claim`] | seeing the host's later changes to those, from the first domain on |
//! | [`watchdog`] | the thread that wakes a call that has run too long |
//! | [`lock`] | a lock that is biased to the thread that keeps taking it |

#![deny(clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

pub mod after_fork;
pub mod barrier;
pub mod claim;
pub mod cpuid;
pub mod descriptor;
mod interpose;
pub mod lock;
pub mod random;
pub mod record_locks;
pub mod sealed;
pub mod signals;
pub mod spawn;
pub mod stack;
pub mod sync;
pub mod syscall;
pub mod syscall_names;
pub mod watchdog;
