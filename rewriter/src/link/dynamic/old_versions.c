/* Old versions of glibc's symbols, in terms of today's. stand_ins.rs lists them, and each link defines a WANT_
   for those that it uses, so that the rest fetch nothing from the C library. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <math.h>
#include <pthread.h>
#include <regex.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

/* Before any library's constructor. */
#define AT_START(function) \
    __attribute__((used, section(".preinit_array"))) static void (*function##_entry)(void) = function

#ifdef WANT_fmemopen
struct memory_file {
    char *bytes;
    /* `end` is the furthest that the stream has been, or the text's length at the start. */
    size_t capacity, position, end;
    int is_text;
    char own_bytes[];
};

static size_t at_most(size_t count, size_t limit) { return count < limit ? count : limit; }

/* Returns whether the end has moved. */
static int advance(struct memory_file *file, size_t count) {
    file->position += count;
    if (file->position <= file->end) return 0;
    file->end = file->position;
    return 1;
}

static ssize_t read_memory(void *cookie, char *to, size_t count) {
    struct memory_file *file = cookie;
    count = at_most(count, file->capacity - file->position);
    memcpy(to, file->bytes + file->position, count);
    if (count) advance(file, count);
    return count;
}

static ssize_t write_memory(void *cookie, const char *from, size_t count) {
    struct memory_file *file = cookie;
    size_t terminator = file->is_text && !(count && from[count - 1] == 0), room = file->capacity - file->position;
    if (room <= terminator && count + terminator > room) return errno = ENOSPC, 0;
    count = at_most(count, room - terminator);
    memcpy(file->bytes + file->position, from, count);
    if (advance(file, count) && terminator) file->bytes[file->end] = 0;
    return count;
}

static int seek_memory(void *cookie, off64_t *offset, int whence) {
    struct memory_file *file = cookie;
    /* From the end, it counted backwards. */
    size_t target = whence == SEEK_END   ? (file->is_text ? file->end : file->capacity) - *offset
                    : whence == SEEK_CUR ? file->position + *offset
                                         : (size_t)*offset;
    if (target > file->capacity) return -1;
    *offset = file->position = target;
    return 0;
}

static int close_memory(void *cookie) { return free(cookie), 0; }

FILE *__sfi_old_fmemopen(void *bytes, size_t capacity, const char *mode) {
    if (!capacity || (bytes && capacity > -(uintptr_t)bytes)) return errno = EINVAL, NULL;
    struct memory_file *file = calloc(1, sizeof *file + (bytes ? 0 : at_most(capacity, PTRDIFF_MAX)));
    if (!file) return NULL;
    *file = (struct memory_file){bytes ? bytes : file->own_bytes, capacity, .is_text = !*mode || mode[1] != 'b'};
    if (*mode == 'w') *file->bytes = 0;
    file->end = strnlen(file->bytes, capacity);
    if (*mode == 'a') file->position = file->end;
    FILE *stream = fopencookie(file, mode, (cookie_io_functions_t){read_memory, write_memory, seek_memory, close_memory});
    if (!stream) free(file);
    return stream;
}
#endif

#ifdef WANT_glob
/* A caller that brings its own functions need not bring gl_lstat. */
int __sfi_old_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *result) {
    if (!result || !(flags & GLOB_ALTDIRFUNC)) return glob(pattern, flags, on_error, result);
    glob_t copy = *result;
    copy.gl_lstat = copy.gl_stat;
    int status = glob(pattern, flags, on_error, &copy);
    copy.gl_lstat = result->gl_lstat;
    *result = copy;
    return status;
}
#endif

/* The NaN for a negative number had no sign. */
#define LOGARITHM(type, name) \
    type __sfi_old_##name(type x) { return isless(x, 0) ? (type)fabs(name(x)) : name(x); }

#ifdef WANT_log
LOGARITHM(double, log)
#endif
#ifdef WANT_logf
LOGARITHM(float, logf)
#endif
#ifdef WANT_log2
LOGARITHM(double, log2)
#endif
#ifdef WANT_log2f
LOGARITHM(float, log2f)
#endif

#ifdef WANT_nftw
int __sfi_old_nftw(const char *path, __nftw_func_t visit, int descriptors, int flags) {
    return nftw(path, visit, descriptors, flags & (FTW_PHYS | FTW_MOUNT | FTW_CHDIR | FTW_DEPTH));
}
#endif

#ifdef WANT_pthread_kill
/* It failed for a thread that had ended, as asking for that thread's clock still does. */
int __sfi_old_pthread_kill(pthread_t thread, int signal) {
    clockid_t clock;
    return pthread_getcpuclockid(thread, &clock) == ESRCH ? ESRCH : pthread_kill(thread, signal);
}
#endif

#ifdef WANT_quick_exit
void __call_tls_dtors(void);

void __sfi_old_quick_exit(int status) {
    __call_tls_dtors();
    quick_exit(status);
}
#endif

#ifdef WANT_realpath
char *__sfi_old_realpath(const char *path, char *resolved) {
    if (!resolved) return errno = EINVAL, NULL;
    return realpath(path, resolved);
}
#endif

#ifdef WANT_regexec
int __sfi_old_regexec(const regex_t *pattern, const char *text, size_t count, regmatch_t *matches, int flags) {
    return regexec(pattern, text, count, matches, flags & (REG_NOTBOL | REG_NOTEOL));
}
#endif

#if defined WANT_xmknod || defined WANT_xmknodat
int __sfi_old_xmknodat(int version, int folder, const char *path, mode_t mode, dev_t *device) {
    (void)version;
    return mknodat(folder, path, mode, *device);
}

int __sfi_old_xmknod(int version, const char *path, mode_t mode, dev_t *device) {
    return __sfi_old_xmknodat(version, AT_FDCWD, path, mode, device);
}
#endif

enum { ERRORS = 135, SIGNALS = 65 };
const int __sfi_old_sys_nerr = ERRORS;

#ifdef WANT_sys_errlist
const char *__sfi_old_sys_errlist[ERRORS];

static void describe_errors(void) {
    for (int number = 0; number < ERRORS; number++) __sfi_old_sys_errlist[number] = strerrordesc_np(number);
}
AT_START(describe_errors);
#endif

#ifdef WANT_sys_siglist
const char *__sfi_old_sys_siglist[SIGNALS];

static void describe_signals(void) {
    for (int number = 0; number < SIGNALS; number++) __sfi_old_sys_siglist[number] = sigdescr_np(number);
}
AT_START(describe_signals);
#endif

/* Since glibc 2.34 nothing reads these. */
void *__sfi_old_malloc_hook, *__sfi_old_realloc_hook, *__sfi_old_memalign_hook, *__sfi_old_free_hook;
