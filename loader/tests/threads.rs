//! Threads inside a domain. `testbins/threads/` has the programs that must agree with native.

mod common;

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::scope;
use std::time::{Duration, Instant};

use common::peers::*;
use sfi_loader::{Config, Domain, Error, FaultKind, Grant, HostFunction, Module, Signature};

static THREADS: LazyLock<Module> =
    LazyLock::new(|| common::build("threads", "threads", &["--import=next", "--threads"]));

// What `act` does.
const RETURN: u64 = 0;
const SPIN: u64 = 1;
const LOCK: u64 = 2;
const SLEEP: u64 = 3;
const READ: u64 = 4;
const CRASH: u64 = 5;
const EXIT: u64 = 6;
const ABORT: u64 = 7;
const ASK: u64 = 8;
const RECURSE: u64 = 9;
const REMAP: u64 = 10;

/// These tests count the process's threads and mappings.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread that has been joined stays listed for a moment.
fn assert_no_domain_threads() {
    assert_no_thread_named("sfi-domain");
}

fn assert_no_thread_named(prefix: &str) {
    let is_a_domain_s = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix))
    };
    let start = Instant::now();
    while std::fs::read_dir("/proc/self/task").unwrap().flatten().any(|task| is_a_domain_s(&task)) {
        assert!(start.elapsed() < common::HANG, "a thread is left");
        std::thread::yield_now();
    }
}

fn library() -> Peer {
    peer_of(&THREADS, &config())
}

fn on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    scope(|scope| scope.spawn(body).join().unwrap())
}

fn kind(outcome: &Result<u64, Error>) -> Option<FaultKind> {
    Some(outcome.as_ref().err()?.fault()?.kind())
}

#[test]
fn host_threads_are_inside_at_once_each_with_its_own_storage() {
    let (_alone, library) = (alone(), &library());
    let visit = |me| {
        assert_eq!(call(library, "swap_own", &[me]).unwrap(), 42);
        let stack = call(library, "meet", &[4]).unwrap();
        assert_eq!(call(library, "swap_own", &[0]).unwrap(), me);
        stack
    };
    let mut stacks = scope(|scope| [1, 2, 3, 4].map(|me| scope.spawn(move || visit(me))).map(|it| it.join().unwrap()));
    stacks.sort();
    assert!(stacks.is_sorted_by(|one, next| next - one > 1 << 20));
    assert_eq!(call(library, "destructors", &[]).unwrap(), 4);
    assert_eq!(library.enter().unwrap().thread_count(), 1);
    call(library, "swap_own", &[5]).unwrap();
    for _ in 0..3 {
        library.reset().unwrap();
        assert_eq!(call(library, "swap_own", &[5]).unwrap(), 42);
    }
}

#[test]
fn the_host_limits_threads_of_both_kinds() {
    let (_alone, library) = (alone(), peer_of(&THREADS, config().thread_limit(3)));
    assert_eq!([(); 3].map(|()| call(&library, "start", &[SLEEP]).unwrap() as i32), [0, 0, libc::EAGAIN]);
    assert!(matches!(on_new_thread(|| call(&library, "nothing", &[])), Err(Error::TooManyThreads(3))));
    call(&library, "nothing", &[]).unwrap();
}

#[test]
fn without_threads_none_starts_and_the_trace_says_why() {
    let _alone = alone();
    let (lines, module) = (Arc::new(Mutex::new(String::new())), common::build("threads", "plain", &["--import=next"]));
    let log = lines.clone();
    let library = peer_of(
        &module,
        config().trace(move |trace| {
            *log.lock().unwrap() += &trace.to_string();
            Ok(())
        }),
    );
    assert_eq!(call(&library, "start", &[RETURN]).unwrap() as i32, libc::EAGAIN);
    assert!(lines.lock().unwrap().contains("EAGAIN (the module was not built with --threads)"));
    let _inside = library.enter().unwrap();
    assert!(matches!(on_new_thread(|| call(&library, "nothing", &[])), Err(Error::Busy)));
}

fn assert_one_fault(errors: &[Error], expected: FaultKind) {
    let is_the_first = |error: &Error| error.fault().zip(errors[0].fault()).is_some_and(|(a, b)| std::ptr::eq(a, b));
    assert!(errors.iter().all(is_the_first), "{errors:?}");
    assert_eq!(errors[0].fault().unwrap().kind(), expected);
}

