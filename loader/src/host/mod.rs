//! Living in someone else's process: its threads, its signal handlers and its forks.

pub mod barrier;
pub mod descriptor;
pub mod forks;
mod handler;
mod interpose;
pub mod interrupt;
pub mod masks;
pub mod record_locks;
mod redirect;
pub mod registry;
pub mod requirements;
mod sanitizer;
pub mod signals;
pub mod spawn;
pub mod stack;
pub mod supervision;
pub mod suspension;
pub mod thread;
pub mod waiting;
pub mod watchdog;
