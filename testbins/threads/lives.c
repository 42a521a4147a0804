// What is a thread's own, and the ways in which it ends.
// @link: -lm
// @status: 7
#define _GNU_SOURCE
#include <aio.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <unistd.h>

#include "show.h"

static __thread long own = 42;
static __thread char zeros[10000];
static pthread_key_t key;
static pthread_barrier_t barrier;
static _Atomic long destroyed;
static pthread_t first;

static void destroy(void *value) { destroyed += (long)value; }

static void *keep(void *argument) {
    long me = (long)argument;
    CHECK(own == 42 && !zeros[9999] && gettid() != getpid() && fegetround() == FE_UPWARD);
    own = errno = zeros[9999] = me;
    pthread_setspecific(key, argument);
    char *block = malloc(me << 16);
    memset(block, me, me << 16);
    pthread_barrier_wait(&barrier);
    jmp_buf place;
    if (!setjmp(place)) longjmp(place, 1);
    CHECK(own == me && errno == me && zeros[9999] == me && block[(me << 16) - 1] == me);
    free(block);
    if (me % 2) pthread_exit(argument);
    return argument;
}

static void *is_on(void *stack) { return (void *)(long)((char *)__builtin_frame_address(0) - (char *)stack < 1 << 18); }

static void *outlive(void *unused) {
    void *result;
    CHECK(pthread_join(first, &result) == 0);
    SHOW((long)result);
    exit(7);
}

static void *read_own_clock(void *unused) {
    clockid_t clock;
    return (void *)(long)(pthread_getcpuclockid(pthread_self(), &clock) || clock_gettime(clock, &(struct timespec){0}));
}

static void *idle(void *unused) {
    for (;;) pause();
}

int main(void) {
    pthread_t threads[4], thread;
    void *result;
    pthread_key_create(&key, destroy);
    pthread_barrier_init(&barrier, NULL, COUNT(threads));
    fesetround(FE_UPWARD);
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT(threads); i++) CHECK(pthread_create(&threads[i], NULL, keep, (void *)(i + 1)) == 0);
        for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], &result), SHOW((long)result);
    }
    SHOW(own), SHOW(destroyed);

    pthread_attr_t attributes;
    char *stack = aligned_alloc(4096, 1 << 18);
    pthread_attr_init(&attributes), pthread_attr_setstack(&attributes, stack, 1 << 18);
    CHECK(pthread_create(&thread, &attributes, is_on, stack) == 0 && pthread_join(thread, &result) == 0);
    SHOW((long)result);

    struct sched_param usual = {0};
    pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setschedpolicy(&attributes, SCHED_OTHER), pthread_attr_setschedparam(&attributes, &usual);
    CHECK(pthread_create(&thread, &attributes, read_own_clock, NULL) == 0 && pthread_join(thread, &result) == 0);
    SHOW((long)result), SHOW(pthread_setschedprio(pthread_self(), 0)), SHOW(pthread_setschedprio(pthread_self(), 1));

    // glibc serves this on a thread.
    int ends[2];
    char byte;
    CHECK(pipe(ends) == 0 && write(ends[1], "a", 1) == 1);
    struct aiocb request = {.aio_fildes = ends[0], .aio_buf = &byte, .aio_nbytes = 1};
    CHECK(aio_read(&request) == 0 && aio_suspend(&(const struct aiocb *){&request}, 1, NULL) == 0);
    SHOW(aio_return(&request));

    first = pthread_self();
    CHECK(pthread_create(&thread, NULL, idle, NULL) == 0 && pthread_detach(thread) == 0);
    CHECK(pthread_create(&thread, NULL, outlive, NULL) == 0);
    pthread_exit((void *)99);
}
