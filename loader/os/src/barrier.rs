//! A memory barrier on every thread, paid for by the rare side of a race.

use rustix::thread::{MembarrierCommand, membarrier};

/// False if the kernel will not do it.
pub fn on_all_threads() -> bool {
    let barrier = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    barrier() || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() && barrier()
}
