//! The child of a fork, made while other threads are using the loader.

mod common;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::scope;
use std::time::{Duration, Instant};

use common::peers::*;
use sfi_loader::{
    Domain, Error, FaultKind, Grant, HostFunction, Module, Pool, Protect, Region, SharedDomain, Signature,
};

static THREADS: LazyLock<Module> =
    LazyLock::new(|| common::build("threads", "threads", &["--import=next", "--threads"]));

// What `act` does in `threads.c`.
const RETURN: u64 = 0;
const SPIN: u64 = 1;
const CRASH: u64 = 5;
const ASK: u64 = 8;
const REMAP: u64 = 10;

/// These tests' own locks are not safe in a child, so the modules are built before any fork.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    let _built = (&*PEER, &*THREADS);
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn in_child(body: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child runs `body` and exits, and `status` is there to be written.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(common::HANG.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into())
            }
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0, "the child hung, crashed or failed");
}

/// Has many children each run `child`, while two other threads keep running `load`.
fn fork_during(load: impl Fn() + Sync, child: impl Fn()) {
    let (is_done, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    scope(|scope| {
        let work = || {
            while !is_done.load(Relaxed) {
                load();
                rounds.fetch_add(1, Relaxed);
            }
        };
        let workers = [scope.spawn(work), scope.spawn(work)];
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut children = 0;
            while (children < 100 || rounds.load(Relaxed) < 100) && !workers.iter().any(|it| it.is_finished()) {
                in_child(&child);
                children += 1;
            }
        }));
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
}

/// Runs `body` while another thread is stopped in the function that `hold` is given.
fn while_held(hold: impl FnOnce(&dyn Fn()) + Send, body: impl FnOnce()) {
    let barrier = Barrier::new(2);
    scope(|scope| {
        scope.spawn(|| hold(&|| (0..2).for_each(|_| _ = barrier.wait())));
        barrier.wait();
        let outcome = catch_unwind(AssertUnwindSafe(body));
        barrier.wait();
        outcome.unwrap();
    });
}

#[test]
fn a_busy_pool_serves_every_key() {
    let (_alone, pool, config, turn) = (alone(), Pool::new(3), config(), AtomicU64::new(0));
    let serve = |key: u8| call(&pool.get(&PEER, &[key], &config).unwrap(), "add", &[1, 2]);
    fork_during(
        || _ = serve(turn.fetch_add(1, Relaxed) as u8 % 5),
        || {
            (0..5).for_each(|key| assert_eq!(serve(key).unwrap(), 3));
            let _all = [5, 6, 7].map(|key| pool.get(&PEER, &[key], &config).unwrap());
        },
    );
    fork_during(|| _ = (pool.len(), pool.evict(&PEER, b"none")), || assert_eq!(serve(0).unwrap(), 3));
}

#[test]
fn a_key_gets_a_new_domain_only_if_a_lost_thread_was_in_its_own() {
    let (_alone, pool, config) = (alone(), Pool::new(1), config());
    let get = |key: &[u8]| pool.get(&PEER, key, &config).unwrap();
    let finds = |kept| {
        in_child(|| {
            assert_eq!(call(&get(b"a"), "keep", &[0]).unwrap(), kept);
            get(b"b");
        })
    };
    call(&get(b"a"), "keep", &[7]).unwrap();
    while_held(|stop| (get(b"a"), stop()).1, || finds(7));
    while_held(|stop| (get(b"a").enter().unwrap(), stop()).1, || finds(0));
    let make = |stop: &dyn Fn()| {
        stop();
        Ok(peer("slow"))
    };
    pool.evict(&PEER, b"a");
    while_held(|stop| _ = pool.get_with(&PEER, b"a", || make(stop)), || finds(0));
}

#[test]
fn the_leases_of_the_thread_that_forked_go_on() {
    let (_alone, pool, config) = (alone(), Pool::new(2), config());
    let get = |key: &[u8]| pool.get(&PEER, key, &config);
    let (own, handed_over) = (get(b"a").unwrap(), scope(|scope| scope.spawn(|| get(b"b")).join()).unwrap().unwrap());
    let check = || {
        let _other = get(b"c").unwrap();
        assert!(matches!(get(b"d"), Err(Error::PoolFull(2))));
        assert!(call(&own, "nothing", &[]).is_ok() && call(&handed_over, "nothing", &[]).is_ok());
    };
    in_child(check);
    in_child(|| in_child(check));
}

#[test]
fn a_domain_that_a_lost_thread_was_in_can_be_closed() {
    let (_alone, domain) = (alone(), peer("lost"));
    let close = || {
        assert!(matches!(domain.enter(), Err(Error::Busy)));
        domain.close().unwrap();
        assert!(matches!(domain.enter(), Err(Error::Closed)));
    };
    while_held(
        |stop| (domain.enter().unwrap(), stop()).1,
        || {
            in_child(close);
            // A new thread often gets the stack, and so the id, of one that was lost.
            in_child(|| scope(|scope| scope.spawn(|| in_child(close)).join().unwrap()));
        },
    );
}

