//! The arbiter: what a domain's system calls mean. One that is not named here is refused.
//!
//! Others may write the domain's memory meanwhile. So whatever is checked is copied out first, and only
//! buffers whose content does not matter go to the kernel in place.

mod descriptors;
mod directories;
mod futex;
#[allow(unsafe_code)]
pub mod kernel;
mod mappings;
mod names;
mod paths;
mod process;
mod signals;
mod time;
mod trace;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use libc::*;
use rustix::io::Errno;
use sfi_verifier::layout::CPUID_SYSCALL;

pub use descriptors::{MAX_DESCRIPTORS, above_streams};
pub use directories::{Directory, refuse_procfs};
pub use process::{MisplacedThreadPointer, USER};
pub use trace::Trace;

use crate::guest::Halt;
use crate::threads::{Task, Threads};
use crate::x86::registers::{RAX, Registers, SYSCALL_ARGUMENTS};
use crate::{Config, Error, Guest, HostError, Memory, Module};

pub const NO_NEW_CODE: &str = "making code at run time is not possible in a domain";

/// A system call as the module made it, by Linux's x86-64 numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Syscall {
    pub number: u64,
    pub arguments: [u64; 6],
}

/// What a hook makes of a system call.
#[derive(Debug)]
pub enum Verdict {
    /// Leaves it to the next hook, and then to the arbiter's own rules.
    Pass,
    /// Fails it with this `errno`.
    Refuse(i32),
    /// Completes it with this result.
    Answer(u64),
    /// Ends the host's call.
    Stop(HostError),
}

pub enum Failure {
    /// With the reason, if the refusal is the arbiter's and not the kernel's.
    Errno(Errno, Option<&'static str>),
    Halt(Halt),
}

pub type Outcome<T = u64> = Result<T, Failure>;

pub fn refusal(errno: Errno, reason: &'static str) -> Failure {
    Failure::Errno(errno, Some(reason))
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno, None)
    }
}

impl From<Halt> for Failure {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        refusal(Errno::FAULT, "an argument is not in the domain's memory")
    }
}

/// What the kernel would keep for a process.
#[derive(Default)]
struct Process {
    common: Mutex<Common>,
    /// Signals that no thread would take when they were sent.
    pending: AtomicU64,
    refused_code: AtomicBool,
    mapping_queue: Mutex<()>,
}

/// Nothing blocks while this is locked.
#[derive(Default)]
struct Common {
    descriptors: descriptors::Table,
    /// None until it is needed.
    working_directory: Option<paths::Start>,
    umask: u32,
    /// The kernel's `struct sigaction`: handler, flags, restorer and mask.
    actions: BTreeMap<c_int, [u64; 4]>,
}

/// What the kernel would keep for a thread.
pub struct Arbiter {
    process: Arc<Process>,
    pub task: Arc<Task>,
    /// The alternate stack's start and size.
    signal_stack: Option<(u64, u64)>,
    /// The mask to go back to after the handler that ends a `sigsuspend`.
    suspended_mask: Option<u64>,
    /// Set by the return from a handler that interrupted a system call.
    restarts: bool,
    /// The word to clear, and the mutexes to mark, when the thread ends.
    clear_address: u64,
    robust_list: u64,
    has_thread_pointer: bool,
    /// During start-up, the answer to the first request for one word, which glibc's `malloc` makes.
    pub first_random_word: Option<u64>,
    /// Set when a call that is usually [repeatable](Call::is_repeatable) was not.
    is_unrepeatable: bool,
}

impl Arbiter {
    /// For a domain's first thread.
    pub fn new(config: &Config) -> Self {
        let common = Common { descriptors: descriptors::Table::new(config), umask: 0o022, ..Common::default() };
        Self::of(Arc::new(Process { common: common.into(), ..Process::default() }), Arc::new(Task::first()))
    }

    pub fn sibling(&self, task: Arc<Task>, clear_address: u64) -> Self {
        Self { clear_address, has_thread_pointer: true, ..Self::of(self.process.clone(), task) }
    }

    fn of(process: Arc<Process>, task: Arc<Task>) -> Self {
        Self {
            process,
            task,
            signal_stack: None,
            suspended_mask: None,
            restarts: false,
            clear_address: 0,
            robust_list: 0,
            has_thread_pointer: false,
            first_random_word: None,
            is_unrepeatable: false,
        }
    }

