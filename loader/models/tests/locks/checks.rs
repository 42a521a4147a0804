//! Besides their assertions, these fail on any data race, deadlock or endless wait.

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};

use crate::fair::FairLock;
use crate::host::checkpoint::checkpoint;
use crate::host::thread::{Supervision, Thread};
use crate::pool::Pool;
use crate::{Config, Domain, Error, HostThreads, Instance, Module, Role, SharedDomain};
use crate::{barrier, fork, signals, watchdog};

fn check(preemptions: usize, body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        // The first use of a static orders its thread before all later users, which would hide races.
        barrier::on_all_threads();
        Thread::current().admit().unwrap();
        watchdog::dismiss_if_idle();
        body();
    });
}

fn domain(config: Config) -> Domain {
    Domain::new(&Module::default(), &config).unwrap()
}

fn shared(has_threads: bool) -> Arc<SharedDomain> {
    Arc::new(SharedDomain::new(domain(Config { has_threads, ..Config::default() })))
}

fn try_to_call(domain: &SharedDomain) -> bool {
    domain.enter().map(|mut guest| guest.run()).is_ok()
}

/// Runs `other` on a second thread while this one runs `own`.
fn race<T: 'static, U, V: 'static>(value: &Arc<T>, own: impl FnOnce(&T) -> U, other: fn(&T) -> V) -> (U, V) {
    let clone = value.clone();
    let thread = spawn(move || other(&clone));
    (own(value), thread.join().unwrap())
}

fn in_a_call<T>(domain: &Domain, body: impl FnOnce() -> T) -> T {
    let supervision = Supervision::new(Thread::current(), &domain.0);
    // SAFETY: the domain outlives the call, and a panic ends the check.
    unsafe { supervision.during(Thread::current(), body) }.unwrap()
}

#[test]
fn a_biased_lock_lets_one_thread_in_as_the_bias_is_taken_away() {
    check(3, || {
        let domain = shared(false);
        assert!(try_to_call(&domain) && try_to_call(&domain));
        race(&domain, |it| [try_to_call(it), try_to_call(it)], try_to_call);
        assert!(try_to_call(&domain));
    });
}

#[test]
fn a_biased_lock_lets_one_thread_in_as_the_bias_is_given() {
    check(2, || {
        let calls = |domain: &SharedDomain| [(); 3].map(|()| try_to_call(domain));
        race(&shared(false), calls, calls);
    });
}

#[test]
fn no_call_overlaps_the_closing_of_its_domain() {
    check(3, || {
        let domain = shared(false);
        assert!(try_to_call(&domain) && try_to_call(&domain));
        let (_, is_closed) = race(&domain, try_to_call, |it| it.reset().and_then(|()| it.close()).is_ok());
        assert_eq!(try_to_call(&domain), !is_closed);
    });
}

#[test]
fn a_fair_lock_wakes_every_waiter() {
    check(2, || {
        let lock = Arc::new(FairLock::new(0));
        let write = |lock: &FairLock<u32>| *lock.write() += 1;
        race(&lock, |_| race(&lock, write, write), |lock| *lock.read());
        assert_eq!(*lock.read(), 2);
    });
}

#[test]
fn a_fair_lock_serves_a_waiter_before_its_last_holder() {
    check(3, || {
        let lock = Arc::new(FairLock::new(0));
        let held = lock.write();
        let come_again = |lock: &FairLock<u32>| {
            while !lock.is_awaited() {
                yield_now();
            }
            drop(held);
            assert_eq!(*lock.write(), 1);
        };
        race(&lock, come_again, |lock| *lock.write() += 1);
    });
}

#[test]
fn a_pool_makes_one_domain_for_a_key() {
    check(3, || {
        let get = |pool: &Pool| pool.get(&Module::default(), b"a", &Config::default()).unwrap();
        let (one, other) = race(&Arc::new(Pool::new(1)), get, get);
        assert!(Arc::ptr_eq(&one, &other));
    });
}

#[test]
fn a_pool_keeps_its_limit_and_hands_on_no_domain_that_is_leased_or_dirty() {
    fn serve((pool, config): &(Pool, Config), id: u64, key: &[u8]) {
        match pool.get(&Module(id), key, config) {
            Ok(lease) => {
                assert_eq!(Arc::strong_count(&config.census), 2, "more domains than the limit");
                match lease.enter() {
                    Ok(mut guest) => assert!(guest.run() <= id as u32, "another key's calls are left"),
                    Err(error) => assert!(id == 1 && matches!(error, Error::Busy)),
                }
            }
            Err(error) => assert!(matches!(error, Error::PoolFull(1))),
        }
    }
    check(2, || {
        let host = Arc::new((Pool::new(1), Config::default()));
        serve(&host, 0, b"a");
        race(&host, |host| serve(host, 0, b"b"), |host| serve(host, 0, b"c"));
    });
    check(2, || {
        let host = Arc::new((Pool::new(1), Config::default()));
        serve(&host, 0, b"a");
        race(&host, |host| serve(host, 1, b"b"), |host| serve(host, 1, b"b"));
    });
    check(2, || {
        let host = Arc::new((Pool::new(1), Config::default()));
        serve(&host, 1, b"a");
        race(&host, |host| serve(host, 1, b"a"), |host| serve(host, 0, b"b"));
    });
}

