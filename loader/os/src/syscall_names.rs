//! The names of Linux's system calls and errors, in the order of their numbers.
//!
//! Letters after a colon say how to show each argument: `d` as an `int`, `u` in decimal, `x` in
//! hex, `o` in octal and `s` as a path.

const FROM_0: &str = "\
    read:dxu write:dxu open:sxo close:d stat:sx fstat:dx lstat:sx poll:xud lseek:dud mmap:xuxxdx \
    mprotect:xux munmap:xu brk:x rt_sigaction:dxx rt_sigprocmask:dxx rt_sigreturn: ioctl:dxx \
    pread64:dxuu pwrite64:dxuu readv:dxd writev:dxd access:sx pipe:x select sched_yield: \
    mremap:xuux msync mincore madvise:xud shmget shmat shmctl dup:d dup2:dd pause: nanosleep:x \
    getitimer alarm setitimer getpid: sendfile socket:ddd connect accept sendto recvfrom sendmsg \
    recvmsg shutdown bind listen getsockname:d getpeername:d socketpair setsockopt getsockopt:ddd \
    clone:xx fork: vfork: execve:sxx exit:d wait4 kill:dd uname:x semget semop semctl shmdt \
    msgget msgsnd msgrcv msgctl fcntl:ddx flock:dd fsync:d fdatasync:d truncate:su ftruncate:du \
    getdents getcwd:xu chdir:s fchdir:d rename:ss mkdir:so rmdir:s creat:so link:ss unlink:s \
    symlink:ss readlink:sxu chmod:so fchmod:do chown:sdd fchown:ddd lchown:sdd umask:o \
    gettimeofday:xx getrlimit:dx getrusage:dx sysinfo:x times ptrace getuid: syslog getgid: \
    setuid setgid geteuid: getegid: setpgid getppid: getpgrp setsid setreuid setregid getgroups \
    setgroups setresuid getresuid setresgid getresgid getpgid setfsuid setfsgid getsid capget \
    capset rt_sigpending rt_sigtimedwait rt_sigqueueinfo rt_sigsuspend sigaltstack:xx utime:sx \
    mknod:sox uselib:s personality ustat statfs:sx fstatfs:dx sysfs getpriority setpriority \
    sched_setparam sched_getparam sched_setscheduler sched_getscheduler sched_get_priority_max \
    sched_get_priority_min sched_rr_get_interval mlock munlock mlockall munlockall vhangup \
    modify_ldt pivot_root _sysctl prctl arch_prctl:xx adjtimex setrlimit chroot:s sync acct \
    settimeofday mount umount2 swapon swapoff reboot sethostname setdomainname iopl ioperm \
    create_module init_module delete_module get_kernel_syms query_module quotactl nfsservctl \
    getpmsg putpmsg afs_syscall tuxcall security gettid: readahead setxattr:ssxux lsetxattr:ssxux \
    fsetxattr:dsxux getxattr:ssxu lgetxattr:ssxu fgetxattr:dsxu listxattr:sxu llistxattr:sxu \
    flistxattr:dxu removexattr:ss lremovexattr:ss fremovexattr:ds tkill time:x futex:xddx \
    sched_setaffinity sched_getaffinity:dux set_thread_area io_setup io_destroy io_getevents \
    io_submit io_cancel get_thread_area lookup_dcookie epoll_create:d epoll_ctl_old epoll_wait_old \
    remap_file_pages getdents64:dxu set_tid_address:x restart_syscall semtimedop fadvise64 \
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete clock_settime \
    clock_gettime:dx clock_getres:dx clock_nanosleep:dxx exit_group:d epoll_wait:dxdd epoll_ctl:dddx \
    tgkill:ddd utimes:sx vserver mbind set_mempolicy get_mempolicy mq_open mq_unlink mq_timedsend \
    mq_timedreceive mq_notify mq_getsetattr kexec_load waitid add_key request_key keyctl \
    ioprio_set ioprio_get inotify_init inotify_add_watch:dsx inotify_rm_watch migrate_pages \
    openat:dsxo mkdirat:dso mknodat:dsox fchownat:dsddx futimesat:dsx newfstatat:dsxx \
    unlinkat:dsx renameat:dsds linkat:dsdsx symlinkat:sds readlinkat:dsxu fchmodat:dso \
    faccessat:dsx pselect6 ppoll:xux unshare set_robust_list:xu get_robust_list splice tee \
    sync_file_range vmsplice move_pages utimensat:dsxx epoll_pwait:dxddx signalfd timerfd_create \
    eventfd fallocate:dxuu timerfd_settime timerfd_gettime accept4 signalfd4 eventfd2 \
    epoll_create1:x dup3:ddx pipe2:xx inotify_init1 preadv pwritev rt_tgsigqueueinfo \
    perf_event_open recvmmsg fanotify_init fanotify_mark prlimit64:ddxx name_to_handle_at \
    open_by_handle_at clock_adjtime syncfs sendmmsg setns getcpu process_vm_readv \
    process_vm_writev kcmp finit_module sched_setattr sched_getattr renameat2:dsdsx seccomp \
    getrandom:xux memfd_create:sx kexec_file_load bpf execveat userfaultfd membarrier mlock2 \
    copy_file_range preadv2 pwritev2 pkey_mprotect pkey_alloc pkey_free statx:dsxxx io_pgetevents \
    rseq:xuxx";

const FROM_424: &str = "\
    pidfd_send_signal io_uring_setup io_uring_enter io_uring_register open_tree move_mount \
    fsopen fsconfig fsmount fspick pidfd_open clone3:xu close_range openat2 pidfd_getfd \
    faccessat2:dsxx process_madvise epoll_pwait2 mount_setattr quotactl_fd \
    landlock_create_ruleset landlock_add_rule landlock_restrict_self memfd_secret \
    process_mrelease futex_waitv set_mempolicy_home_node";

const ERRORS: &str = "\
    EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT \
    ENOTBLK EBUSY EEXIST EXDEV ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG \
    ENOSPC ESPIPE EROFS EMLINK EPIPE EDOM ERANGE EDEADLK ENAMETOOLONG ENOLCK ENOSYS ENOTEMPTY \
    ELOOP";

/// The name, and the forms of the arguments.
pub fn syscall(number: u64) -> Option<(&'static str, &'static str)> {
    let entry = match number.checked_sub(424) {
        None => FROM_0.split(' ').nth(number as usize),
        Some(index) => FROM_424.split(' ').nth(index as usize),
    }?;
    Some(entry.split_once(':').unwrap_or((entry, "xxxxxx")))
}

pub fn error(errno: i32) -> Option<&'static str> {
    match errno {
        libc::ENOTSUP => Some("ENOTSUP"),
        _ => ERRORS.split(' ').nth(usize::try_from(errno).ok()?.checked_sub(1)?),
    }
}