    pub fn is_sibling_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.process, &other.process)
    }

    pub fn was_refused_code(&self) -> bool {
        self.process.refused_code.load(Relaxed)
    }
}

/// One system call in progress.
struct Call<'a> {
    state: &'a mut Arbiter,
    memory: &'a mut Memory,
    config: &'a Config,
    module: &'a Module,
    threads: Option<&'a Threads>,
    thread_pointer: u64,
    /// Whether start-up could run again with nobody the wiser.
    is_early: bool,
}

impl<'a> Call<'a> {
    fn new(guest: &'a mut Guest) -> Self {
        let is_early = !guest.has_met_host;
        Self {
            state: &mut guest.arbiter,
            memory: &mut guest.memory,
            config: &guest.config,
            module: &guest.module,
            thread_pointer: guest.thread_pointer,
            threads: guest.member.as_ref().map(|member| &*member.threads),
            is_early,
        }
    }
}

/// Serves the system call in `registers`, and leaves in them the result and where to go on.
pub fn serve(guest: &mut Guest, registers: &mut Registers) -> Result<(), Halt> {
    loop {
        let syscall = Syscall {
            // The kernel too looks only at %eax.
            number: (registers.general[RAX] as u32).into(),
            arguments: SYSCALL_ARGUMENTS.map(|register| registers.general[register]),
        };
        if syscall.number == u64::from(CPUID_SYSCALL) {
            registers.general[RAX] = returned(Call::new(guest).cpuid(syscall.arguments))?;
            return Ok(());
        }
        registers.general[RAX] = guest.syscall_through_wrappers(syscall, registers)?;
        if !std::mem::take(&mut guest.arbiter.restarts) {
            return Call::new(guest).deliver_signal(syscall, registers);
        }
        // A forged frame can ask for `sigreturn` again and again.
        crate::host::supervision::checkpoint()?;
    }
}

/// Applies the arbiter's own rules.
pub fn perform(guest: &mut Guest, syscall: Syscall, registers: &mut Registers) -> Outcome {
    let outcome = match syscall.number as c_long {
        libc::SYS_rt_sigreturn => Call::new(guest).sigreturn(registers),
        libc::SYS_exit => Err(guest.exit_thread(syscall.arguments[0])),
        libc::SYS_clone | libc::SYS_clone3 => {
            Call::new(guest).clone_request(syscall).and_then(|request| guest.clone_thread(request, registers))
        }
        _ => Call::new(guest).dispatch(syscall),
    };
    guest.has_met_host |= guest.arbiter.is_unrepeatable || !Call::is_repeatable(syscall.number);
    outcome
}

/// Does what the kernel does as a thread ends.
pub fn announce_exit(guest: &mut Guest) {
    Call::new(guest).announce_exit();
}

pub fn negated(errno: Errno) -> u64 {
    -i64::from(errno.raw_os_error()) as u64
}

pub fn returned(outcome: Outcome) -> Result<u64, Halt> {
    match outcome {
        Ok(result) => Ok(result),
        Err(Failure::Errno(errno, _)) => Ok(negated(errno)),
        Err(Failure::Halt(halt)) => Err(halt),
    }
}

