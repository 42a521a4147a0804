// Signals and cancellation between threads, most of which find their target blocked.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "show.h"

static int ends[2];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static _Atomic long handled, cleaned;
static _Atomic pthread_t handler_thread;

static void handle(int signal) { handler_thread = pthread_self(), handled++; }
static void clean(void *held) {
    cleaned++;
    if (held) pthread_mutex_unlock(held);
}

static void *read_one(void *unused) {
    char byte;
    pthread_cleanup_push(clean, NULL);
    if (read(ends[0], &byte, 1) != 1) byte = errno;
    pthread_cleanup_pop(0);
    return (void *)(long)byte;
}

static void *await(void *unused) {
    pthread_mutex_lock(&mutex);
    pthread_cleanup_push(clean, &mutex);
    for (;;) pthread_cond_wait(&never, &mutex);
    pthread_cleanup_pop(0);
}

static void *doze(void *unused) { return (void *)(long)(sleep(1000) > 900); }

static void *compute(void *unused) {
    for (;;) pthread_testcancel();
}

static void *collect(void *set) {
    int signal;
    return (void *)(long)(sigwait(set, &signal) ? -1 : signal);
}

static pthread_t start(void *(*routine)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, routine, argument) == 0);
    usleep(5000);
    return thread;
}

static long finish(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

// The thread may not have blocked yet.
static long pester(pthread_t thread) {
    void *result;
    while (pthread_tryjoin_np(thread, &result)) pthread_kill(thread, SIGUSR1), usleep(1000);
    return (long)result;
}

int main(void) {
    CHECK(pipe(ends) == 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_RESTART}, NULL);
    pthread_t thread = start(read_one, NULL);
    pthread_kill(thread, SIGUSR1);
    while (!handled) usleep(1000);
    SHOW(pthread_equal(handler_thread, thread) != 0);
    CHECK(write(ends[1], "x", 1) == 1);
    SHOW(finish(thread));

    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle}, NULL);
    SHOW(pester(start(read_one, NULL)) == EINTR);
    SHOW(pester(start(doze, NULL)));

    void *(*const routines[])(void *) = {read_one, await, doze, compute};
    for (size_t i = 0; i < COUNT(routines); i++) {
        pthread_cancel(thread = start(routines[i], NULL));
        SHOW(finish(thread) == (long)PTHREAD_CANCELED), SHOW(cleaned);
    }

    sigset_t set, none;
    sigemptyset(&none), sigemptyset(&set), sigaddset(&set, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    thread = start(collect, &set);
    kill(getpid(), SIGUSR1);
    SHOW(finish(thread));
    handled = 0, raise(SIGUSR1);
    SHOW(handled), SHOW(sigsuspend(&none)), SHOW(handled);
    raise(SIGUSR1);
    SHOW(handled);
}
