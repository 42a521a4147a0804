//! The signals that are waiting for a domain's thread.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use sfi_core::threads::task::Task;
use sfi_os::signals::mask::bit;

/// Whether a signal is due. If only the process has one, it becomes this thread's, so that no other gets there first.
pub fn claims_signal(task: &Task) -> bool {
    take_signal(task, task.takes()).map(|signal| task.pending.fetch_or(bit(signal), SeqCst)).is_some()
}

/// Takes the lowest pending signal of a set.
pub fn take_signal(task: &Task, set: u64) -> Option<c_int> {
    [&task.pending, &*task.process_pending].into_iter().find_map(|pending| {
        let lowest = |pending: u64| (pending & set != 0).then(|| (pending & set).trailing_zeros() as c_int + 1);
        lowest(pending.fetch_update(SeqCst, SeqCst, |pending| Some(pending & !bit(lowest(pending)?))).ok()?)
    })
}