#[allow(non_upper_case_globals)]
impl Call<'_> {
    fn common(&self) -> MutexGuard<'_, Common> {
        self.state.process.common.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a copy of the domain's memory holds all that this call did, and may be reused.
    fn is_repeatable(number: u64) -> bool {
        let memory = [SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise];
        let thread = [SYS_arch_prctl, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_futex];
        let queries = [SYS_prlimit64, SYS_uname, SYS_sched_getaffinity, SYS_readlink, SYS_readlinkat, SYS_getrandom];
        memory.iter().chain(&thread).chain(&queries).any(|&repeatable| repeatable as u64 == number)
    }

    fn dispatch(&mut self, syscall: Syscall) -> Outcome {
        const CWD: u64 = AT_FDCWD as u64;
        const NOFOLLOW: u64 = AT_SYMLINK_NOFOLLOW as u64;
        let [a, b, c, d, e, f] = syscall.arguments;
        match syscall.number as c_long {
            SYS_brk => self.mapping(|map| Ok(map.brk(a))),
            SYS_mmap => self.mmap(a, b, c, d, e, f),
            SYS_munmap => self.mapping(|map| map.munmap(a, b)),
            SYS_mprotect => self.mprotect(a, b, c),
            SYS_mremap => self.mapping(|map| map.mremap(a, b, c, d)),
            SYS_madvise => self.mapping(|map| map.madvise(a, b, c)),
            SYS_msync | SYS_mlock | SYS_munlock => Ok(0),

            SYS_read => self.read(a, &[(b, c)], None),
            SYS_write => self.write(a, &[(b, c)], None),
            SYS_pread64 => self.read(a, &[(b, c)], Some(d)),
            SYS_pwrite64 => self.write(a, &[(b, c)], Some(d)),
            SYS_readv => self.read(a, &self.spans(b, c)?, None),
            SYS_writev => self.write(a, &self.spans(b, c)?, None),
            SYS_preadv => self.read(a, &self.spans(b, c)?, Some(d)),
            SYS_pwritev => self.write(a, &self.spans(b, c)?, Some(d)),
            SYS_lseek => self.lseek(a, b, c),
            SYS_close => self.close(a),
            SYS_dup => self.dup_from(a, 0, false),
            SYS_dup2 => self.dup_to(a, b, None),
            SYS_dup3 => self.dup_to(a, b, Some(c)),
            SYS_fcntl => self.fcntl(a, b, c),
            SYS_ioctl => self.ioctl(a, b, c),
            SYS_pipe => self.pipe(a, 0),
            SYS_pipe2 => self.pipe(a, b),
            SYS_fstat => self.fstat(a, b),
            SYS_getdents64 => self.getdents(a, b, c),
            SYS_ftruncate => self.ftruncate(a, b),
            SYS_fsync | SYS_fdatasync => self.fsync(a),
            SYS_flock => self.flock(a, b),
            SYS_fchmod => self.fchmod(a, b),
            SYS_fadvise64 => Ok(0),
            SYS_poll => self.poll(a, b, time::milliseconds(c)),
            SYS_ppoll => self.poll(a, b, self.optional_duration(c)?),
            SYS_select => self.select(a, [b, c, d], self.optional_timeval(e)?),
            SYS_pselect6 => self.select(a, [b, c, d], self.optional_duration(e)?),

            SYS_open => self.open(CWD, a, b, c),
            SYS_creat => self.open(CWD, a, (O_CREAT | O_WRONLY | O_TRUNC) as u64, b),
            SYS_openat => self.open(a, b, c, d),
            SYS_stat => self.stat(CWD, a, b, 0),
            SYS_lstat => self.stat(CWD, a, b, NOFOLLOW),
            SYS_newfstatat => self.stat(a, b, c, d),
            SYS_access => self.access(CWD, a, b, 0),
            SYS_faccessat => self.access(a, b, c, 0),
            SYS_faccessat2 => self.access(a, b, c, d),
            SYS_readlink => self.readlink(CWD, a, b, c),
            SYS_readlinkat => self.readlink(a, b, c, d),
            SYS_mkdir => self.mkdir(CWD, a, b),
            SYS_mkdirat => self.mkdir(a, b, c),
            SYS_unlink => self.unlink(CWD, a, 0),
            SYS_rmdir => self.unlink(CWD, a, AT_REMOVEDIR as u64),
            SYS_unlinkat => self.unlink(a, b, c),
            SYS_rename => self.rename([CWD, a], [CWD, b], 0),
            SYS_renameat => self.rename([a, b], [c, d], 0),
            SYS_renameat2 => self.rename([a, b], [c, d], e),
            SYS_link => self.link([CWD, a], [CWD, b], 0),
            SYS_linkat => self.link([a, b], [c, d], e),
            SYS_symlink => self.symlink(a, CWD, b),
            SYS_symlinkat => self.symlink(a, b, c),
            SYS_truncate => self.truncate(a, b),
            SYS_chmod => self.chmod(CWD, a, b),
            SYS_fchmodat => self.chmod(a, b, c),
            SYS_utimensat => self.utimens(a, b, c, d),
            SYS_getcwd => self.getcwd(a, b),
            SYS_chdir => self.chdir(a),
            SYS_fchdir => self.fchdir(a),
            SYS_umask => Ok(std::mem::replace(&mut self.common().umask, a as u32 & 0o777).into()),

            SYS_clock_gettime => self.clock_gettime(a, b),
            SYS_clock_getres => self.clock_getres(a, b),
            SYS_gettimeofday => self.gettimeofday(a, b),
            SYS_time => self.time(a),
            SYS_times => self.times(a),
            SYS_getrusage => self.getrusage(b),
            SYS_nanosleep => self.sleep(CLOCK_MONOTONIC as u64, 0, a, b),
            SYS_clock_nanosleep => self.sleep(a, b, c, d),
            SYS_pause => self.wait(None).map(|()| 0),
            SYS_futex => self.futex(syscall.arguments),

            SYS_rt_sigaction => self.sigaction(a, b, c),
            SYS_rt_sigprocmask => self.sigprocmask(a, b, c),
            SYS_rt_sigpending => self.sigpending(a),
            SYS_sigaltstack => self.sigaltstack(a, b),
            SYS_rt_sigsuspend => self.sigsuspend(a),
            SYS_rt_sigtimedwait => self.sigtimedwait(a, b, c),
            SYS_kill => self.kill(a, b),
            // No value can be queued. POSIX's asynchronous I/O sends signal zero for an empty request.
            SYS_rt_sigqueueinfo if b as c_int == 0 => self.kill(a, 0),
            SYS_tkill => self.kill_thread(a, b),
            SYS_tgkill => self.kill(a, 0).and_then(|_| self.kill_thread(b, c)),

            SYS_exit_group => Err(process::exit(a)),
            SYS_arch_prctl => self.arch_prctl(a, b),
            SYS_getpid | SYS_getpgrp => Ok(process::ID),
            SYS_gettid => Ok(self.state.task.id.into()),
            SYS_set_tid_address => {
                self.state.clear_address = a;
                Ok(self.state.task.id.into())
            }
            SYS_set_robust_list => {
                self.state.robust_list = a;
                Ok(0)
            }
            SYS_sched_yield => {
                std::thread::yield_now();
                Ok(0)
            }
            SYS_getppid => Ok(1),
            SYS_getuid | SYS_geteuid | SYS_getgid | SYS_getegid => Ok(USER),
            // A domain's threads have no names, and run as the host's do, on any processor.
            SYS_prctl if a == PR_SET_NAME as u64 => Ok(0),
            SYS_sched_setaffinity | SYS_sched_getscheduler | SYS_getgroups => Ok(0),
            SYS_sched_get_priority_min | SYS_sched_get_priority_max => Ok(0),
            SYS_sched_setscheduler => self.set_scheduling(b, c),
            SYS_sched_setparam => self.set_scheduling(SCHED_OTHER as u64, b),
            SYS_sched_getparam => Ok(self.memory.write(b, &[0; 4]).map(|()| 0)?),
            SYS_getrandom => self.getrandom(a, b),
            SYS_getrlimit => self.prlimit(a, 0, b),
            SYS_prlimit64 => self.prlimit(b, c, d),
            SYS_sched_getaffinity => self.sched_getaffinity(b, c),
            SYS_getcpu => self.getcpu(a, b),
            SYS_sysinfo => self.sysinfo(a),
            SYS_uname => self.uname(a),

            SYS_fork | SYS_vfork => Err(process::no_processes()),
            SYS_execve | SYS_execveat => Err(refusal(Errno::PERM, "a domain cannot run programs")),
            SYS_wait4 | SYS_waitid => Err(Errno::CHILD.into()),
            SYS_socket | SYS_socketpair => Err(refusal(Errno::ACCESS, "a domain has no network")),
            _ => Err(refusal(Errno::NOSYS, "the arbiter does not offer this call")),
        }
    }

    fn words<const N: usize>(&self, address: u64) -> Outcome<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.memory.read_into(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    fn put_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        self.memory.write(address, words.map(u64::to_le_bytes).as_flattened())?;
        Ok(0)
    }

    /// For results that the caller may decline with a null pointer.
    fn offer_words<const N: usize>(&mut self, address: u64, words: &[u64; N]) -> Outcome {
        if address == 0 { Ok(0) } else { self.put_words(address, words) }
    }
}
