//! Records that name threads, which the child of a `fork` puts right before it can have a second thread.

use std::sync::{Arc, Weak};

use crate::sync::{Mutex, locked};
use crate::watchdog::Watch;

pub trait AfterFork: Send + Sync + 'static {
    /// Only the `survivor`'s thread is left, and no [`Mutex`] is held. This must run neither a module nor the host's code.
    fn in_child(&self, survivor: &Watch);
}

static RECORDS: Mutex<Vec<Weak<dyn AfterFork>>> = Mutex::new(Vec::new());

/// Has the record told of each fork for as long as it lives.
pub fn register<T: AfterFork>(record: T) -> Arc<T> {
    let (record, mut records) = (Arc::new(record), locked(&RECORDS));
    if records.len() == records.capacity() {
        records.retain(|record| record.strong_count() != 0);
        let live = records.len();
        records.reserve(live);
    }
    records.push(Arc::<T>::downgrade(&record));
    record
}

/// For the child of a fork that kept the other threads out of every lock.
pub fn tell_all(survivor: &Watch) {
    locked(&RECORDS).iter().filter_map(Weak::upgrade).for_each(|record| record.in_child(survivor));
}
