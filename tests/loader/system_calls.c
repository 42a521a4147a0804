// Makes random system calls, many of them wrong, and prints what each did. Arguments: a subject and a seed.
//
// These differences from Linux are meant, so no call here meets them:
// - A domain has no timers, and sleeps by no clock of processor time. Either would need a real signal.
// - Nothing is executable, and a mapped file is a copy: it cannot be shared while writable, grow or be dropped.
// - Only writable pages move, never to a fixed place, and MADV_FREE drops pages at once, as it may.
// - A call that changes or reads several mappings does all or nothing, where Linux stops at the first bad page.
// - A call with two faults may report either, as POSIX allows.
// - A read of no bytes does not notice a directory, as its manual page allows.
// - Pipes have no packet mode, and only O_APPEND and O_NONBLOCK can be changed.
// - When several signals come due at once, each handler runs in turn. Linux starts all, so the last runs first.
// - Ids, limits and the machine's description are the domain's own.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { STEPS = 3000, PAGE = 4096, PAGES = 12, BAD = 8, SCRATCH = 100, AUTODISARM = 1 << 31 };

static unsigned long state;

static long below(long count) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % count;
}

#define ANY(...) ({ long choices[] = {__VA_ARGS__}; choices[below(sizeof choices / sizeof(long))]; })
#define CALL(name, ...) call(#name, SYS_##name, (long[6]){__VA_ARGS__})
#define AT(...) ((long)(__VA_ARGS__))

// Addresses differ, so only small numbers are shown.
static long call(const char *name, long number, long *a) {
    long result = syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    int error = errno;
    printf("\n%s", name);
    for (int i = 0; i < 6; i++) labs(a[i]) < 1 << 20 ? printf(" %ld", a[i]) : printf(" *");
    result == -1 ? printf(" fails %s", strerrorname_np(error)) : printf(" gives %ld", result < 1 << 20 ? result : 0);
    return result;
}

static void show(const void *bytes, long count) {
    printf(" ");
    for (long i = 0; i < count; i++) printf("%02x", ((unsigned char *)bytes)[i]);
}

static long any_descriptor(void) { return below(12) ? 3 + below(8) : ANY(-1, 255, 256); }

