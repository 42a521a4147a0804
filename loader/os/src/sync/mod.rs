//! The loader's locks, none of which the child of a `fork` can find held by a thread that it lacks.
//!
//! | kind | why it is safe in a child |
//! |---|---|
//! | [`Mutex`], and the lock on a domain's mappings | A fork waits until no other thread holds one. |
//! | `once_cell::race` and `SetOnce`, for what is worked out once | Nobody waits: threads that race each do the work. |
//! | a domain's own lock, and a key of a pool | These are held while a module runs, so a fork cannot wait. Each records its holder, and the child asks [`fork::survivor_since`] whether that thread is still there. |
//!
//! Clippy refuses the standard library's locks in this crate. The Python module and the Rust stubs use these too.

pub mod cancellation;
mod fair;
mod finally;
pub mod fork;
mod mutex;
pub mod sanitizer;
mod set_once;

pub use fair::FairLock;
pub use finally::Finally;
pub use mutex::{Guard, Mutex, MutexGuard, locked};
pub(crate) use set_once::SetOnce;