/// Runs `body` on a new thread that has the `pthread_t`, and so the stack and control block, of a lost one.
fn on_successor(lost: &AtomicU64, body: impl Fn() + Sync) {
    fn search(lost: u64, body: &(dyn Fn() + Sync), tries: u32) {
        assert!(tries > 0, "no new thread got the lost one's stack");
        // Each that misses stays alive, so that the next gets another stack.
        let attempt = || if own_pthread() == lost { body() } else { search(lost, body, tries - 1) };
        scope(|scope| scope.spawn(attempt).join().unwrap());
    }
    search(lost.load(Relaxed), &body, 100);
}

fn own_pthread() -> u64 {
    // SAFETY: it only reads this thread's id.
    unsafe { libc::pthread_self() }
}

#[test]
fn a_new_thread_does_not_inherit_a_lost_one_s_bias() {
    let (_alone, pool, config, lost) = (alone(), Pool::new(1), config(), AtomicU64::new(0));
    let get = || pool.get(&PEER, b"a", &config).unwrap();
    let domain = get().clone();
    let earn_bias = |stop: &dyn Fn()| {
        lost.store(own_pthread(), Relaxed);
        warm(&domain);
        stop();
    };
    let enter_beside_another = || {
        let _inside = domain.enter().unwrap();
        assert!(scope(|scope| scope.spawn(|| Arc::ptr_eq(&get(), &domain)).join().unwrap()));
    };
    while_held(earn_bias, || in_child(|| on_successor(&lost, enter_beside_another)));
}

#[test]
fn a_new_thread_cannot_borrow_what_a_lost_one_had_lent() {
    let (_alone, domain, lost) = (alone(), peer("lost"), AtomicU64::new(0));
    let lend = |stop: &dyn Fn()| {
        lost.store(own_pthread(), Relaxed);
        SharedDomain::lend(&mut domain.enter().unwrap(), stop);
    };
    let enter = || assert!(matches!(domain.enter(), Err(Error::Busy)));
    while_held(lend, || in_child(|| on_successor(&lost, enter)));
}

#[test]
fn modules_domains_regions_and_links_can_be_made() {
    let (_alone, region) = (alone(), Region::new(1).unwrap());
    let everything = || {
        let (client, server) = (peer("client"), peer("server"));
        bind(&client, link(&server, "add", &Signature::integers(2)));
        assert_eq!(call(&client, "ask", &[1, 2]).unwrap(), 4);
        for region in [&region, &Region::new(1).unwrap()] {
            let address = server.enter().unwrap().share(region, Grant::ReadOnly).unwrap();
            assert_eq!(call(&server, "load", &[address]).unwrap(), 0);
        }
    };
    fork_during(everything, everything);
}

#[test]
fn a_fault_can_be_reported_while_its_first_report_is_being_made() {
    let _alone = alone();
    let bytes = PEER.image().bytes();
    let fault = || {
        let module = Module::from_bytes("peer", bytes.into(), Protect::All).unwrap();
        call(&peer_of(&module, &config()), "load", &[0]).unwrap_err()
    };
    for _ in 0..20 {
        let error = fault();
        let report = || assert!(format!("{:#}", error.fault().unwrap()).contains("load"));
        let has_begun = AtomicBool::new(false);
        scope(|scope| {
            scope.spawn(|| (has_begun.store(true, Relaxed), report()));
            while !has_begun.load(Relaxed) {
                std::thread::yield_now();
            }
            in_child(report);
        });
    }
}

#[test]
fn time_limits_work_while_threads_come_and_go() {
    let _alone = alone();
    let timed = in_time(|| Domain::new(&PEER, config().timeout(Duration::from_millis(2))));
    let (timed, threaded) = (Arc::new(SharedDomain::new(timed)), peer_of(&THREADS, &config()));
    fork_during(
        || {
            scope(|scope| scope.spawn(|| ()).join().unwrap());
            call(&threaded, "come_and_go", &[1]).unwrap();
        },
        || assert_eq!(call(&timed, "spin", &[]).unwrap_err().fault().unwrap().kind(), FaultKind::Timeout),
    );
}

#[test]
fn a_domain_s_own_threads_leave_none_of_its_locks_held() {
    let _alone = alone();
    let mut domain = Domain::new(&THREADS, &config()).unwrap();
    let block = domain.allocate(8).unwrap();
    domain.call(THREADS.function("new_pages").unwrap(), []).unwrap();
    domain.call(THREADS.function("start").unwrap(), [REMAP]).unwrap();
    for _ in 0..100 {
        in_child(|| {
            domain.memory_mut().write(block, b"child").unwrap();
            domain.rebind("next", HostFunction::constant(1)).unwrap();
        });
    }
}

fn on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    scope(|scope| scope.spawn(body).join().unwrap())
}

fn is_refused(domain: &Peer) -> bool {
    matches!(call(domain, "nothing", &[]), Err(Error::Invalid(why)) if why.contains("fork"))
}

