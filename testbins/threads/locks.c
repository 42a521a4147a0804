// Each kind of lock that glibc builds on futexes, under contention.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

#include "show.h"

enum { THREADS = 6, ROUNDS = 5000 };

static pthread_mutex_t plain = PTHREAD_MUTEX_INITIALIZER, inheriting, robust;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_rwlock_t pair_lock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_spinlock_t spin;
static pthread_barrier_t barrier;
static sem_t tokens;
static long counts[4], pair[2], turn, onces;
static atomic_long atomic_count, leaders;

static void count_once(void) { onces++; }

static void *work(void *argument) {
    long me = (long)argument;
    pthread_once(&once, count_once);
    leaders += pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD;
    for (int i = 0; i < ROUNDS; i++) {
        CHECK(pthread_mutex_lock(&plain) == 0);
        counts[0]++, pthread_mutex_unlock(&plain);
        CHECK(pthread_mutex_lock(&inheriting) == 0);
        counts[1]++;
        CHECK(pthread_mutex_unlock(&inheriting) == 0);
        sem_wait(&tokens), counts[2]++, sem_post(&tokens);
        if (i % 100 == 0) pthread_spin_lock(&spin), counts[3]++, pthread_spin_unlock(&spin);
        if (i % 8 == 0) pthread_rwlock_wrlock(&pair_lock), pair[0]++, pair[1]++;
        else pthread_rwlock_rdlock(&pair_lock);
        CHECK(pair[0] == pair[1]);
        pthread_rwlock_unlock(&pair_lock);
        atomic_count += me;
    }
    for (int i = 0; i < 20; i++) {
        pthread_mutex_lock(&plain);
        while (turn % THREADS != me) pthread_cond_wait(&changed, &plain);
        turn++;
        pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&plain);
    }
    return (void *)(me * me);
}

static void *die_holding(void *unused) { return (void *)(long)pthread_mutex_lock(&robust); }

static struct timespec soon(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    time.tv_nsec += 2000000;
    if (time.tv_nsec >= 1000000000) time.tv_sec++, time.tv_nsec -= 1000000000;
    return time;
}

static void *time_out(void *mutex) {
    struct timespec end = soon(CLOCK_REALTIME);
    SHOW(pthread_mutex_trylock(mutex) == EBUSY);
    SHOW(pthread_mutex_timedlock(mutex, &end) == ETIMEDOUT);
    return NULL;
}

static void run(void *(*routine)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, routine, argument) == 0 && pthread_join(thread, NULL) == 0);
}

int main(void) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&robust, &attributes) == 0);
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    CHECK(pthread_mutex_init(&inheriting, &attributes) == 0);
    pthread_spin_init(&spin, 0), pthread_barrier_init(&barrier, NULL, THREADS), sem_init(&tokens, 0, 1);

    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) {
        void *result;
        CHECK(pthread_join(threads[i], &result) == 0);
        SHOW((long)result);
    }
    for (size_t i = 0; i < COUNT(counts); i++) SHOW(counts[i]);
    SHOW(pair[0]), SHOW(turn), SHOW(onces), SHOW(atomic_count), SHOW(leaders);

    run(die_holding, NULL);
    SHOW(pthread_mutex_lock(&robust) == EOWNERDEAD);
    pthread_mutex_lock(&plain), run(time_out, &plain);
    pthread_mutex_lock(&inheriting), run(time_out, &inheriting);
    struct timespec end = soon(CLOCK_MONOTONIC);
    SHOW(pthread_cond_clockwait(&changed, &plain, CLOCK_MONOTONIC, &end) == ETIMEDOUT);
}
