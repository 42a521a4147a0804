// Makes random system calls, many of them wrong, and prints what each did. Arguments: a subject and a seed.
//
// These differences from Linux are meant, so no call here meets them:
// - A domain sleeps by no clock of processor time, and has no timer on a thread's.
// - Nothing is executable, and a mapped file is a copy: it cannot be shared while writable, grow or be dropped.
// - Past the end of a mapped file, or of shared pages that have grown, there are zeros and no SIGBUS.
// - Only writable pages move, never to a fixed place, and MADV_FREE drops pages at once, as it may.
// - A call that changes or reads several mappings does all or nothing, where Linux stops at the first bad page.
// - A call with two faults may report either, as POSIX allows.
// - A read of no bytes does not notice a directory, as its manual page allows.
// - Pipes have no packet mode, and only O_APPEND and O_NONBLOCK can be changed.
// - An epoll watches no other, and takes a descriptor and its duplicate for one.
// - When several signals come due at once, each handler runs in turn. Linux starts all, so the last runs first.
// - Ids, limits, scheduling and the machine's description are the domain's own.
// - A hard link is never made through a symbolic one.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE = 4096, PAGES = 12, BAD = 8, SCRATCH = 100, AUTODISARM = 1 << 31 };

static unsigned long state;

static long below(long count) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % count;
}

#define ANY(...) ({ long choices[] = {__VA_ARGS__}; choices[below(sizeof choices / sizeof(long))]; })
#define CALL(name, ...) call(#name, SYS_##name, (long[6]){__VA_ARGS__})
// For a result that is the process's own.
#define TRY(name, ...) try(#name, SYS_##name, (long[6]){__VA_ARGS__})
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

