// Signals and cancellation that find their target computing, and signals that it waits for.
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include "show.h"

static _Atomic long handled, started, done, cleaned;
static __thread long own;

static NOINLINE unsigned long mix(unsigned long value) { return own += value >> 7, value * 31 + (value < 1ul << 63); }

// It keeps values in general, vector and x87 registers, in the flags and on the stack.
static NOINLINE unsigned long compute(unsigned long seed) {
    unsigned long (*volatile step)(unsigned long) = mix;
    unsigned char bytes[200] = {0};
    unsigned __int128 wide = seed;
    long double slow = seed;
    double quick = seed;
    own = 0;
    for (int i = 0; i < 300; i++) {
        for (int j = 0; j < 8; j++) slow = slow / 3 + j, quick = quick * 0.75 + j, wide += wide << 9 | j;
        memmove(bytes + 1, bytes, OPAQUE(199));
        bytes[0] = seed = step(seed ^ wide >> 64);
    }
    return digest(bytes, sizeof bytes) + (long)(slow * 1e9) + (long)(quick * 1e9) + own;
}

static unsigned long expected[2];

static void handle(int signal) {
    long before = own;
    CHECK(compute(1) == expected[1]);
    own = before, handled++;
}

static void *keep_computing(void *unused) {
    for (started++; !done;) CHECK(compute(0) == expected[0]);
    return NULL;
}

// In a domain, the stand-in for this instruction keeps registers below the red zone.
static void *keep_asking(void *unused) {
    for (started++; !done;) {
        long leaf = 0, subleaf = 0, first = 11, second = 22;
        __asm__ volatile("cpuid" : "+a"(leaf), "+c"(subleaf), "+D"(first), "+S"(second) : : "rbx", "rdx");
        CHECK(leaf > 0 && first == 11 && second == 22);
    }
    return NULL;
}

static sigjmp_buf again;
static void leap(int signal) { siglongjmp(again, 1); }

static void *keep_leaping(void *unused) {
    if (sigsetjmp(again, 1)) handled++;
    // Each frame that is left behind is at a new address.
    volatile char *room = __builtin_alloca(64 * handled + 1);
    for (started++; !done;) *room = 1;
    return NULL;
}

static void clean(void *unused) { cleaned++; }

static void *spin(void *unused) {
    pthread_cleanup_push(clean, NULL);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (started++;;) compute(0);
    pthread_cleanup_pop(0);
}

static void *collect(void *set) {
    int signal;
    started++;
    return (void *)(long)(sigwait(set, &signal) ? -1 : signal);
}

static pthread_t start(void *(*routine)(void *), void *argument) {
    pthread_t thread;
    started = handled = done = 0;
    CHECK(pthread_create(&thread, NULL, routine, argument) == 0);
    while (!started) usleep(100);
    return thread;
}

static long finish(pthread_t thread) {
    void *result;
    done = 1;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

static void pester(void *(*routine)(void *), void (*handler)(int), int count) {
    signal(SIGUSR1, handler);
    pthread_t thread = start(routine, NULL);
    for (int sent = 1; sent <= count; sent++) {
        CHECK((sent % 2 ? pthread_kill(thread, SIGUSR1) : kill(getpid(), SIGUSR1)) == 0);
        while (handled < sent) usleep(100);
    }
    finish(thread);
    SHOW(handled);
}

static void mask(int how, int signal) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, signal);
    pthread_sigmask(how, &set, NULL);
}

static void *unblocked_computing(void *unused) { return mask(SIG_UNBLOCK, SIGUSR1), keep_computing(NULL); }
static void *unblocked_asking(void *unused) { return mask(SIG_UNBLOCK, SIGUSR1), keep_asking(NULL); }
static void *unblocked_leaping(void *unused) { return mask(SIG_UNBLOCK, SIGUSR1), keep_leaping(NULL); }

int main(void) {
    SHOW(expected[0] = compute(0)), SHOW(expected[1] = compute(1));
    mask(SIG_BLOCK, SIGUSR1);
    pester(unblocked_computing, handle, 40);
    pester(unblocked_asking, handle, 40);
    pester(unblocked_leaping, leap, 40);

    for (int round = 0; round < 3; round++) {
        pthread_t thread = start(spin, NULL);
        pthread_cancel(thread);
        SHOW(finish(thread) == (long)PTHREAD_CANCELED), SHOW(cleaned);
    }

    // With no handler, one of these would end the process and the other be ignored.
    const int awaited[] = {SIGUSR2, SIGWINCH};
    for (size_t i = 0; i < COUNT(awaited); i++) {
        sigset_t set;
        sigemptyset(&set), sigaddset(&set, awaited[i]);
        mask(SIG_BLOCK, awaited[i]);
        pthread_t thread = start(collect, &set);
        usleep(5000);
        pthread_kill(thread, awaited[i]);
        SHOW(finish(thread));
    }
}
