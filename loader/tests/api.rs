//! What is particular to the Rust API. `tests/loader/` tests the rest, from Python and C.

mod common;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Barrier, LazyLock};
use std::time::{Duration, Instant};

use sfi_loader::{
    Arguments, Config, Domain, Error, FaultKind, Function, Grant, HostFunction, Module, Protect, SharedDomain, Verdict,
};

static MODULE: LazyLock<Module> = LazyLock::new(|| common::build("library", "library", &["-lm"]));

fn function(name: &str) -> Function {
    MODULE.function(name).unwrap()
}

fn domain() -> Domain {
    Domain::new(&MODULE, &Config::new()).unwrap()
}

#[test]
fn a_callback_uses_the_domain_that_called_it() {
    let mut domain = domain();
    let callback = HostFunction::new(|guest, [value, ..]| {
        let cell = guest.allocate(8)?;
        guest.memory_mut().write(cell, &value.to_le_bytes())?;
        Ok(2 * guest.call(function("load"), [cell])?)
    });
    let pointer = domain.add_callback(callback).unwrap();
    assert_eq!(domain.call(function("apply"), [pointer, 20]).unwrap(), 41);
}

#[test]
fn a_general_call_passes_vectors() {
    let mut arguments = Arguments { integer: [2, 0, 0, 0, 0, 0], sse_count: 2, ..Arguments::default() };
    (arguments.sse[0][0], arguments.sse[1][0]) = (1.5f64.to_bits(), 2f64.to_bits());
    let results = domain().call_with(function("sum_doubles"), &arguments, &[], 0).unwrap();
    assert_eq!(f64::from_bits(results.sse[0][0]), 3.5);
}

#[test]
fn stack_arguments_that_do_not_fit_are_an_error() {
    let outcome = domain().call_with(function("add"), &Arguments::default(), &vec![0; 9 << 20], 0);
    assert!(matches!(outcome, Err(Error::BadRange { .. })));
}

#[test]
fn a_panic_goes_round_the_domain_and_not_through_it() {
    let mut config = Config::new();
    config.hook(|call, _| if call.name() == Some("getppid") { panic!("in a hook") } else { Verdict::Pass });
    let mut domain = Domain::new(&MODULE, &config).unwrap();
    for (name, message) in [("apply", "in a callback"), ("spin_on_syscalls", "in a hook")] {
        let pointer = domain.add_callback(HostFunction::new(|_, _| panic!("in a callback"))).unwrap();
        let payload = catch_unwind(AssertUnwindSafe(|| domain.call(function(name), [pointer]))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&message));
        assert!(matches!(domain.call(function("add"), []), Err(Error::NeedsReset)));
        domain.reset().unwrap();
    }
}

#[test]
fn a_function_serves_only_its_own_module() {
    let other = Module::from_bytes("other", MODULE.image().bytes().to_vec(), Protect::All).unwrap();
    assert!(matches!(domain().call(other.function("add").unwrap(), []), Err(Error::Invalid(_))));
}

#[test]
fn domains_are_inside_at_the_same_time() {
    let barrier = Arc::new(Barrier::new(4));
    let meet = HostFunction::new(move |_, _| Ok(barrier.wait().is_leader().into()));
    let threads = [(); 4].map(|()| {
        let mut domain = domain();
        let pointer = domain.add_callback(meet.clone()).unwrap();
        std::thread::spawn(move || domain.call(function("apply"), [pointer]).unwrap())
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap()).iter().sum::<u64>(), 5);
}

#[test]
fn a_poll_runs_during_a_long_call_and_can_end_it() {
    let (polls, armed) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let mut config = Config::new();
    let step = armed.clone();
    config.poll(move || if polls.fetch_add(step.load(Relaxed), Relaxed) < 3 { Ok(()) } else { Err("enough".into()) });
    let mut domain = Domain::new(&MODULE, &config).unwrap();
    armed.store(1, Relaxed);
    assert!(matches!(domain.call(function("spin"), []), Err(Error::Host(error)) if error.to_string() == "enough"));
}

#[test]
fn another_domain_s_exit_is_not_the_program_s() {
    let mut config = Config::new();
    config.import("host_value", HostFunction::new(|_, _| Ok(domain().call(function("exits"), [0])?)));
    let error = Domain::run(&common::build("client", "client", &["--import=host_value"]), &config).unwrap_err();
    assert_eq!(error.fault().unwrap().module().name(), MODULE.name());
    Domain::new(error.fault().unwrap().module().as_ref(), &Config::new()).unwrap();
}

#[test]
fn a_fault_outlives_its_domain() {
    let error = domain().call(function("divide"), [1, 0]).unwrap_err();
    let fault = error.fault().unwrap();
    assert_eq!(fault.kind(), FaultKind::DivisionByZero);
    assert_eq!(fault.backtrace()[0].function.as_ref().unwrap().0, "divide");
}