static long try(const char *name, long number, long *a) {
    long result = syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    result == -1 ? printf("\n%s fails %s", name, strerrorname_np(errno)) : printf("\n%s gives something", name);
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
        if (!CALL(pipe, ANY(AT(numbers), BAD))) close(numbers[0]), close(numbers[1]), numbers[0] = numbers[1] = 0;
        CALL(pipe2, ANY(AT(numbers), AT(numbers), BAD), O_NONBLOCK | ANY(0, O_CLOEXEC, 1)), show(numbers, 8);
        for (int i = 0; i < 2; i++)
            if (numbers[i] > 10) close(numbers[i]);
        break;
    case 15:
        if (!CALL(fstat, fd, ANY(AT(&file), AT(&file), BAD))) printf(" %o %ld", file.st_mode, file.st_size);
        break;
    case 16:
        if (!below(3)) CALL(fallocate, fd, 0, offset, ANY(1, 5000, 0, -1));
        else below(9) ? CALL(ftruncate, fd, offset) : below(2) ? CALL(fsync, fd) : CALL(fdatasync, fd);
        break;
    case 17: CALL(fadvise64, fd, 0, ANY(0, -1), ANY(0, 4, 6)); break;
    case 18: CALL(ioctl, fd, ANY(FIONREAD, TCGETS), AT(numbers)), show(numbers, 4); break;
    case 19: below(2) || !is_plain ? CALL(umask, ANY(0, 022, 077, 07027)) : CALL(fchmod, fd, mode); break;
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

static void events(void) {
    static int epoll, ends[4];
    if (!epoll) pipe2(ends, O_NONBLOCK), pipe2(ends + 2, O_NONBLOCK), epoll = epoll_create1(0);
    long end = ends[below(4)], mask = 0, count;
    struct epoll_event wanted = {ANY(EPOLLIN, EPOLLOUT) | ANY(0, EPOLLET, EPOLLONESHOT), {.u64 = below(1000)}}, got[4];
    char bytes[8] = "";
    switch (below(9)) {
    case 0: close(below(2) ? CALL(epoll_create, ANY(1, 0, -1)) : CALL(epoll_create1, ANY(0, EPOLL_CLOEXEC, 1))); break;
    case 1 ... 3:
        CALL(epoll_ctl, epoll, ANY(EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, 9), ANY(end, end, end, SCRATCH, 99),
             ANY(AT(&wanted), AT(&wanted), AT(&wanted), BAD));
        break;
    case 4: below(2) ? CALL(write, end, AT(bytes), 1) : CALL(read, end, AT(bytes), 8); break;
    case 5:
        CALL(epoll_ctl, ANY(ends[0], 99), EPOLL_CTL_ADD, ends[1], AT(&wanted));
        CALL(epoll_wait, ANY(end, 99), AT(got), 1, 0);
        break;
    case 6:
        count = below(2) ? CALL(epoll_wait, epoll, AT(got), ANY(1, 4, 4, 0, -1), !below(20))
                         : CALL(epoll_pwait, epoll, AT(got), 4, 0, ANY(0, AT(&mask), BAD), ANY(8, 8, 4));
        show(got, count * (long)sizeof *got);
        break;
    case 7: CALL(poll, AT(&(struct pollfd){epoll, POLLIN}), 1, 0); break;
    default:
        CALL(getpeername, ANY(end, 99), AT(bytes), AT(&mask)), CALL(getsockname, ANY(end, 99), AT(bytes), AT(&mask));
        CALL(getsockopt, ANY(end, 99), 1, 3, AT(bytes), AT(&mask));
    }
}

static void names(void) {
    static int top, inner;
    if (!top) mkdir("inner", 0700), top = open(".", O_PATH), inner = open("inner", O_RDONLY);
#define NAME ANY(AT("a"), AT("b"), AT("c"), AT("d"), AT("a/e"), AT("b/e"))
#define FROM ANY(AT_FDCWD, top, inner)
    long name = NAME, other = NAME, from = FROM, to = FROM, mode = ANY(0700, 0755), found;
    char text[4096] = "";
    struct stat file;
    fstat(inner, &file);
    long user = ANY(-1, (long)file.st_uid), group = ANY(-1, (long)file.st_gid);
    switch (below(20)) {
    case 17: below(2) ? CALL(chown, name, user, group) : CALL(lchown, name, user, group); break;
    case 18:
        below(2) ? CALL(fchownat, from, name, user, group, ANY(0, AT_SYMLINK_NOFOLLOW, 1))
                 : CALL(fchown, ANY(inner, 99), user, group);
        break;
    case 0: close(below(2) ? CALL(creat, name, mode) : CALL(openat, from, name, ANY(O_RDONLY, O_CREAT), mode)); break;
    case 1: CALL(mkdirat, from, name, mode); break;
    case 2 ... 4: CALL(unlinkat, from, name, ANY(0, AT_REMOVEDIR)); break;
    case 5: below(2) ? CALL(rename, name, other) : CALL(renameat, from, name, to, other); break;
    case 6: CALL(renameat2, from, name, to, other, ANY(0, RENAME_NOREPLACE, RENAME_EXCHANGE, 64)); break;
    case 7: below(2) ? CALL(link, name, other) : CALL(linkat, from, name, to, other, 0); break;
    case 8: below(2) ? CALL(symlink, name, other) : CALL(symlinkat, name, to, other); break;
    case 9:
        below(2) ? CALL(readlink, name, AT(text), ANY(1, 9)) : CALL(readlinkat, from, name, AT(text), ANY(0, 9));
        printf(" %s", text);
        break;
    case 10:
        found = below(2) ? CALL(lstat, name, AT(&file))
                         : CALL(newfstatat, from, name, AT(&file), ANY(0, AT_SYMLINK_NOFOLLOW, 1));
        if (!found) printf(" %o %ld", file.st_mode, file.st_nlink);
        break;
    case 11: below(2) ? CALL(access, name, ANY(F_OK, W_OK, 8)) : CALL(faccessat, from, name, R_OK | X_OK); break;
    case 12: CALL(faccessat2, from, name, F_OK, ANY(0, AT_SYMLINK_NOFOLLOW, AT_EACCESS, 1)); break;
    case 13: below(2) ? CALL(truncate, name, ANY(0, 5, -1)) : CALL(fchmodat, from, name, mode); break;
    case 14:
        found = CALL(utimensat, from, name, AT(((long[]){1, 2, below(99), 4})), ANY(0, AT_SYMLINK_NOFOLLOW, 1));
        if (!found && !fstatat(from, (char *)name, &file, AT_SYMLINK_NOFOLLOW) && !S_ISLNK(file.st_mode))
            printf(" %ld", file.st_mtime);
        break;
    case 15:
        if (!CALL(chdir, name)) CALL(access, AT("e"), F_OK);
        CALL(fchdir, ANY(top, inner, SCRATCH, 99)), fchdir(ANY(top, inner));
        break;
    case 16:
        if (TRY(getcwd, ANY(AT(text), BAD), ANY(1, sizeof text)) > 0) printf(" %d", !!strstr(text, "/inner"));
        break;
    default: lseek(inner, 0, SEEK_SET), CALL(getdents64, ANY(inner, inner, top, SCRATCH), AT(text), ANY(1,
        sizeof text));
    }
}

// The kernel tells which pages can be read and written, with no fault.
static void show_pages(char *start, long count) {
    for (char *at = start; at < start + count * PAGE; at += PAGE) {
        pwrite(SCRATCH, at, 1, 0) == 1 ? show(at, 1) : (void)printf(" --");
        if (pread(SCRATCH, at, 1, 0) == 1) printf("w"), ++*at;
    }
}

static void memory(void) {
    static char *arena;
    if (!arena) arena = mmap(0, (PAGES + 4) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long page = below(PAGES), start = AT(arena + page * PAGE) + !below(10), one = ANY(0, 1, PAGE, PAGE);
    long some = ANY(0, 1, PAGE, PAGE + 1, 3 * PAGE), access = ANY(PROT_NONE, PROT_READ, 3, 3, 3);
    printf("\npage %ld + %ld", page, start % PAGE);
    switch (below(10)) {
    case 0 ... 2:
        CALL(mmap, start, some, access, MAP_ANONYMOUS | ANY(MAP_PRIVATE, MAP_PRIVATE, 0) | MAP_FIXED, -1,
             ANY(0, 0, 0, 1));
        break;
    case 3: CALL(munmap, start, some); break;
    case 4: CALL(mprotect, start, one, one ? ANY(access, access, 64) : access); break;
    case 5: CALL(madvise, start, one, ANY(MADV_DONTNEED, MADV_DONTNEED, MADV_NORMAL, MADV_WILLNEED, 999)); break;
    case 6: CALL(msync, start, some, ANY(0, MS_SYNC, MS_ASYNC, MS_SYNC | MS_ASYNC, 8)); break;
    case 7: CALL(mremap, start, PAGE, some, ANY(0, 0, 0, 64)); break;
    case 8: CALL(munlock, start, one), CALL(mlock, AT(&state), one); break;
    default: CALL(mmap, start, some, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    }
    show_pages(arena, PAGES);
}

// Maps a file or shared pages, and does one thing to them.
static void mappings(void) {
    static int files[8];
    if (!*files) {
        files[0] = open("mapped", O_CREAT | O_RDWR, 0600), files[1] = open("mapped", O_RDONLY);
        files[2] = open("mapped", O_WRONLY), files[3] = open(".", O_RDONLY), pipe(files + 4);
        files[6] = open("mapped", O_PATH), files[7] = open("/dev/zero", O_RDWR);
        for (int i = 0; i < 6 * PAGE - 100; i++) write(*files, &(char){below(256)}, 1);
    }
    int is_anonymous = !below(3), fd = below(2) ? files[below(2)] : ANY(files[2], files[3], files[4], 99, files[6],
        files[7]);
    long sharing = is_anonymous || fd == files[1] ? ANY(MAP_SHARED, MAP_SHARED, MAP_PRIVATE) : MAP_PRIVATE;
    long length = ANY(1, PAGE + 1, 3 * PAGE), pages = (length + PAGE - 1) / PAGE, access = ANY(PROT_READ, 3, 3);
    char *start = (char *)CALL(mmap, 0, length, access, sharing | (is_anonymous ? MAP_ANONYMOUS : 0), fd,
                               is_anonymous ? 0 : ANY(0, PAGE, 3 * PAGE, 100));
    if (start == MAP_FAILED) return;
    show_pages(start, pages), show(start + pages * PAGE - 104, 8);
    int can_drop = is_anonymous || sharing == MAP_SHARED;
    switch (below(5)) {
    case 0:
        if (can_drop) CALL(madvise, AT(start), PAGE, sharing == MAP_SHARED ? ANY(MADV_DONTNEED,
            MADV_FREE) : MADV_DONTNEED);
        break;
    case 1: CALL(mremap, AT(start), length, PAGE, ANY(0, MREMAP_MAYMOVE)), pages = 1; break;
    case 2:
        if (is_anonymous && access != PROT_READ) {
            start = (char *)CALL(mremap, AT(start), length, length + 9 * PAGE, MREMAP_MAYMOVE);
            CALL(madvise, AT(start), PAGE, MADV_DONTNEED), munmap(start + pages * PAGE, 9 * PAGE);
        }
        break;
    case 3: CALL(mprotect, AT(start), PAGE, ANY(PROT_NONE, PROT_READ, 3)); break;
    default: CALL(msync, AT(start), length, ANY(MS_SYNC, MS_ASYNC | MS_SYNC));
    }
    show_pages(start, pages), CALL(munmap, AT(start), pages * PAGE);
}

static void breaks(void) {
    // Standard output has its buffer by now, so nothing else moves the break.
    static char *first;
    if (!first) first = (char *)((syscall(SYS_brk, 0) + PAGE) & -PAGE), syscall(SYS_brk, first);
    long page = below(PAGES), wanted = page * PAGE + ANY(0, 0, 1, 100);
    char *at = first + page * PAGE;
    switch (below(6)) {
    case 0: printf("\nbrk %ld", syscall(SYS_brk, ANY(0, 1, -1, 1L << 60)) - AT(first)); break;
    case 1: CALL(madvise, AT(at) + !below(3), PAGE, MADV_DONTNEED); break;
    case 2: CALL(msync, AT(at), PAGE, MS_SYNC); break;
    default: printf("\nbrk %ld gives %ld", wanted, syscall(SYS_brk, first + wanted) - AT(first));
    }
    show_pages(first, PAGES + 1);
}

static void futexes(void) {
    static unsigned words[2], inheriting;
    long first = ANY(AT(words), AT(words), AT(words), AT(words) + 1), second = AT(words + 1), value = below(3);
    long flags = ANY(0, FUTEX_PRIVATE_FLAG), bits = ANY(-1, 1, 0);
    long limit = ANY(AT((long[]){0, 1000}), AT((long[]){0, 0}), AT((long[]){0, -1}), AT((long[]){-1, 0}), BAD);
    switch (below(8)) {
    case 0: CALL(futex, ANY(first, first, BAD), FUTEX_WAIT | flags, value, limit); break;
    case 1: CALL(futex, first, FUTEX_WAIT_BITSET | flags | ANY(0, FUTEX_CLOCK_REALTIME), value, limit, 0, bits); break;
    case 2:
        CALL(futex, first, ANY(FUTEX_WAKE, FUTEX_WAKE_BITSET, 99) | flags | ANY(0, 0, FUTEX_CLOCK_REALTIME), 1, 0, 0,
            bits);
        break;
    case 3:
        CALL(futex, first, ANY(FUTEX_REQUEUE, FUTEX_CMP_REQUEUE) | flags, ANY(1, -1), ANY(1, -1), second + !below(5),
            value);
        break;
    case 4: CALL(futex, first, FUTEX_WAKE_OP | flags, 1, 1, second, FUTEX_OP(below(6), below(9), below(6), 1)); break;
    case 5 ... 6:
        CALL(futex, AT(&inheriting), ANY(FUTEX_LOCK_PI, FUTEX_TRYLOCK_PI, FUTEX_UNLOCK_PI) | flags, 0, 0);
        printf(" own %d", (inheriting & FUTEX_TID_MASK) == gettid());
        break;
    default: *words = value;
    }
    show(words, sizeof words);
}

static void process(void) {
    long out[128] = {0}, result = ANY(AT(out), AT(out), BAD), resource = ANY(RLIMIT_NOFILE, RLIMIT_NOFILE, 99);
    switch (below(12)) {
    case 0: printf("\ngetpid %d", getpid() == gettid()), TRY(getppid), TRY(getpgrp), TRY(gettid); break;
    case 1: TRY(getuid), TRY(geteuid), TRY(getgid), TRY(getegid), TRY(getgroups, ANY(-1, 0, 128), AT(out)); break;
    case 2:
        below(2) ? CALL(getrlimit, resource, ANY(result, 0)) : CALL(prlimit64, 0, resource, 0, result), show(out, 16);
        break;
    case 3: CALL(uname, result), printf(" %s %s", (char *)out, ((struct utsname *)out)->machine); break;
    case 4:
        CALL(sysinfo, result), CALL(getcpu, ANY(result, 0), ANY(result, 0)), TRY(times, result), TRY(time, result);
        break;
    case 5:
        if (TRY(sched_getaffinity, 0, ANY(0, 4, 1020, sizeof out), result) > 0)
            CALL(sched_setaffinity, 0, sizeof out, ANY(AT(out), BAD)), CALL(sched_setaffinity, 0, 8, AT(&(long){0}));
        break;
    case 6: CALL(sched_getscheduler, ANY(0, -1)), CALL(sched_getparam, ANY(0, -1), ANY(result, 0)), show(out, 4); break;
    case 7:
        *out = below(2), result = ANY(result, 0);
        below(2) ? CALL(sched_setparam, ANY(0, -1), result) : CALL(sched_setscheduler, ANY(0, -1), ANY(SCHED_OTHER,
            99), result);
        break;
    case 8: CALL(sched_get_priority_min, below(8) - 1), CALL(sched_get_priority_max, below(5) - 1); break;
    case 9: CALL(sched_yield), CALL(prctl, PR_SET_NAME, ANY(AT("name"), BAD)); break;
    case 10: CALL(wait4, -1, 0, 1, 0), CALL(waitid, 0, 0, AT(out), 5); break;
    default:
        if (!CALL(arch_prctl, ANY(0x1003, 0x1003, 0x7777), result)) printf(" %d", *out == (long)pthread_self());
        CALL(set_robust_list, 0, ANY(24, 8));
    }
}

// Each is set far ahead, and read to the nearest thousand seconds.
static void timers(void) {
    static int ids[4] = {-1, -1, -1, -1};
    long fraction = ANY(0, 0, 0, 500, -1, 1000000000), out[4] = {0}, result = ANY(AT(out), AT(out), 0, BAD);
    long setting[] = {ANY(0, 2000), 0, ANY(0, 3000, 9000, 9000, -1), 0}, given = ANY(AT(setting), AT(setting),
        AT(setting), 0, BAD);
    setting[setting[2] ? 3 : 1] = fraction;
    int *id = &ids[below(4)];
    switch (below(8)) {
    case 0: printf("\nalarm gives %ld", (syscall(SYS_alarm, ANY(0, 5000)) + 500) / 1000); break;
    case 1:
        CALL(setitimer, ANY(ITIMER_REAL, ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF, 3), given, result), *out = 0;
        break;
    case 2: CALL(getitimer, ITIMER_REAL, result); break;
    case 3: {
        struct sigevent event = {.sigev_signo = ANY(SIGUSR1, SIGUSR1, 0, 65), ._sigev_un._tid = ANY(gettid(), 0)};
        event.sigev_notify = ANY(SIGEV_SIGNAL, SIGEV_NONE, SIGEV_THREAD_ID, 3);
        long clock = ANY(CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_BOOTTIME, CLOCK_MONOTONIC_RAW, 99);
        // Kernels differ in what they read back of a timer that sends nothing.
        if (*id < 0 && !TRY(timer_create, clock, ANY(AT(&event), AT(&event), 0, BAD), ANY(AT(id), AT(id), BAD)) &&
            event.sigev_notify == SIGEV_NONE)
            TRY(timer_delete, *id), *id = -1;
        break;
    }
    case 4 ... 5: TRY(timer_settime, *id, 0, given, result); break;
    case 6: TRY(timer_gettime, *id, result), TRY(timer_getoverrun, *id); break;
    default:
        if (!below(4)) TRY(timer_delete, *id), *id = -1;
    }
    printf(" %ld %ld", *out, (out[2] + 500) / 1000);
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
    switch (below(12)) {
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
    case 9:
        printf("\ntkill %ld", number), printf(" %ld", syscall(SYS_tkill, ANY(gettid(), gettid(), 0), number));
        break;
    case 6:
        printf("\nrt_sigqueueinfo %ld", number), printf(" %ld", syscall(SYS_rt_sigqueueinfo, getpid(), number, &info));
        break;
    case 7:
        printf("\nrt_tgsigqueueinfo %ld", number);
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

static _Atomic int handled, last_code, last_value, is_started;
static unsigned word, elsewhere;
static int idle[2];

static void note(int signal, siginfo_t *info, void *context) {
    last_code = info->si_code, last_value = info->si_code == SI_TIMER ? info->si_int : 0, handled++;
}

static void set_note(int signal, int flags) {
    sigaction(signal, &(struct sigaction){.sa_sigaction = note, .sa_flags = SA_SIGINFO | flags}, 0);
}

// Each of these lasts until a handler has run.
static void wait_in_some_way(long way) {
    long ages[] = {9999, 0}, nothing = 0, left[2] = {0};
    char byte;
    switch (way) {
    case 0: CALL(pause); break;
    case 1: CALL(rt_sigsuspend, AT(&nothing), 8); break;
    case 2: CALL(nanosleep, AT(ages), AT(left)), printf(" %d", *left > 9000); break;
    case 3: CALL(read, *idle, AT(&byte), 1); break;
    case 4: CALL(poll, AT(&(struct pollfd){*idle, POLLIN}), 1, -1); break;
    case 5: CALL(select, 0, 0, 0, 0, AT(ages)), printf(" %d", *ages > 9000); break;
    case 6: CALL(futex, AT(&word), FUTEX_WAIT_PRIVATE, word, ANY(0, AT(ages))); break;
    default:
        for (int before = handled; handled == before;) continue;
        printf("\nspinning ends");
    }
}

// The timers repeat, so one that expires before the wait has begun does no harm.
static void expiries(void) {
    if (!*idle) pipe(idle);
    long way = below(9), kind = below(way == 7 ? 4 : 2), often[] = {0, 1000, 0, 1000}, never[4] = {0};
    int id, signal = (int[]){SIGALRM, 42, SIGVTALRM, SIGPROF}[kind], which = kind ? kind - 1 : ITIMER_REAL;
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, signal), set_note(signal, 0);
    if (way == 8) sigprocmask(SIG_BLOCK, &set, 0);
    if (kind == 1) {
        struct sigevent event = {{below(99)}, signal, ANY(SIGEV_SIGNAL, SIGEV_THREAD_ID), ._sigev_un._tid = gettid()};
        syscall(SYS_timer_create, ANY(CLOCK_MONOTONIC, CLOCK_REALTIME), &event, &id);
        often[1] = often[3] = 1000000, TRY(timer_settime, id, ANY(0, TIMER_ABSTIME), AT(often), 0);
    } else {
        CALL(setitimer, which, AT(often), 0);
    }
    if (way == 8) {
        siginfo_t info;
        usleep(5000), CALL(rt_sigtimedwait, AT(&set), AT(&info), 0, 8), note(signal, &info, 0);
        if (kind == 1) printf(" overrun %d %d", info.si_overrun > 1, syscall(SYS_timer_getoverrun,
            id) == info.si_overrun);
    } else {
        wait_in_some_way(way);
    }
    kind == 1 ? syscall(SYS_timer_delete, id) : syscall(SYS_setitimer, which, never, 0);
    sigprocmask(SIG_UNBLOCK, &set, 0);
    printf(" code %d value %d", last_code, last_value);
}

static pthread_mutex_t robust;

static void *be_woken(void *bits) {
    return CALL(futex, AT(&word), FUTEX_WAIT_BITSET_PRIVATE, word, 0, 0, AT(bits)), NULL;
}
static void *be_interrupted(void *way) { return wait_in_some_way(AT(way)), NULL; }
static void *die_holding(void *unused) { return pthread_mutex_lock(&robust), NULL; }
static void *lock_and_unlock(void *unused) {
    return is_started = 1, die_holding(0), pthread_mutex_unlock(&robust), NULL;
}

static int be_cloned(void *other_word) {
    if (other_word) syscall(SYS_set_tid_address, other_word);
    return is_started = 1;
}

static void threads(void) {
    static _Alignas(16) char stack[1 << 16];
    pthread_t thread;
    pthread_mutexattr_t attributes;
    if (!*idle) pipe(idle), set_note(SIGUSR1, 0);
    switch (below(4)) {
    case 0: {
        long bits = ANY(1, 6);
        pthread_create(&thread, 0, be_woken, (void *)bits);
        while (!syscall(SYS_futex, &word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 1, &elsewhere, word)) sched_yield();
        long wrong_bits = syscall(SYS_futex, &elsewhere, FUTEX_WAKE_BITSET_PRIVATE, 1, 0, 0, 8);
        syscall(SYS_futex, &elsewhere, FUTEX_WAKE_BITSET_PRIVATE, 1, 0, 0, 3);
        // After a wake signal the loader waits again, at the first word.
        while (pthread_tryjoin_np(thread, 0)) syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1), sched_yield();
        printf(" woken early %ld", wrong_bits);
        break;
    }
    case 1:
        pthread_create(&thread, 0, be_interrupted, (void *)below(8));
        while (pthread_tryjoin_np(thread, 0)) pthread_kill(thread, SIGUSR1), usleep(200);
        break;
    case 2:
        pthread_mutexattr_init(&attributes), pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutexattr_setprotocol(&attributes, ANY(PTHREAD_PRIO_NONE, PTHREAD_PRIO_INHERIT));
        pthread_mutex_init(&robust, &attributes), pthread_mutex_lock(&robust), is_started = 0;
        pthread_create(&thread, 0, lock_and_unlock, 0);
        while (!is_started) sched_yield();
        pthread_mutex_unlock(&robust), pthread_join(thread, 0);
        pthread_create(&thread, 0, die_holding, 0), pthread_join(thread, 0);
        printf("\nrobust mutex gives %s", strerrorname_np(pthread_mutex_lock(&robust)));
        pthread_mutex_consistent(&robust), pthread_mutex_unlock(&robust);
        break;
    default: {
        int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_CHILD_CLEARTID;
        int moves = below(2), parent_s = 0, words[] = {1, 1};
        is_started = 0;
        int id = clone(be_cloned, stack + sizeof stack, flags | ANY(0, CLONE_PARENT_SETTID), moves ? words + 1 : 0,
                       &parent_s, 0, words);
        while (((volatile int *)words)[moves]) syscall(SYS_futex, words + moves, FUTEX_WAIT, 1, 0);
        printf("\nclone gives %d %d %d", id > 0, parent_s == id, is_started);
        printf("\nset_tid_address gives %d %d", words[0], words[1]);
    }
    }
}

int main(int count, char **words) {
    static const struct subject { const char *name; void (*step)(void); int steps; } subjects[] = {
        {"descriptors", descriptors, 3000}, {"names", names, 3000}, {"memory", memory, 3000}, {"mappings", mappings,
            1500},
        {"breaks", breaks, 1500}, {"futexes", futexes, 1500}, {"clocks", clocks, 3000}, {"timers", timers, 3000},
        {"expiries", expiries, 60}, {"signals", signals, 3000}, {"process", process, 1500}, {"threads", threads, 60},
        {"events", events, 1500}, {0}};
    printf("%s", words[1]);
    state = atol(words[2]);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
    for (int fd = 3; fd < 256; fd++) close(fd);
    int scratch = open("scratch", O_CREAT | O_RDWR, 0600);
    dup2(scratch, SCRATCH), close(scratch);
    for (int *each = (int[]){SIGPIPE, SIGUSR1, SIGUSR2, 40, 41, 0}; *each; each++) signal(*each, SIG_IGN);
    for (const struct subject *each = subjects; each->name; each++)
        for (int step = 0; step < each->steps && !strcmp(words[1], each->name); step++) each->step();
    puts("");
}
