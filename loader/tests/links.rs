//! Calls between domains, their tables and wrappers.

mod common;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use common::peers::*;
use sfi_loader::{Description, Entries, Entry, Error, FaultKind, Grant, HostFunction, Region, Signature, Wrapper};

/// Runs a test on the loader's own way between domains, on the gate's, and on the gate's under a time limit.
fn each_way(test: impl Fn(&Peer, &Peer)) {
    for (is_warm, has_limit) in [(false, false), (true, false), (true, true)] {
        let mut config = config();
        if has_limit {
            config.timeout(Duration::from_secs(60));
        }
        let [client, server] = ["client", "server"].map(|name| peer_of(&PEER, config.name(name)));
        if is_warm {
            warm(&server);
        }
        test(&client, &server);
        client.close().unwrap();
    }
}

fn integers(count: usize) -> Signature {
    Signature::integers(count)
}

fn needs_reset(peer: &Peer) -> bool {
    peer.enter().unwrap().needs_reset()
}

#[test]
fn only_what_the_signature_names_crosses() {
    each_way(|client, server| {
        bind(client, link(server, "add", &integers(2)));
        assert_eq!(call(client, "ask", &[40, 2]).unwrap(), 43);
        bind(client, link(server, "add", &Signature { integers: vec![4], ..integers(0) }));
        assert_eq!(call(client, "ask", &[1 << 32 | 5, 2]).unwrap(), 6);
        bind(client, link(server, "add", &Signature { integer_results: vec![4], ..integers(2) }));
        assert_eq!(call(client, "ask", &[1 << 32, 2]).unwrap(), 3);
    });
}

#[test]
fn neither_side_sees_the_other_s_registers() {
    each_way(|client, server| {
        bind(client, link(server, "seen", &integers(1)));
        assert_eq!(call(client, "leak", &[0x1234_5678_9abc]).unwrap(), 0);
        // The probe does notice what is let through: two more registers in, and one more out.
        bind(client, link(server, "seen", &Signature { integer_results: vec![8, 8], ..integers(3) }));
        assert_eq!(call(client, "leak", &[0x1234_5678_9abc]).unwrap(), 3);
    });
}

#[test]
fn vectors_and_x87_results_cross() {
    each_way(|client, server| {
        let scale = link(server, "scale", &Signature { vectors: vec![8], vector_results: vec![8], ..integers(1) });
        let third = link(server, "third", &Signature { x87_results: 1, ..integers(1) });
        let [scale, third] = [scale, third].map(|to| client.enter().unwrap().add_callback(to).unwrap());
        assert_eq!(call(client, "apply_scale", &[scale]).unwrap(), 10);
        assert_eq!(call(client, "apply_third", &[third]).unwrap(), 1_000_000_000_000_000_000);
    });
}

#[test]
fn a_callee_may_wake_its_floating_point_state() {
    each_way(|client, server| {
        bind(client, link(server, "use_x87", &integers(1)));
        assert_eq!(call(client, "ask_often", &[5000, 8]).unwrap(), 20_000);
    });
}

#[test]
fn constants_go_where_the_caller_cannot_put_anything() {
    each_way(|client, server| {
        let weighed = |to| {
            bind(client, to);
            call(client, "ask", &[1, 2, 3, 4, 5, 6]).unwrap() - 1
        };
        assert_eq!(weighed(link(server, "add", &integers(1)).with_constant(70)), 71);
        assert_eq!(weighed(link(server, "weigh", &integers(6)).with_constant(9)), 6_543_219);
        assert_eq!(weighed(link(server, "weigh", &integers(5)).with_constant(9).with_constant(8)), 5_432_189);
        let signature = Signature { constants: vec![(1, 8), (6, 9)], ..integers(5) };
        assert_eq!(weighed(link(server, "weigh", &signature)), 9_543_281);
        assert_eq!(weighed(HostFunction::new(|_, [a, b, ..]| Ok(10 * a + b)).with_constant(7)), 71);
        assert_eq!(weighed(HostFunction::constant(12)), 12);
        let gap = Signature { constants: vec![(3, 0)], ..integers(1) };
        assert!(HostFunction::link(server, PEER.function("add").unwrap(), &gap).is_err());
    });
}