#[test]
fn a_borrower_that_outstays_its_loan_stops_the_domain_and_keeps_its_views() {
    let (shared, region) = (SharedDomain::new(domain()), sfi_loader::Region::new(4096).unwrap());
    let mut lender = shared.enter().unwrap();
    let address = lender.share(&region, sfi_loader::Grant::ReadOnly).unwrap();
    let borrower = std::cell::OnceCell::new();
    let mut seen = None;
    let outstay = || seen = Some(borrower.get_or_init(|| shared.enter().unwrap()).memory().view(address, 64).unwrap());
    let loan = std::panic::AssertUnwindSafe(|| SharedDomain::lend(&mut lender, outstay));
    assert!(std::panic::catch_unwind(loan).is_err() && lender.needs_reset());
    let _ = lender.unshare(&region);
    let _reused = vec![vec![0xff_u8; 64]; 16];
    assert_eq!(seen.unwrap(), [0; 64]);
    drop((borrower, lender));
    shared.reset().unwrap();
}

#[test]
fn a_shared_domain_has_one_user_with_or_without_its_bias() {
    let shared = SharedDomain::new(domain());
    let from_another_thread = || std::thread::scope(|scope| scope.spawn(|| shared.enter().is_ok()).join().unwrap());
    for entries in [1, 1000, 1, 1000] {
        (0..entries).for_each(|_| drop(shared.enter().unwrap()));
        let mut entered = shared.enter().unwrap();
        assert!(shared.enter().is_err() && shared.reset().is_err() && !from_another_thread());
        SharedDomain::lend(&mut entered, || {
            let _borrowed = shared.enter().unwrap();
            assert!(shared.enter().is_err() && shared.close().is_err() && !from_another_thread());
        });
        drop(entered);
        assert!(from_another_thread());
    }
}

static FILES: LazyLock<Module> = LazyLock::new(|| common::build("files", "files", &[]));

fn with_paths(domain: &mut Domain, function: &str, paths: [&str; 2]) -> Result<u64, Error> {
    let addresses = paths.map(|path| {
        let address = domain.allocate(path.len() + 1).unwrap();
        domain.memory_mut().write(address, &[path.as_bytes(), b"\0"].concat()).unwrap();
        address
    });
    domain.call(FILES.function(function).unwrap(), addresses)
}

#[test]
fn files_are_given_and_taken_back_and_closing_flushes_through_a_hook() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut config = Config::new();
    config.hook(|_, _| Verdict::Pass).directory_as(env!("CARGO_MANIFEST_DIR"), "/crate", Grant::ReadOnly).unwrap();
    let mut domain = Domain::new(&FILES, config.system().unwrap()).unwrap();
    assert_eq!(domain.add_file("/out", writer.into()).unwrap(), 3);
    domain.add_bytes("/in", b"first\n").unwrap();
    assert_eq!(with_paths(&mut domain, "copy_line", ["/in", "/out"]).unwrap(), 1);
    assert!(domain.remove_file("/in"));
    assert_eq!(with_paths(&mut domain, "copy_line", ["/in", "/out"]).unwrap(), 0);
    assert!(domain.refusals()[0].contains("\"/in\""));
    assert_eq!(with_paths(&mut domain, "copy_line", ["/crate/Cargo.toml", "/out"]).unwrap(), 1);
    domain.close().unwrap();
    let output = std::io::read_to_string(&mut reader).unwrap();
    assert_eq!(output.lines().collect::<BTreeSet<_>>(), ["first", "[package]"].into());
}

#[test]
fn closing_reports_output_that_is_lost() {
    let mut domain = Domain::new(&FILES, Config::new().file("/dev/full", Grant::Writable).unwrap()).unwrap();
    domain.add_bytes("/in", b"line").unwrap();
    with_paths(&mut domain, "copy_line", ["/in", "/dev/full"]).unwrap();
    assert!(matches!(domain.close(), Err(Error::System { source, .. }) if source.kind() == ErrorKind::StorageFull));
}

#[test]
fn a_timer_reaches_a_domain_that_has_no_limits() {
    let mut domain = Domain::new(&FILES, &Config::new()).unwrap();
    for name in ["start_timer_and_pause", "spin_until_tick"] {
        assert_eq!(domain.call(FILES.function(name).unwrap(), []).unwrap(), 1);
    }
}

#[test]
fn a_deadline_covers_many_calls() {
    let mut domain = domain();
    domain.set_deadline(Some(Instant::now() + Duration::from_millis(10)));
    let error = std::iter::repeat_with(|| domain.call(function("add"), [1, 2])).find_map(Result::err).unwrap();
    assert_eq!(error.fault().unwrap().kind(), FaultKind::Timeout);
}
