//! What serves each system call. One that is not named here, or in `Arbiter::apply_rules`, is refused.

use libc::*;
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::syscall::Syscall;

use crate::modes::USER;
use crate::scheduling::priorities;
use crate::signals::MASK_SIZE;
use crate::state::Call;
use crate::time::TimeForm::{Timespec, Timeval};
use crate::{process, time};

#[allow(non_upper_case_globals)]
impl Call<'_> {
    /// Whether a copy of the domain's memory holds all that this call did, and may be reused.
    pub(crate) fn is_repeatable(number: u64) -> bool {
        let memory = [SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise];
        let thread = [SYS_arch_prctl, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_futex];
        let queries = [SYS_prlimit64, SYS_uname, SYS_sched_getaffinity, SYS_readlink, SYS_readlinkat, SYS_getrandom];
        memory.iter().chain(&thread).chain(&queries).any(|&repeatable| repeatable as u64 == number)
    }

    pub(crate) fn dispatch(&mut self, syscall: Syscall) -> Outcome {
        const NOT_OFFERED: &str = "the arbiter does not offer this call";
        const NO_NETWORK: &str = "a domain has no network";
        const ROBUST_LIST_HEAD_SIZE: u64 = 24;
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
            SYS_msync => self.mapping(|map| map.msync(a, b, c)),
            SYS_mlock | SYS_munlock => self.mapping(|map| map.check_mapped(a, b)),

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
            SYS_fallocate if b as c_int == 0 => self.fallocate(a, c, d),
            SYS_fsync | SYS_fdatasync => self.fsync(a),
            SYS_flock => self.flock(a, b),
            SYS_fchmod => self.fchmod(a, b),
            SYS_fchown => self.fchown(a, [b, c]),
            SYS_fadvise64 => self.fadvise(a, c, d),
            SYS_fstatfs => self.fstatfs(a, b),
            SYS_poll => {
                let limit = time::milliseconds(c).map(|limit| self.left_of(limit));
                self.poll(a, b, limit)
            }
            SYS_ppoll => self.counting_down(c, Timespec, |call, limit| {
                call.suspend_mask(d, e)?;
                call.poll(a, b, limit)
            }),
            SYS_select => self.counting_down(e, Timeval, |call, limit| call.select(a, [b, c, d], limit)),
            SYS_pselect6 => self.counting_down(e, Timespec, |call, limit| {
                let [mask, size] = if f == 0 { [0, 0] } else { call.words(f)? };
                call.suspend_mask(mask, size)?;
                call.select(a, [b, c, d], limit)
            }),
            SYS_epoll_create if a as c_int <= 0 => Err(Errno::INVAL.into()),
            SYS_epoll_create => self.epoll_create(0),
            SYS_epoll_create1 => self.epoll_create(a),
            SYS_epoll_ctl => self.epoll_control(a, b, c, d),
            SYS_epoll_wait => self.epoll_wait(a, b, c, time::milliseconds(d)),
            SYS_epoll_pwait => self.suspend_mask(e, f).and_then(|()| self.epoll_wait(a, b, c, time::milliseconds(d))),

            SYS_open => self.open(CWD, a, b, c),
            SYS_creat => self.open(CWD, a, (O_CREAT | O_WRONLY | O_TRUNC) as u64, b),
            SYS_openat => self.open(a, b, c, d),
            SYS_stat => self.stat(CWD, a, b, 0),
            SYS_lstat => self.stat(CWD, a, b, NOFOLLOW),
            SYS_newfstatat => self.stat(a, b, c, d),
            SYS_statfs => self.statfs(a, b),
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
            SYS_chown => self.chown([CWD, a], [b, c], 0),
            SYS_lchown => self.chown([CWD, a], [b, c], NOFOLLOW),
            SYS_fchownat => self.chown([a, b], [c, d], e),
            SYS_utimensat => self.utimens(a, b, c, d),
            SYS_getcwd => self.getcwd(a, b),
            SYS_chdir => self.chdir(a),
            SYS_fchdir => self.fchdir(a),
            SYS_umask => self.umask(a),

            SYS_clock_gettime => self.clock_gettime(a, b),
            SYS_clock_getres => self.clock_getres(a, b),
            SYS_gettimeofday => self.gettimeofday(a, b),
            SYS_time => self.time(a),
            SYS_times => self.times(a),
            SYS_getrusage => self.getrusage(a, b),
            SYS_nanosleep => self.sleep(CLOCK_MONOTONIC as u64, 0, a, b),
            SYS_clock_nanosleep => self.sleep(a, b, c, d),
            SYS_alarm => self.alarm(a),
            SYS_getitimer => self.getitimer(a, b),
            SYS_setitimer => self.setitimer(a, b, c),
            SYS_timer_create => self.timer_create(a, b, c),
            SYS_timer_settime => self.timer_settime(a, b, c, d),
            SYS_timer_gettime => self.timer_gettime(a, b),
            SYS_timer_getoverrun => self.timer_getoverrun(a),
            SYS_timer_delete => self.timer_delete(a),
            SYS_pause => self.wait(None).map(|()| 0),
            SYS_futex => self.futex(syscall.arguments),

            SYS_rt_sigaction | SYS_rt_sigprocmask | SYS_rt_sigtimedwait if d != MASK_SIZE => Err(Errno::INVAL.into()),
            SYS_rt_sigaction => self.sigaction(a, b, c),
            SYS_rt_sigprocmask => self.sigprocmask(a, b, c),
            SYS_rt_sigpending => self.sigpending(a, b),
            SYS_rt_sigsuspend if a == 0 => Err(Errno::FAULT.into()),
            SYS_rt_sigsuspend => self.suspend_mask(a, b).and_then(|()| self.wait(None)).map(|()| 0),
            SYS_rt_sigtimedwait => self.sigtimedwait(a, b, c),
            SYS_kill => self.kill(a, b, None),
            SYS_rt_sigqueueinfo => self.kill(a, b, Some(self.words(c)?)),
            SYS_tkill => self.kill_thread(a, b, None),
            SYS_tgkill => self.kill(a, 0, None).and_then(|_| self.kill_thread(b, c, None)),
            SYS_rt_tgsigqueueinfo => self.kill(a, 0, None).and_then(|_| self.kill_thread(b, c, Some(self.words(d)?))),

            SYS_exit_group => Err(process::exit(a)),
            SYS_arch_prctl => self.arch_prctl(a, b),
            SYS_getpid | SYS_getpgrp => Ok(process::ID),
            SYS_gettid => Ok(self.task.id.into()),
            SYS_set_tid_address => {
                self.state.clear_address = a;
                Ok(self.task.id.into())
            }
            SYS_set_robust_list if b != ROBUST_LIST_HEAD_SIZE => Err(Errno::INVAL.into()),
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
            SYS_getgroups if (a as c_int) < 0 => Err(Errno::INVAL.into()),
            SYS_getgroups => Ok(0),
            // A domain's threads have no names.
            SYS_prctl if a == PR_SET_NAME as u64 => Ok(self.memory.read::<1>(b).map(|_| 0)?),
            SYS_sched_setaffinity => self.sched_setaffinity(b, c),
            SYS_sched_getscheduler => self.sched_getscheduler(a),
            SYS_sched_get_priority_min => Ok(priorities(a)?[0]),
            SYS_sched_get_priority_max => Ok(priorities(a)?[1]),
            SYS_sched_setscheduler => self.set_scheduling(a, b, c),
            SYS_sched_setparam => self.set_scheduling(a, SCHED_OTHER as u64, b),
            SYS_sched_getparam => self.sched_getparam(a, b),
            SYS_getrandom => self.getrandom(a, b, c),
            SYS_getrlimit if b == 0 => self.prlimit(a, 0, 0).and(Err(Errno::FAULT.into())),
            SYS_getrlimit => self.prlimit(a, 0, b),
            SYS_prlimit64 => self.prlimit(b, c, d),
            SYS_sched_getaffinity => self.sched_getaffinity(b, c),
            SYS_getcpu => self.getcpu(a, b),
            SYS_sysinfo => self.sysinfo(a),
            SYS_uname => self.uname(a),

            SYS_fork | SYS_vfork => Err(process::no_processes()),
            SYS_execve | SYS_execveat => Err(refusal(Errno::PERM, "a domain cannot run programs")),
            // The module's `dlopen` makes this call when it fails, as many programs keep the reason to themselves.
            SYS_uselib => {
                Err(refusal(Errno::NOSYS, "dlopen found no such library in the module; add it with --plugin"))
            }
            SYS_wait4 | SYS_waitid => Err(Errno::CHILD.into()),
            SYS_socket | SYS_socketpair => Err(refusal(Errno::ACCESS, NO_NETWORK)),
            // Programs tell a socket from a file by these, and bash takes any other error to mean a socket.
            SYS_getsockname | SYS_getpeername | SYS_getsockopt => {
                Err(refusal(if self.file(a).is_ok() { Errno::NOTSOCK } else { Errno::BADF }, NO_NETWORK))
            }
            // Callers take this for a file system that lacks the feature, and do without.
            SYS_fallocate | SYS_setxattr..=SYS_fremovexattr => Err(refusal(Errno::OPNOTSUPP, NOT_OFFERED)),
            _ => Err(refusal(Errno::NOSYS, NOT_OFFERED)),
        }
    }
}