#[test]
fn a_fault_names_its_domain_and_spares_those_outside_the_call() {
    each_way(|client, server| {
        let (other, spare) = (peer("other"), peer("spare"));
        bind(client, link(server, "divide", &integers(2)));
        bind(&other, link(server, "divide", &integers(2)));
        call(&other, "keep", &[77]).unwrap();
        let error = call(client, "ask", &[1, 0]).unwrap_err();
        let fault = error.fault().unwrap();
        assert_eq!((fault.kind(), fault.base()), (FaultKind::DivisionByZero, server.base()));
        assert!(error.to_string().starts_with("server: "), "{error}");
        assert_eq!([client, server, &other].map(needs_reset), [true, true, false]);

        bind(&other, link(&spare, "divide", &integers(2)));
        assert_eq!(call(&other, "ask", &[6, 2]).unwrap(), 4);
        assert_eq!(call(&other, "keep", &[0]).unwrap(), 77);

        client.reset().unwrap();
        let error = call(client, "ask", &[6, 2]).unwrap_err();
        assert!(matches!(error.root(), Error::NeedsReset));
        assert!(error.to_string().starts_with("client could not call server"));
        [client, server].iter().for_each(|peer| peer.reset().unwrap());
        assert_eq!(call(client, "ask", &[6, 2]).unwrap(), 4);
        server.close().unwrap();
        assert!(matches!(call(client, "ask", &[6, 2]).unwrap_err().root(), Error::Closed));
    });
}

#[test]
fn either_side_s_time_limit_ends_the_call() {
    let is_ended_in_the_server = |is_warm, limited| {
        let [client, server] = [0, 1].map(|index| match index == limited {
            true => peer_of(&PEER, config().timeout(Duration::from_millis(200))),
            false => peer("patient"),
        });
        bind(&client, link(&server, "spin", &integers(0)));
        if is_warm {
            warm(&server);
        }
        let start = Instant::now();
        let error = call(&client, "ask", &[]).unwrap_err();
        assert!(start.elapsed() >= Duration::from_millis(200));
        assert_eq!(error.fault().unwrap().kind(), FaultKind::Timeout);
        error.fault().unwrap().base() == server.base()
    };
    for (is_warm, limited) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        // The machine may stall before the call has got that far.
        assert!((0..10).any(|_| is_ended_in_the_server(is_warm, limited)));
    }
}

#[test]
fn a_callee_s_time_limit_is_for_each_of_its_calls() {
    in_time(|| {
        let (client, server) = (peer("client"), peer_of(&PEER, config().timeout(Duration::from_millis(200))));
        bind(&client, link(&server, "add", &integers(2)));
        let mut count = 1 << 20;
        loop {
            let start = Instant::now();
            assert_eq!(call(&client, "ask_often", &[count, 1, 1])?, 2 * count);
            if start.elapsed() >= Duration::from_millis(300) {
                return Ok(());
            }
            count *= 2;
        }
    });
}

#[test]
fn a_callee_can_be_cancelled() {
    each_way(|client, server| {
        let canceller = server.enter().unwrap().canceller();
        bind(client, link(server, "spin", &integers(0)));
        std::thread::scope(|scope| {
            scope.spawn(|| while !canceller.cancel() {});
            assert_eq!(call(client, "ask", &[]).unwrap_err().fault().unwrap().kind(), FaultKind::Cancelled);
        });
        assert!(!canceller.cancel());
    });
}

#[test]
fn cycles_work_and_endless_ones_are_an_error_on_any_stack() {
    let _ = &*PEER;
    for size in [64 << 10, 256 << 10, 8 << 20, 1 << 30] {
        let test = || {
            each_way(|client, server| {
                bind(client, link(server, "count_down", &integers(1)));
                bind(server, link(client, "count_down", &integers(1)));
                assert_eq!(call(client, "count_down", &[7]).unwrap(), 7);
                assert!(matches!(call(client, "count_down", &[u64::MAX]).unwrap_err().root(), Error::TooDeep));
                [client, server].iter().for_each(|peer| peer.reset().unwrap());
                bind(client, link(client, "count_down", &integers(1)));
                assert_eq!(call(client, "count_down", &[7]).unwrap(), 7);
            })
        };
        std::thread::Builder::new().stack_size(size).spawn(test).unwrap().join().unwrap();
    }
}

#[test]
fn a_cycle_leaves_the_outer_call_its_stack() {
    each_way(|client, server| {
        bind(client, link(server, "sum_down", &integers(1)));
        bind(server, link(client, "sum_down", &integers(1)));
        assert_eq!([10, 5].map(|count| call(client, "sum_down", &[count]).unwrap()), [55, 15]);
    });
}

#[test]
fn a_time_limit_reaches_a_module_that_stays_in_its_gates() {
    let ride = |client: Peer, rounds| {
        let gate = client.enter().unwrap().add_callback(HostFunction::constant(0)).unwrap();
        call(&client, "ride", &[gate, rounds])
    };
    ride(peer("patient"), 1).unwrap();
    let error = ride(peer_of(&PEER, config().timeout(Duration::from_millis(200))), 2000).unwrap_err();
    assert_eq!(error.fault().unwrap().kind(), FaultKind::Timeout);
}