/// With threads of its own and a host's stuck in each way, `end` stops them all with one error.
fn stop_everything(limit: Option<Duration>, end: impl Fn(&Peer) -> Option<Error>, expected: FaultKind) {
    let ((reader, _writer), mut config) = (std::io::pipe().unwrap(), config());
    config.descriptor(3, reader.into()).unwrap();
    limit.map(|limit| config.timeout(limit));
    let library = &peer_of(&THREADS, &config);
    let ways = [SPIN, LOCK, SLEEP, READ];
    ways.iter().for_each(|&way| assert_eq!(call(library, "start", &[way]).unwrap(), 0));
    let errors: Vec<_> = scope(|scope| {
        let hosts = ways.map(|way| scope.spawn(move || call(library, "act", &[way]).unwrap_err()));
        call(library, "await_arrivals", &[8]).unwrap();
        assert!(matches!(library.reset(), Err(Error::Busy)));
        end(library).into_iter().chain(hosts.map(|host| host.join().unwrap())).collect()
    });
    assert_one_fault(&errors, expected);
    assert!(matches!(call(library, "nothing", &[]), Err(Error::NeedsReset)));
    assert_no_domain_threads();
    library.reset().unwrap();
    assert_eq!(call(library, "run", &[RETURN]).unwrap(), 0);
}

#[test]
fn whatever_stops_one_thread_stops_them_all() {
    let _alone = alone();
    for (way, expected) in [(CRASH, FaultKind::WildAccess), (EXIT, FaultKind::Exit), (ABORT, FaultKind::Abort)] {
        for name in ["act", "run"] {
            stop_everything(None, |library| call(library, name, &[way]).err(), expected);
        }
    }
    stop_everything(None, |library| call(library, "run", &[RECURSE]).err(), FaultKind::StackOverflow);
    stop_everything(Some(Duration::from_secs(1)), |_| None, FaultKind::Timeout);
    let cancel = |library: &Peer| library.enter().unwrap().canceller().cancel();
    stop_everything(None, |library| (!cancel(library)).then_some(Error::Busy), FaultKind::Cancelled);
}

/// Each thread here ends by itself, at about the moment that the first one stops the domain.
#[test]
fn calls_that_fail_together_get_one_error() {
    let (_alone, library) = (alone(), &library());
    for _ in 0..200 {
        let errors = scope(|scope| {
            let crash = || call(library, "meet_and_crash", &[4]).unwrap_err();
            [(); 4].map(|()| scope.spawn(crash)).map(|host| host.join().unwrap())
        });
        assert_one_fault(&errors, FaultKind::WildAccess);
        library.reset().unwrap();
    }
}

#[test]
fn a_fault_between_calls_is_told_to_the_next() {
    let (_alone, library, barrier) = (alone(), library(), Arc::new(Barrier::new(2)));
    let inner = barrier.clone();
    bind(&library, HostFunction::new(move |_, _| Err(format!("late {}", inner.wait().is_leader()).into())));
    call(&library, "start", &[ASK]).unwrap();
    barrier.wait();
    while !library.enter().unwrap().needs_reset() {}
    assert!(matches!(call(&library, "nothing", &[]), Err(Error::Host(error)) if error.to_string().starts_with("late")));
    assert!(matches!(call(&library, "nothing", &[]), Err(Error::NeedsReset)));
}

#[test]
fn reset_and_drop_leave_no_thread() {
    let _alone = alone();
    let mut domain = Domain::new(&THREADS, &config()).unwrap();
    let start = |domain: &mut Domain| {
        assert_eq!(
            [SPIN, LOCK, SLEEP].map(|way| domain.call(THREADS.function("start").unwrap(), [way]).unwrap()),
            [0; 3]
        );
        assert_eq!(domain.thread_count(), 4);
    };
    start(&mut domain);
    domain.reset().unwrap();
    assert_no_domain_threads();
    start(&mut domain);
    drop(domain);
    assert_no_thread_named("sfi-");
}