/// Starts threads of both kinds, runs into a deadline, and resets.
fn use_fully(domain: &Peer) {
    for _ in 0..2 {
        assert_eq!(call(domain, "run", &[ASK]).unwrap(), 1);
        assert_eq!(on_new_thread(|| call(domain, "swap_own", &[1]).unwrap()), 42);
        call(domain, "start", &[SPIN]).unwrap();
        let mut guest = domain.enter().unwrap();
        guest.set_deadline(Some(Instant::now() + Duration::from_millis(1)));
        let error = guest.call(THREADS.function("act").unwrap(), [SPIN]).unwrap_err();
        assert_eq!(error.fault().unwrap().kind(), FaultKind::Timeout);
        drop(guest);
        domain.reset().unwrap();
    }
    domain.close().unwrap();
}

#[test]
fn a_domain_with_threads_goes_on_if_the_others_were_outside() {
    let (_alone, domain) = (alone(), peer_of(&THREADS, config().thread_limit(3)));
    call(&domain, "swap_own", &[7]).unwrap();
    call(&domain, "run", &[RETURN]).unwrap();
    let earn_bias = |stop: &dyn Fn()| {
        (0..600).for_each(|_| _ = call(&domain, "swap_own", &[1]).unwrap());
        stop();
    };
    let check = || {
        assert_eq!(call(&domain, "swap_own", &[8]).unwrap(), 7);
        assert_eq!((call(&domain, "destructors", &[]).unwrap(), domain.enter().unwrap().thread_count()), (1, 1));
        use_fully(&domain);
    };
    while_held(earn_bias, || {
        in_child(check);
        in_child(|| in_child(check));
        // The grandchild's threads may get the stack that `domain` is on.
        in_child(|| on_new_thread(|| in_child(|| use_fully(&domain.clone()))));
        assert_eq!(call(&domain, "destructors", &[]).unwrap(), 0);
    });
}

#[test]
fn a_domain_with_threads_is_refused_if_another_was_inside() {
    let (_alone, domain) = (alone(), peer_of(&THREADS, &config()));
    let check = || {
        assert!(is_refused(&domain) && domain.reset().is_err());
        in_child(|| assert!(is_refused(&domain)));
        domain.close().unwrap();
    };
    while_held(|stop| (domain.enter().unwrap(), stop()).1, || in_child(check));
    in_child(|| use_fully(&domain));
}

#[test]
fn a_thread_that_the_module_has_joined_is_no_obstacle() {
    let (_alone, mut domain) = (alone(), Domain::new(&THREADS, &config()).unwrap());
    let run = THREADS.function("run").unwrap();
    for _ in 0..100 {
        domain.call(run, [RETURN]).unwrap();
        in_child(|| {
            assert_eq!(domain.call(run, [ASK]).unwrap(), 1);
            domain.reset().unwrap();
        });
    }
    domain.call(run, [CRASH]).unwrap_err();
    domain.reset().unwrap();
    in_child(|| assert_eq!(domain.call(run, [ASK]).unwrap(), 1));
}

#[test]
fn a_call_with_threads_goes_on_in_the_child_of_its_host_function() {
    let (_alone, domain) = (alone(), peer_of(&THREADS, &config()));
    // SAFETY: the child returns to the test, which ends it.
    bind(&domain, HostFunction::new(|_, _| Ok(unsafe { libc::fork() } as u64)));
    in_child(|| {
        let (child, mut status) = (call(&domain, "ask", &[]).unwrap() - 1, 0);
        if child != 0 {
            // SAFETY: it writes `status`.
            unsafe { libc::waitpid(child as i32, &mut status, 0) };
        }
        assert_eq!(status, 0);
        bind(&domain, HostFunction::constant(0));
        use_fully(&domain);
    });
}

#[test]
fn a_busy_domain_with_threads_is_either_whole_or_refused() {
    let (_alone, domain, turn) = (alone(), peer_of(&THREADS, &config()), AtomicU64::new(0));
    let load = || {
        // A reset and a call may each find the domain busy with the other.
        let _ = match turn.fetch_add(1, Relaxed) % 8 {
            0 => domain.reset().map(|()| 0),
            1 | 2 => call(&domain, "come_and_go", &[2]),
            3 | 4 => on_new_thread(|| call(&domain, "swap_own", &[1])),
            _ => call(&domain, "swap_own", &[1]),
        };
        std::thread::sleep(Duration::from_micros(300));
    };
    fork_during(load, || {
        if !is_refused(&domain) {
            use_fully(&domain);
        }
    });
}

#[test]
fn a_domain_with_threads_is_whole_while_others_are_busy() {
    let (_alone, idle, busy) = (alone(), peer_of(&THREADS, &config()), peer_of(&THREADS, &config()));
    let load = || {
        call(&busy, "come_and_go", &[2]).unwrap();
        call(&peer_of(&THREADS, &config()), "nothing", &[]).unwrap();
    };
    while_held(|stop| (call(&idle, "swap_own", &[1]).unwrap(), stop()).1, || fork_during(load, || use_fully(&idle)));
}