static void descriptors(void) {
    char bytes[64];
    for (int i = 0; i < 64; i++) bytes[i] = below(256);
    long fd = any_descriptor(), size = ANY(0, 1, 7, 32), offset = ANY(0, 3, 100, 5000);
    long name = ANY(AT("a"), AT("b"), AT("c"), AT("a"), AT("d"), AT("d/e")), mode = ANY(0600, 0666, 0777, 0751);
    int is_open = fcntl(fd, F_GETFD) >= 0, is_plain = is_open && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
    long count = is_plain ? ANY(0, 1, 2, 2, 2, -1, 1025) : 2;
    if (is_plain && !below(5)) offset = -1;
    struct stat file;
    int is_directory = !fstat(fd, &file) && S_ISDIR(file.st_mode);
    size += is_directory;
    struct iovec parts[] = {{bytes, size}, {bytes + 33, ANY(0, 5)}};
    struct statfs disk;
    int numbers[2] = {0};
    switch (below(27)) {
    case 0 ... 2:
        fd = CALL(open, name, ANY(O_RDONLY, O_WRONLY, O_RDWR, O_RDWR) | ANY(0, O_CREAT, O_CREAT, O_CREAT | O_EXCL) |
                                  ANY(0, 0, O_APPEND, O_TRUNC, O_CLOEXEC), mode);
        if (fd > 10) close(fd);
        break;
    case 3 ... 4: CALL(close, fd); break;
    case 5: show(bytes, below(2) ? CALL(read, fd, AT(bytes), size) : CALL(pread64, fd, AT(bytes), size, offset)); break;
    case 6: below(2) ? CALL(write, fd, AT(bytes), size) : CALL(pwrite64, fd, AT(bytes), size, offset); break;
    case 7:
        below(2) ? CALL(readv, fd, AT(parts), count) : CALL(preadv, fd, AT(parts), count, offset), show(bytes, 40);
        break;
    case 8: below(2) ? CALL(writev, fd, AT(parts), count) : CALL(pwritev, fd, AT(parts), count, offset); break;
    case 9:
        if (!is_directory) CALL(lseek, fd, offset, ANY(SEEK_SET, SEEK_CUR, SEEK_END, 9));
        break;
    case 10:
        below(2) ? CALL(dup2, fd, any_descriptor()) : CALL(dup3, fd, any_descriptor(), ANY(0, O_CLOEXEC, 1));
        break;
    case 11:
        fd = below(3) ? CALL(fcntl, fd, ANY(F_DUPFD, F_DUPFD_CLOEXEC), ANY(-1, 0, 7, 255, 256)) : CALL(dup, fd);
        if (fd > 10) close(fd);
        break;
    case 12: CALL(fcntl, fd, ANY(F_GETFD, F_SETFD, F_GETFL, 999), below(4)); break;
    case 13: CALL(fcntl, fd, F_SETFL, O_NONBLOCK | ANY(0, O_APPEND, O_RDWR)); break;
    case 14:
        CALL(pipe2, ANY(AT(numbers), AT(numbers), BAD), O_NONBLOCK | ANY(0, O_CLOEXEC, 1)), show(numbers, 8);
        for (int i = 0; i < 2; i++)
            if (numbers[i] > 10) close(numbers[i]);
        break;
    case 15:
        if (!CALL(fstat, fd, ANY(AT(&file), AT(&file), BAD))) printf(" %o %ld", file.st_mode, file.st_size);
        break;
    case 16: CALL(ftruncate, fd, offset); break;
    case 17: CALL(fadvise64, fd, 0, ANY(0, -1), ANY(0, 4, 6)); break;
    case 18: CALL(ioctl, fd, ANY(FIONREAD, TCGETS), AT(numbers)), show(numbers, 4); break;
    case 19: CALL(umask, ANY(0, 022, 077, 07027)); break;
    case 20: below(2) ? CALL(unlink, name) : CALL(rmdir, name); break;
    case 21:
        below(2) ? CALL(mkdir, AT("d"), mode | 0700) : CALL(chmod, name, mode | 0700);
        if (!CALL(stat, name, AT(&file))) printf(" %o", file.st_mode);
        break;
    case 22:
        if (!(below(2) ? CALL(statfs, name, AT(&disk)) : CALL(fstatfs, fd, AT(&disk))))
            printf(" %lx %ld %lx", disk.f_type, disk.f_bsize, disk.f_flags);
        break;
    case 23: CALL(flock, fd, LOCK_NB | ANY(LOCK_SH, LOCK_EX, LOCK_UN, is_open ? 0 : LOCK_UN)); break;
    case 24: {
        struct pollfd wanted[] = {{fd, ANY(0, POLLIN, POLLOUT)}, {any_descriptor(), POLLIN | POLLOUT}};
        CALL(poll, ANY(AT(wanted), AT(wanted), BAD), ANY(0, 1, 2, 257), 0), show(wanted, sizeof wanted);
        break;
    }
    default: {
        long sets[] = {1 << (3 + below(8)), 1 << (3 + below(8)), below(2) << 3};
        CALL(select, ANY(-1, 0, 6, 11), AT(sets), ANY(0, AT(sets + 1)), AT(sets + 2), AT(&(struct timeval){0}));
        show(sets, sizeof sets);
    }
    }
}