#[test]
fn so_does_an_interrupt() {
    static TRIES: AtomicU64 = AtomicU64::new(0);
    extern "C" fn handler(_: i32, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
        TRIES.fetch_add(1, Relaxed);
        // SAFETY: it is this handler's own.
        unsafe { sfi_loader::interrupt(context) };
    }
    // SAFETY: zeros are an empty action, and the handler has the type that the flags say.
    let me = unsafe {
        let (sa_sigaction, sa_flags) = (handler as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        let action = libc::sigaction { sa_sigaction, sa_flags, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        libc::pthread_self()
    };
    let (client, is_over) = (peer("client"), AtomicBool::new(false));
    let gate = client.enter().unwrap().add_callback(HostFunction::constant(0)).unwrap();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            while !is_over.load(Relaxed) {
                // SAFETY: that thread waits for this one.
                unsafe { libc::pthread_kill(me, libc::SIGUSR1) };
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = call(&client, "ride", &[gate, 2000]);
        is_over.store(true, Relaxed);
        outcome
    });
    assert_eq!(outcome.unwrap_err().fault().unwrap().kind(), FaultKind::Cancelled);
    // A few are usual. It takes thousands to find the module in its own code.
    assert!(TRIES.load(Relaxed) < 300);
}

#[test]
fn clients_on_several_threads_take_turns_at_one_server() {
    let server = peer("server");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let client = peer("client");
                bind(&client, link(&server, "add", &integers(2)));
                assert_eq!(call(&client, "ask_often", &[20_000, 1, 2]).unwrap(), 60_000);
            });
        }
    });
}

#[test]
fn two_threads_that_wait_for_each_other_get_an_error() {
    let (peers, barrier) = ([peer("one"), peer("two")], Arc::new(Barrier::new(2)));
    let meet = Wrapper::new(move |_| Ok(_ = barrier.wait()));
    for (from, to) in [(0, 1), (1, 0)] {
        bind(&peers[from], link(&peers[to], "nothing", &integers(0)));
        peers[from].enter().unwrap().wrap(Entries::Imports, meet.clone()).unwrap();
    }
    let outcomes = std::thread::scope(|scope| {
        peers.each_ref().map(|peer| scope.spawn(|| call(peer, "ask", &[]))).map(|thread| thread.join().unwrap())
    });
    assert!(outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(|error| matches!(error.root(), Error::Busy))));
}

#[test]
fn a_forked_child_does_not_wait_for_a_thread_that_it_lacks() {
    let (client, server, barrier) = (peer("client"), peer("server"), Barrier::new(2));
    bind(&client, link(&server, "nothing", &integers(0)));
    let mut status = -1;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _inside = server.enter().unwrap();
            (0..2).for_each(|_| _ = barrier.wait());
        });
        barrier.wait();
        // SAFETY: the child only calls the loader, and exits.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(20);
                    let outcome = call(&client, "ask", &[]);
                    libc::_exit(outcome.is_err_and(|error| matches!(error.root(), Error::Busy)).into())
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        barrier.wait();
    });
    assert_eq!(status, 1 << 8);
}

#[test]
fn wrappers_stack_over_every_kind_of_entry() {
    each_way(|client, server| {
        let log = Arc::new(Mutex::new(Vec::new()));
        let logger = |label: &'static str| {
            let log = log.clone();
            Wrapper::new(move |call| {
                call.proceed()?;
                let name = call.name().unwrap_or("callback");
                log.lock().unwrap().push(format!("{label} {name} {}", call.results.integer[0]));
                Ok(())
            })
        };
        let (inner, outer) = (logger("inner"), logger("outer"));
        bind(client, link(server, "add", &integers(2)));
        let mut guest = client.enter().unwrap();
        let pointer = guest.add_callback(HostFunction::constant(5)).unwrap();
        guest.wrap(Entries::Import("next".into()), inner.clone()).unwrap();
        guest.wrap(Entries::All, outer.clone()).unwrap();
        assert!(matches!(guest.wrap(Entries::Import("none".into()), inner.clone()), Err(Error::NoSuchImport { .. })));
        drop(guest);
        let run = || {
            assert_eq!(call(client, "ask", &[1, 2]).unwrap(), 4);
            assert_eq!(call(client, "apply", &[pointer]).unwrap(), 6);
            assert_eq!(call(client, "process_id", &[]).unwrap(), 2);
            std::mem::take(&mut *log.lock().unwrap())
        };
        assert_eq!(run(), ["inner next 3", "outer next 3", "outer callback 5", "outer getpid 2"]);
        assert!(client.enter().unwrap().unwrap(&outer));
        assert_eq!(run(), ["inner next 3"]);

        bind(client, link(server, "seen", &integers(1)));
        assert_eq!(call(client, "leak", &[0x1234_5678_9abc]).unwrap(), 0);
    });
}

