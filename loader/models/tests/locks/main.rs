//! The loader's own locks, run by loom in each order that a few preemptions and the memory model allow.
//!
//! | file | job |
//! |---|---|
//! | this one | puts the loader's real files, as `build.rs` copies them, where they expect each other |
//! | `platform` | what they take from `std`, on top of loom |
//! | `fakes`, `thread` | the rest of the loader, which runs no module |
//! | `checks` | what must hold |

#![allow(unused, reason = "the checks use only a part of the loader's files")]
#![allow(clippy::arc_with_non_send_sync, reason = "loom's threads all run on one")]

// This one crate stands for all of the loader's.
extern crate self as sfi_core;
extern crate self as sfi_guest;
extern crate self as sfi_module;
extern crate self as sfi_os;

mod checks;
mod fakes;
mod platform;
mod thread;

use fakes::{self as call, self as config, self as context, self as domain, self as guest, self as halt};
use fakes::{self as instance, self as loan, self as module, self as owned, *};
use shared::SharedDomain;

macro_rules! real {
    ($($module:ident $({ $($extra:item)* })?),*) => {$(
        #[allow(clippy::all, reason = "the loader's own copy is linted")]
        pub mod $module {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($module), ".rs"));
            $($($extra)*)?
        }
    )*};
}

real! {
    fork, lock, pool, shared, thread_slots, watchdog,
    fair {
        impl<T> FairLock<T> {
            pub fn is_awaited(&self) -> bool {
                !self.tickets.lock().unwrap().is_empty()
            }
        }
    }
}

mod threads {
    real! { bias, group, task }
}

mod host {
    real! { checkpoint, supervision, waiting }

    pub use crate::fakes::{masks, suspension};
    pub(crate) use crate::{thread, thread as suspended};
}

mod sync {
    real! { finally, mutex }
    pub use finally::*;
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