#[test]
fn a_reset_overlaps_no_host_thread_s_call() {
    check(3, || {
        let domain = shared(true);
        assert!(try_to_call(&domain));
        race(&domain, try_to_call, |it| it.reset().is_ok());
        race(&domain, |it| it.reset().is_ok(), try_to_call);
        assert!(try_to_call(&domain));
    });
}

fn slots(instance: &Instance) -> Arc<dyn HostThreads> {
    instance.member.as_ref().unwrap().slots.as_ref().unwrap().upgrade().unwrap()
}

/// Gets a host thread a thread of the module's, as its first call does.
fn attach(instance: &mut Instance) {
    if matches!(instance.member.as_ref().unwrap().role, Role::Unattached) {
        slots(instance).prepare_call(instance).unwrap();
    }
}

/// Tries for the bias and then makes a call, as the loader does. Says whether that ran biased.
fn call_with_bias(domain: &SharedDomain) -> bool {
    let Ok(mut guest) = domain.enter() else { return false };
    attach(&mut guest);
    slots(&guest).try_bias(&|| false);
    let member = guest.member.as_ref().unwrap();
    let is_biased = member.threads.bias.start_running(member.owner, &guest.task);
    if is_biased {
        guest.memory.use_alone();
        guest.task.stop_running_biased();
    }
    is_biased
}

#[test]
fn no_other_thread_is_inside_while_one_runs_biased() {
    check(2, || {
        let domain = shared(true);
        assert!(call_with_bias(&domain));
        race(&domain, call_with_bias, try_to_call);
    });
    check(2, || _ = race(&shared(true), call_with_bias, call_with_bias));
    check(2, || {
        let domain = shared(true);
        assert!(call_with_bias(&domain));
        race(&domain, call_with_bias, |it| it.reset().is_ok());
    });
}

#[test]
fn a_module_s_own_thread_wakes_during_no_biased_run() {
    fn wake_during_a_call(domain: &SharedDomain) {
        let guest = domain.enter().unwrap();
        let (threads, memory) = (guest.threads().unwrap().clone(), guest.memory.clone());
        drop(guest);
        let own_thread = spawn(move || {
            threads.bias.note_waking();
            threads.revoke_bias().unwrap();
            memory.use_beside_others();
            threads.bias.note_sleeping();
        });
        call_with_bias(domain);
        own_thread.join().unwrap();
        assert!(call_with_bias(domain), "a thread that sleeps keeps the bias from the host");
    }
    check(3, || wake_during_a_call(&shared(true)));
    check(3, || {
        let domain = shared(true);
        assert!(call_with_bias(&domain));
        wake_during_a_call(&domain);
    });
}

#[test]
fn a_reset_that_is_refused_keeps_no_thread_out() {
    check(2, || {
        let domain = shared(true);
        assert!(try_to_call(&domain));
        let clone = domain.clone();
        spawn(move || std::mem::forget(clone.enter().unwrap())).join().unwrap();
        let (has_called, reset) = race(&domain, try_to_call, |it| it.reset());
        assert!(has_called && matches!(reset, Err(Error::Busy)));
    });
}

#[test]
fn new_host_threads_use_the_domain_s_first_thread_in_turn() {
    check(2, || {
        let first_call = |domain: &SharedDomain| attach(&mut domain.enter().unwrap());
        race(&shared(true), first_call, first_call);
    });
}

#[test]
fn a_call_that_starts_as_the_watchdog_ends_is_still_timed() {
    check(1, || {
        let (domain, woken) = (domain(Config { timeout: Some(Duration::ZERO), ..Config::default() }), &*signals::WOKEN);
        watchdog::ensure_running().unwrap();
        let dismissal = spawn(watchdog::dismiss_if_idle);
        in_a_call(&domain, || {
            dismissal.join().unwrap();
            let attention = &Thread::current().gates.watch.attention;
            attention.store(false, std::sync::atomic::Ordering::Relaxed);
            crate::spawn::tick();
            while checkpoint().is_ok() {
                woken.wait();
            }
        });
        watchdog::dismiss_if_idle();
    });
}

#[test]
fn a_stop_misses_no_call() {
    check(2, || {
        let domain = domain(Config { has_threads: true, ..Config::default() });
        let (threads, _) = (domain.0.threads().unwrap().clone(), &*signals::WOKEN);
        watchdog::ensure_running().unwrap();
        let clone = threads.clone();
        let stop = spawn(move || clone.stop(&Error::Invalid, &Default::default()));
        in_a_call(&domain, || {
            let is_admitted = threads.admits_call();
            stop.join().unwrap();
            assert!(!is_admitted || checkpoint().is_err());
            assert!(matches!(threads.take_error(&domain.0.task), Some(Error::Invalid)));
        });
        watchdog::dismiss_if_idle();
    });
}

#[test]
fn a_fork_sees_no_change_that_is_half_done() {
    check(3, || {
        drop(fork::postpone());
        fork::begin();
        fork::end_in_parent();
        let copy = |memory: &UnsafeCell<()>| {
            fork::begin();
            memory.with(|_| ());
            fork::end_in_parent();
        };
        let change = |memory: &UnsafeCell<()>| {
            let _outer = fork::postpone();
            drop(fork::postpone());
            memory.with_mut(|_| ());
        };
        race(&Arc::new(UnsafeCell::new(())), copy, change);
    });
}
