//! The threads that have entered a domain. Their list's lock also serves what else the whole process shares.

use super::forks;
use super::watchdog::Watch;
use crate::sync::{Mutex, MutexGuard, locked};

/// Each thread takes itself out before it ends.
pub type Watches = MutexGuard<'static, Vec<&'static Watch>>;

pub fn lock() -> Watches {
    static WATCHES: Mutex<Vec<&'static Watch>> = Mutex::new(Vec::new());
    forks::keep_linked();
    locked(&WATCHES)
}