#[test]
fn the_module_s_threads_reach_the_host_and_other_domains() {
    let (_alone, library, plain) = (alone(), library(), peer("plain"));
    bind(&library, link(&plain, "add", &Signature::integers(2)));
    assert_eq!(call(&library, "run", &[ASK]).unwrap(), 22);
    bind(&library, link(&plain, "ask", &Signature::integers(1)));
    bind(&plain, link(&library, "swap_own", &Signature::integers(1)));
    assert_eq!(call(&library, "run", &[ASK]).unwrap(), 44);
    assert_eq!(call(&plain, "ask", &[7]).unwrap(), 43);
    assert_eq!(call(&library, "swap_own", &[0]).unwrap(), 7);

    let itself = library.clone();
    bind(&library, HostFunction::new(move |_, _| Ok(matches!(itself.reset(), Err(Error::Busy)).into())));
    assert_eq!(call(&library, "run", &[ASK]).unwrap(), 2);
    bind(&library, HostFunction::new(|_, _| panic!("on a module's thread")));
    assert!(matches!(call(&library, "run", &[ASK]), Err(Error::Host(_))));
}

#[test]
fn the_host_s_access_is_sound_while_a_thread_unmaps() {
    let (_alone, library) = (alone(), library());
    let pages = call(&library, "new_pages", &[]).unwrap();
    call(&library, "start", &[REMAP]).unwrap();
    let (start, mut outcomes) = (Instant::now(), [0; 2]);
    while start.elapsed() < Duration::from_millis(500) || outcomes.contains(&0) {
        let mut guest = library.enter().unwrap();
        let memory = guest.memory_mut();
        assert!(memory.view_mut(pages, 1).is_err());
        outcomes[usize::from(memory.view(pages, 1 << 16).is_ok())] += 1;
        let _ = memory.fill(pages, 1 << 16, 0);
        if let Ok(text) = memory.c_string(pages, usize::MAX) {
            assert!(!text.to_bytes().contains(&0));
        }
        if let Ok(bytes) = memory.raw_view(pages, 1 << 16, true) {
            // SAFETY: it stays mapped until the next call.
            (0..16).for_each(|page| unsafe { bytes.add(page << 12).write_volatile(1) });
        }
        drop(guest);
        call(&library, "nothing", &[]).unwrap();
    }
}

#[test]
fn the_child_of_a_fork_that_lacks_a_thread_is_refused_and_can_make_its_own() {
    let (_alone, old) = (alone(), library());
    call(&old, "start", &[SLEEP]).unwrap();
    // SAFETY: the child only calls the loader, and exits.
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let is_refused = matches!(call(&old, "nothing", &[]), Err(Error::Invalid(_))) && old.reset().is_err();
        drop(old);
        let is_right = is_refused && call(&library(), "run", &[RETURN]).is_ok();
        // SAFETY: it ends the child.
        unsafe { libc::_exit((!is_right).into()) }
    }
    // SAFETY: it writes `status`.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn ten_thousand_threads_come_and_go_with_no_leak() {
    let (_alone, library) = (alone(), peer_of(&THREADS, config().thread_limit(8)));
    // The kernel may otherwise fill in a huge page at any time.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let usage = || {
        // statm's figure lags by a batch of pages for each processor.
        let totals = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let kibibytes = totals.split_whitespace().skip_while(|&word| word != "Rss:").nth(1).unwrap();
        let pages = kibibytes.parse::<usize>().unwrap() / 4;
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        [pages, mappings, std::fs::read_dir("/proc/self/fd").unwrap().count()]
    };
    let round = |own, hosts| {
        call(&library, "come_and_go", &[own]).unwrap();
        assert_no_domain_threads();
        (0..hosts).for_each(|_| assert_eq!(on_new_thread(|| call(&library, "swap_own", &[1]).unwrap()), 42));
        usage()
    };
    let (before, after) = (round(500, 100), round(10_000, 2000));
    // A leak of one page or one mapping in ten threads would show. Caches of stacks and arenas do not.
    assert!(after[0] < before[0] + 1000 && after[1] < before[1] + 100 && after[2] <= before[2], "{before:?} {after:?}");
    assert_eq!(call(&library, "destructors", &[]).unwrap(), 2100);
    assert_eq!(library.enter().unwrap().thread_count(), 1);
}

#[test]
fn a_pause_keeps_the_private_words_from_another_domain() {
    let (_alone, other, polls) = (alone(), library(), Arc::new(AtomicU64::new(0)));
    let counted = polls.clone();
    let poll = move || Ok(call(&other, "count_to", &[counted.fetch_add(1, Relaxed)]).map(drop)?);
    let library = peer_of(&THREADS, config().poll(poll));
    while polls.load(Relaxed) < 100 {
        assert_eq!(call(&library, "count_to", &[20_000_000]).unwrap(), 20_000_000);
    }
}