#[test]
fn a_wrapper_refuses_redirects_and_recovers() {
    let (client, server) = (peer("client"), peer("server"));
    let wrap = |entries, wrapper| client.enter().unwrap().wrap(entries, wrapper).unwrap();
    let getpid = Entries::Syscall(libc::SYS_getpid as u64);
    let elsewhere = link(&server, "add", &integers(0)).with_constant(30).with_constant(3);
    wrap(getpid.clone(), Wrapper::new(move |call| Ok(call.redirect(&elsewhere)?)));
    assert_eq!(call(&client, "process_id", &[]).unwrap(), 33);
    wrap(
        getpid,
        Wrapper::new(|call| {
            call.refuse(libc::EPERM);
            Ok(())
        }),
    );
    assert_eq!(call(&client, "process_id", &[]).unwrap() as i32, -libc::EPERM);

    bind(&client, link(&server, "divide", &integers(2)));
    let forgiving = Wrapper::new(|call| {
        assert_eq!(call.entry(), Entry::Import("next"));
        call.arguments.integer[0] *= 10;
        if call.proceed().is_err() {
            call.answer(99);
        }
        Ok(())
    });
    wrap(Entries::Imports, forgiving);
    assert_eq!(call(&client, "ask", &[6, 2]).unwrap(), 31);
    assert_eq!(call(&client, "ask", &[6, 0]).unwrap(), 100);
    assert_eq!([&client, &server].map(needs_reset), [false, true]);
}

const DESCRIPTION: &str = r#"{"version": 1, "structs": {}, "refused": {}, "functions": {
    "add": {"arguments": {"integers": [15, 255]}, "results": {"integers": [255]}},
    "load": {"arguments": {"integers": [255]}, "results": {"integers": [255]},
             "pointers": [{"name": "place", "at": 0, "passes": "shared"}]}}}"#;

#[test]
fn a_constant_takes_the_place_of_a_described_function_s_first_argument() {
    let (client, server, description) = (peer("client"), peer("server"), Description::parse(DESCRIPTION).unwrap());
    bind(&client, description.link(&server, "add").unwrap().with_constant(2));
    assert_eq!(call(&client, "ask", &[1 << 40]).unwrap(), (1 << 40) + 3);
    let note = call(&server, "note_address", &[]).unwrap();
    call(&server, "store", &[note, 5]).unwrap();
    bind(&client, description.link(&server, "load").unwrap().with_constant(note));
    assert_eq!(call(&client, "ask", &[]).unwrap(), 6);
}

#[test]
fn a_client_cannot_point_its_server_at_another_client_s_region() {
    let (secret, description) = (Region::new(1).unwrap(), Description::parse(DESCRIPTION).unwrap());
    let lookalike = Region::at(secret.offset(), 1).unwrap();
    secret.write(0, &[41]).unwrap();
    let server = peer_of(&PEER, config().share(&secret, Grant::ReadOnly));
    let outcomes = [Some(&secret), Some(&lookalike), None].map(|region| {
        let client = peer("client");
        region.map(|region| client.enter().unwrap().share(region, Grant::ReadOnly).unwrap());
        bind(&client, description.link(&server, "load").unwrap());
        call(&client, "ask", &[secret.offset().into()]).ok()
    });
    assert_eq!(outcomes, [Some(42), None, None]);
}

#[test]
fn entries_that_are_replaced_during_a_call_are_dropped_once_they_cannot_be_running() {
    each_way(|client, server| {
        let census = Arc::new(());
        let counted = census.clone();
        let churn = HostFunction::new(move |guest, _| {
            for _ in 0..100 {
                let pointer = guest.add_callback(HostFunction::new(|_, _| Ok(1)).keeping(counted.clone()))?;
                assert_eq!(guest.call(PEER.function("apply")?, [pointer])?, 2);
                guest.remove_callback(pointer)?;
            }
            // It replaces itself, and goes on running.
            guest.rebind("next", HostFunction::constant(7))?;
            Ok(Arc::strong_count(&counted) as u64)
        });
        bind(server, churn);
        bind(client, link(server, "ask", &integers(0)));
        assert_eq!(call(client, "ask", &[]).unwrap(), 3 + 2);
        assert_eq!((Arc::strong_count(&census), call(client, "ask", &[]).unwrap()), (1, 7 + 2));
    });
}
