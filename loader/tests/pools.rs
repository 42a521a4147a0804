//! Pools, and what one tenant of a domain leaves to the next.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use common::peers::*;
use sfi_loader::{Entries, Error, Grant, HostFunction, Pool, Region, Wrapper};

#[test]
fn a_pool_keeps_a_domain_for_each_key_and_hands_none_on_dirty() {
    let (pool, config, region) = (Pool::new(2), config(), Region::new(1).unwrap());
    let get = |origin: &str| pool.get(&PEER, origin.as_bytes(), &config);
    let swap = |origin, value| call(&get(origin).unwrap(), "keep", &[value]).unwrap();
    assert_eq!([swap("a", 1), swap("b", 2), swap("a", 3)], [0, 0, 1]);

    let (old, calls) = (get("b").unwrap(), Arc::new(AtomicU64::new(0)));
    let counted = calls.clone();
    bind(&old, HostFunction::constant(50));
    old.enter().unwrap().wrap(Entries::All, Wrapper::new(move |_| Ok(_ = counted.fetch_add(1, Relaxed)))).unwrap();
    let (base, shared) = (old.base(), old.enter().unwrap().share(&region, Grant::Writable).unwrap());
    let held = get("a").unwrap();
    assert!(matches!(get("c"), Err(Error::PoolFull(2))));
    drop(old);

    let new = get("c").unwrap();
    assert_eq!((new.base(), pool.len()), (base, 2));
    assert_eq!([call(&new, "keep", &[0]).unwrap(), call(&new, "ask", &[]).unwrap(), calls.load(Relaxed)], [0, 1, 0]);
    assert!(call(&new, "load", &[shared]).is_err());
    drop(new);
    assert_eq!(swap("c", 0), 0, "a domain that stopped is reset");

    let stale = get("c").unwrap().clone();
    assert_eq!(swap("d", 0), 0);
    assert!(matches!(stale.enter(), Err(Error::Closed)));
    assert!(!pool.evict(&PEER, b"a") && pool.evict(&PEER, b"d"));
    assert_eq!(call(&held, "keep", &[0]).unwrap(), 3);
    assert!(pool.get(&PEER, b"e", &sfi_loader::Config::new()).is_err());
    assert_eq!(pool.len(), 1);
}

#[test]
fn a_domain_that_stopped_is_not_reset_under_another_lease() {
    let (pool, config) = (Pool::new(1), config());
    let get = || pool.get(&PEER, b"a", &config).unwrap();
    let first = get();
    call(&first, "keep", &[7]).unwrap();
    assert!(get().call(&PEER.function_at(1).unwrap(), &[]).is_err());
    assert_eq!(call(&get(), "keep", &[8]).unwrap(), 0);
    assert!(matches!(call(&first, "keep", &[0]), Err(Error::NeedsReset)));
    let stopped = first.clone();
    drop(first);
    assert!(matches!(stopped.enter(), Err(Error::Closed)), "its last lease closes it");
    assert_eq!(call(&get(), "keep", &[0]).unwrap(), 8);
}

#[test]
fn an_exclusive_pool_gives_each_lease_its_own_domain() {
    let (pool, config) = (Pool::exclusive(3), config());
    let get = |origin: &str| pool.get(&PEER, origin.as_bytes(), &config);
    let swap = |origin, value| call(&get(origin).unwrap(), "keep", &[value]).unwrap();
    let leases = [1, 2, 3].map(|value| (get("a").unwrap(), value));
    assert!(leases.iter().all(|(lease, value)| call(lease, "keep", &[*value]).unwrap() == 0));
    assert!(matches!(get("a"), Err(Error::PoolFull(3))));
    drop(leases);
    assert_eq!([swap("a", 4), swap("a", 5)], [1, 4], "the first domain serves whenever it is free");

    let held = get("a").unwrap();
    assert_eq!(swap("b", 6), 0, "another key sees nothing of the domain that it takes over");
    assert!(pool.evict(&PEER, b"a") && !pool.evict(&PEER, b"a"));
    assert_eq!((pool.len(), call(&held, "keep", &[0]).unwrap(), swap("b", 0)), (2, 5, 6));
}

#[test]
fn threads_never_meet_in_a_domain_of_an_exclusive_pool() {
    let (pool, config) = (Pool::exclusive(4), config());
    let work = |value| {
        for _ in 0..200 {
            let lease = pool.get(&PEER, b"a", &config).unwrap();
            call(&lease, "keep", &[value]).unwrap();
            std::thread::yield_now();
            assert_eq!(call(&lease, "keep", &[0]).unwrap(), value);
        }
    };
    std::thread::scope(|scope| (1..=4).for_each(|value| _ = scope.spawn(move || work(value))));
}

#[test]
fn a_pool_reuses_no_domain_that_was_configured_otherwise() {
    let pool = Pool::new(1);
    for value in [1, 2] {
        let lease = pool.get(&PEER, &[value], config().import("next", HostFunction::constant(value.into()))).unwrap();
        assert_eq!(call(&lease, "ask", &[]).unwrap(), u64::from(value) + 1);
    }
}

#[test]
fn a_pool_reuses_no_domain_that_can_still_be_reached() {
    let (pool, config) = (Pool::new(1), config());
    let old = Arc::downgrade(&pool.get(&PEER, b"a", &config).unwrap());
    let _new = pool.get(&PEER, b"b", &config).unwrap();
    assert!(old.upgrade().is_none());
}

#[test]
fn an_evicted_domain_is_closed_even_if_its_successor_cannot_be_made() {
    let pool = Pool::new(1);
    let stale = pool.get(&PEER, b"a", &config()).unwrap().clone();
    assert!(matches!(pool.get_with(&PEER, b"b", || Err(Error::Busy)), Err(Error::Busy)));
    assert!(matches!(stale.enter(), Err(Error::Closed)) && pool.is_empty());
}

#[test]
fn start_up_that_asks_a_pool_for_its_own_domain_gets_an_error() {
    let (pool, refusals) = (Pool::new(2), Arc::new(AtomicU64::new(0)));
    let (inner, counted) = (pool.clone(), refusals.clone());
    let ask = Wrapper::new(move |_| {
        assert!(matches!(inner.get(&PEER, b"a", &config()), Err(Error::Busy)));
        Ok(_ = counted.fetch_add(1, Relaxed))
    });
    let lease = pool.get(&PEER, b"a", config().wrap(Entries::Syscalls, ask)).unwrap();
    assert!(refusals.load(Relaxed) > 0);
    lease.close().unwrap();
}

#[test]
fn what_a_tenant_s_wrapper_did_to_start_up_is_not_kept_for_the_next() {
    let (pool, config) = (Pool::new(1), config());
    let first = pool.get(&PEER, b"a", &config).unwrap();
    let note = call(&first, "note_address", &[]).unwrap();
    let mark = Wrapper::new(move |call| Ok(call.guest().memory_mut().write(note, &[7])?));
    first.enter().unwrap().wrap(Entries::Syscalls, mark).unwrap();
    first.reset().unwrap();
    assert_eq!(call(&first, "load", &[note]).unwrap(), 7);
    drop(first);
    assert_eq!(call(&pool.get(&PEER, b"b", &config).unwrap(), "load", &[note]).unwrap(), 0);
}
