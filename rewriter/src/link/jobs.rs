//! Works on several libraries at once.
//!
//! These threads are not rayon's. One of those that waited for a library's members would take up other work meanwhile,
//! and could then wait for a lock in the cache that it holds itself.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

/// Rewriting takes about 20 times a library's size in memory, so no more than this is at work at once, unless it is one.
const MOST_BYTES: usize = 64 << 20;

/// The result for each index of `sizes`, in order.
pub fn map<T: Send>(sizes: &[usize], work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut left: Vec<usize> = (0..sizes.len()).collect();
    left.sort_by_key(|&index| std::cmp::Reverse(sizes[index]));
    let threads_for = |index: usize| (MOST_BYTES / sizes[index].max(1)).clamp(1, rayon::current_num_threads());
    let mut results = Vec::new();
    for batch in left.chunk_by(|&one, &next| threads_for(one) == threads_for(next)) {
        let next = AtomicUsize::new(0);
        let worker = || {
            let indexes = std::iter::from_fn(|| batch.get(next.fetch_add(1, Relaxed)));
            indexes.map(|&index| (index, work(index))).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, worker).ok();
            let others: Vec<_> = (1..threads_for(batch[0]).min(batch.len())).filter_map(spawn).collect();
            results.extend(worker());
            for other in others {
                results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
        });
    }
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
