//! The loader's own locks, run by loom in each order that a few preemptions and the memory model allow.
//!
//! | file | job |
//! |---|---|
//! | this one | puts the loader's real files, as `build.rs` copies them, where they expect each other |
//! | `platform` | what they take from `std`, on top of loom |
//! | `fakes`, `host/thread` | the rest of the loader, which runs no module |
//! | `checks` | what must hold |

#![allow(unused, reason = "the checks use only a part of the loader's files")]
#![allow(clippy::arc_with_non_send_sync, reason = "loom's threads all run on one")]

mod checks;
mod fakes;
mod platform;

use fakes::*;
use shared::SharedDomain;

macro_rules! real {
    ($($module:ident = $file:literal $({ $($extra:item)* })?)*) => {$(
        #[allow(clippy::all, reason = "the loader's own copy is linted")]
        pub mod $module {
            include!(concat!(env!("OUT_DIR"), "/", $file));
            $($($extra)*)?
        }
    )*};
}

real! {
    pool = "pool.rs"
    shared = "shared.rs"
    fork = "sync_fork.rs"
    fair = "memory_fair.rs" {
        impl<T> FairLock<T> {
            pub fn is_awaited(&self) -> bool {
                !self.tickets.lock().unwrap().is_empty()
            }
        }
    }
    threads = "threads_mod.rs" {
        use crate::fakes::life;
        real! { bias = "threads_bias.rs" seats = "threads_seats.rs" }
    }
}

mod host {
    pub use crate::fakes::host::*;

    real! {
        registry = "host_registry.rs"
        supervision = "host_supervision.rs"
        waiting = "host_waiting.rs"
        watchdog = "host_watchdog.rs"
    }

    pub mod thread;
}

mod sync {
    real! { mutex = "sync_mutex.rs" }
    pub use mutex::*;

    pub use crate::fakes::{cancellation, sanitizer};

    /// The real one is checked apart, as it would multiply every other check's steps.
    pub mod fork {
        pub struct Postponed;

        pub fn postpone() -> Postponed {
            Postponed
        }

        pub fn generation() -> u64 {
            0
        }

        pub fn survivor_since(_: u64) -> Option<usize> {
            None
        }
    }
}