static void memory(void) {
    static char *arena;
    if (!arena) arena = mmap(0, (PAGES + 4) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long page = below(PAGES), start = AT(arena + page * PAGE) + !below(10), one = ANY(0, 1, PAGE, PAGE);
    long some = ANY(0, 1, PAGE, PAGE + 1, 3 * PAGE), access = ANY(PROT_NONE, PROT_READ, 3, 3, 3);
    printf("\npage %ld + %ld", page, start % PAGE);
    switch (below(9)) {
    case 0 ... 2:
        CALL(mmap, start, some, access, MAP_ANONYMOUS | ANY(MAP_PRIVATE, MAP_PRIVATE, 0) | MAP_FIXED, -1,
             ANY(0, 0, 0, 1));
        break;
    case 3: CALL(munmap, start, some); break;
    case 4: CALL(mprotect, start, one, one ? ANY(access, access, 64) : access); break;
    case 5: CALL(madvise, start, one, ANY(MADV_DONTNEED, MADV_DONTNEED, MADV_NORMAL, MADV_WILLNEED, 999)); break;
    case 6: CALL(msync, start, some, ANY(0, MS_SYNC, MS_ASYNC, MS_SYNC | MS_ASYNC, 8)); break;
    case 7: CALL(mremap, start, PAGE, some, ANY(0, 0, 0, 64)); break;
    default: CALL(mmap, start, some, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    }
    // The kernel tells which pages can be read and written, with no fault.
    for (char *at = arena; at < arena + PAGES * PAGE; at += PAGE) {
        pwrite(SCRATCH, at, 1, 0) == 1 ? show(at, 1) : (void)printf(" --");
        if (pread(SCRATCH, at, 1, 0) == 1) printf("w"), ++*at;
    }
}

static void clocks(void) {
    long time[2] = {ANY(0, 0, 0, -1), ANY(0, 1000, -1)}, out[18], none[4] = {0}, mask = 0;
    long clock = ANY(CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_BOOTTIME, CLOCK_MONOTONIC_RAW, CLOCK_REALTIME_COARSE, 99);
    long given = ANY(AT(time), AT(time), AT(time), BAD), result = ANY(AT(out), AT(out), 0, BAD);
    switch (below(12)) {
    case 0: below(2) ? CALL(clock_gettime, clock, result) : CALL(clock_getres, clock, result); break;
    case 1: CALL(gettimeofday, result, ANY(0, BAD)); break;
    case 2: time[1] = ANY(time[1], 1000000000), CALL(nanosleep, given, result); break;
    case 3: CALL(clock_nanosleep, clock, ANY(0, TIMER_ABSTIME), given, result); break;
    case 4: time[1] /= time[1] > 0 ? 100 : 1, CALL(select, 0, 0, 0, 0, given), show(time, 16); break;
    case 5: CALL(pselect6, 0, 0, 0, 0, given, ANY(0, AT(((long[]){AT(&mask), ANY(8, 4)})))), show(time, 16); break;
    case 6: CALL(ppoll, 0, 0, given, ANY(0, AT(&mask), BAD), ANY(8, 8, 4)), show(time, 16); break;
    case 7: CALL(getrusage, ANY(RUSAGE_SELF, RUSAGE_CHILDREN, RUSAGE_THREAD, 5), result); break;
    case 8: CALL(getrandom, result, ANY(0, 16), ANY(0, GRND_NONBLOCK, GRND_RANDOM | GRND_INSECURE, 8)); break;
    case 9: CALL(alarm, 0); break;
    default:
        memset(out, 1, sizeof out);
        long timer = below(4), stopped = timer < 3 ? ANY(AT(none), BAD) : AT(none);
        below(2) ? CALL(getitimer, timer, result) : CALL(setitimer, timer, stopped, result);
        show(out, 32);
    }
}

static char alternate[1 << 17];

static void show_stack(stack_t *stack) {
    printf(" stack %d %x %zu", stack->ss_sp == alternate, stack->ss_flags, stack->ss_size);
}

static void show_signal(siginfo_t *info) {
    printf(" [%d code %d own %d value %d]", info->si_signo, info->si_code, info->si_pid == getpid(), info->si_int);
}

static void handle(int signal, siginfo_t *info, void *context) {
    stack_t stack;
    show_signal(info), show(&((ucontext_t *)context)->uc_sigmask, 8);
    printf(" on it %d", (char *)&stack >= alternate && (char *)&stack < alternate + sizeof alternate);
    sigaltstack(NULL, &stack), show_stack(&stack);
    CALL(sigaltstack, AT(&stack), 0);
}

static void signals(void) {
    // Those that kill by default always have a handler or are ignored.
    long signal = ANY(SIGUSR1, SIGUSR2, SIGWINCH, 40, 41, 41), number = below(8) ? signal : ANY(0, -1, 65);
    long set = 1L << (signal - 1) | ANY(0, 1L << 39, 1L << 40, 1L << (SIGKILL - 1)), old = 0, size = below(8) ? 8 : 4;
    siginfo_t info = {.si_code = SI_QUEUE};
    info.si_pid = getpid(), info.si_int = below(100);
    switch (below(11)) {
    case 0: {
        struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | ANY(0, SA_ONSTACK)}, before;
        sigfillset(&action.sa_mask);
        if (!below(4)) action.sa_handler = signal == SIGWINCH ? SIG_DFL : SIG_IGN;
        else if (signal == SIGWINCH) action.sa_flags |= SA_RESETHAND;
        sigaction(signal, &action, &before);
        printf("\naction %ld was %d %x", signal, before.sa_sigaction == handle, before.sa_flags);
        show(&before.sa_mask, 8);
        below(2) ? CALL(rt_sigaction, number, 0, 0, size) : CALL(rt_sigaction, signal, BAD, 0, 8);
        CALL(rt_sigaction, SIGKILL, ANY(0, AT(&action)), 0, 8);
        break;
    }
    case 1 ... 2:
        CALL(rt_sigprocmask, ANY(SIG_BLOCK, SIG_BLOCK, SIG_UNBLOCK, SIG_SETMASK, 7), ANY(AT(&set), AT(&set), 0, BAD),
             AT(&old), size);
        show(&old, 8);
        break;
    case 3: CALL(rt_sigpending, ANY(AT(&old), BAD), ANY(8, 4, 9)), show(&old, 8); break;
    case 4: printf("\nkill %ld", number), printf(" %d", kill(getpid(), number)); break;
    case 5: printf("\ntgkill %ld", number), printf(" %d", tgkill(getpid(), gettid(), number)); break;
    case 6: printf("\nqueue %ld", number), printf(" %ld", syscall(SYS_rt_sigqueueinfo, getpid(), number, &info)); break;
    case 7:
        printf("\nqueue for thread %ld", number);
        printf(" %ld", syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, &info));
        break;
    case 8:
        if (CALL(rt_sigtimedwait, AT(&set), AT(&info), AT(&(struct timespec){0, ANY(0, 0, -1)}), size) > 0)
            show_signal(&info);
        break;
    default: {
        stack_t stack = {alternate, ANY(0, 0, SS_DISABLE, SS_ONSTACK, AUTODISARM, 4),
             ANY(100, sizeof alternate)}, before;
        if (!CALL(sigaltstack, ANY(AT(&stack), AT(&stack), 0, BAD), AT(&before))) show_stack(&before);
    }
    }
}

int main(int count, char **words) {
    static const struct { const char *name; void (*step)(void); } subjects[] = {
        {"descriptors", descriptors}, {"memory", memory}, {"clocks", clocks}, {"signals", signals}};
    state = atol(words[2]);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
    for (int fd = 3; fd < 256; fd++) close(fd);
    int scratch = open("scratch", O_CREAT | O_RDWR, 0600);
    dup2(scratch, SCRATCH), close(scratch);
    for (int *each = (int[]){SIGPIPE, SIGUSR1, SIGUSR2, 40, 41, 0}; *each; each++) signal(*each, SIG_IGN);
    for (int i = 0; i < 4; i++)
        for (int step = 0; step < STEPS && !strcmp(words[1], subjects[i].name); step++) subjects[i].step();
    puts("");
}