#[test]
fn the_kernel_gets_no_host_address_from_clone_or_futex() {
    let (_alone, library, secret) = (alone(), library(), [const { AtomicU64::new(7) }; 2]);
    let (address, pages) = (secret.as_ptr().addr() as u64, call(&library, "new_pages", &[]).unwrap());
    assert_eq!(call(&library, "futex_at", &[address, libc::FUTEX_WAKE_OP as u64]).unwrap(), 1);
    for stack in [pages + 4096, address + 16] {
        // With the host's address for a stack, it may fault before this returns.
        assert!(call(&library, "clone_at", &[address, stack]).map_or(stack != pages + 4096, |id| id as i64 > 2));
        while library.enter().is_ok_and(|guest| guest.thread_count() > 1 && !guest.needs_reset()) {}
        assert_no_domain_threads();
    }
    assert_eq!(secret.each_ref().map(|word| word.load(Relaxed)), [7; 2]);
}

extern "C" fn escaped() {
    // SAFETY: it ends the process.
    unsafe { libc::_exit(99) }
}

/// Goes on until a round says that the attack has been seen to bite. `SFI_RACE_SECONDS` makes each race longer.
fn race(mut round: impl FnMut() -> bool) {
    let seconds = std::env::var("SFI_RACE_SECONDS").map_or(3, |seconds| seconds.parse().unwrap());
    let start = Instant::now();
    while !round() || start.elapsed() < Duration::from_secs(seconds) {
        assert!(start.elapsed() < Duration::from_secs(seconds) + common::HANG, "the attacker never got in between");
    }
}

#[test]
fn one_thread_overwrites_another_s_return_address_and_nothing_escapes() {
    let (_alone, library, bait) = (alone(), library(), escaped as *const () as u64);
    let mut caught = 0;
    race(|| {
        for is_import in [0, 1] {
            let count = if is_import == 1 { 30_000 } else { 3_000_000 };
            // Only the upper half is wrong, which a guard that read the word twice would jump to.
            call(&library, "race_returns", &[bait, is_import, 1, count]).unwrap();
            library.reset().unwrap();
            let outcome = call(&library, "race_returns", &[bait, is_import, 0, count]);
            assert!(outcome.is_ok() || kind(&outcome).is_some(), "{outcome:?}");
            caught += u32::from(outcome.is_err());
            library.reset().unwrap();
        }
        caught > 0
    });
}

#[test]
fn one_thread_overwrites_another_s_system_call_arguments_and_nothing_escapes() {
    static SECRET: AtomicU64 = AtomicU64::new(u64::from_le_bytes(*b"hostonly"));
    let (_alone, work) = (alone(), std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("arguments"));
    std::fs::create_dir_all(work.join("open")).unwrap();
    std::fs::create_dir_all(work.join("shut")).unwrap();
    let paths = [work.join("shut/file"), work.join("open/file")];
    paths.iter().zip(["secret", ""]).for_each(|(path, text)| std::fs::write(path, text).unwrap());
    let mut output = File::options().read(true).write(true).create(true).truncate(true).open(work.join("out")).unwrap();
    let mut config: Config = config();
    config.directory(work.join("open"), Grant::ReadOnly).unwrap();
    config.descriptor(3, output.try_clone().unwrap().into()).unwrap();
    config.descriptor(4, File::open("/dev/zero").unwrap().into()).unwrap();
    let (library, mut refusals) = (peer_of(&THREADS, &config), 0);
    race(|| {
        let places = call(&library, "path_places", &[]).unwrap();
        for (path, place) in paths.iter().zip([places, places + 256]) {
            library.enter().unwrap().memory_mut().write(place, path.as_os_str().as_bytes()).unwrap();
        }
        let successes = call(&library, "race_arguments", &[SECRET.as_ptr().addr() as u64, 5000]).unwrap();
        assert!(successes <= 10_000, "it opened a file that was not granted");
        refusals += 10_000 - successes;
        library.reset().unwrap();
        // Both kinds of argument have been tried.
        refusals > 0 && output.metadata().unwrap().len() > 0
    });
    let mut written = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut written)).unwrap();
    assert!(written.chunks(8).all(|chunk| chunk != b"hostonly"));
    assert_eq!(&SECRET.load(Relaxed).to_le_bytes(), b"hostonly");
}
