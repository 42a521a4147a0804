// A handler that finds %rip between two labels around a blocked system call, as glibc does to cancel a thread.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include "show.h"

long marked_read(int, void *, long);
extern const char range_start[], range_end[];
static int ends[2];
static _Atomic int was_inside;

static void handle(int signal, siginfo_t *info, void *context) {
    const char *at = (const char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    was_inside |= at >= range_start && at < range_end;
}

static void *read_many(void *unused) {
    for (char byte = 1; byte;) marked_read(ends[0], &byte, 1);
    return NULL;
}

int main(void) {
    pthread_t thread;
    CHECK(pipe(ends) == 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    CHECK(pthread_create(&thread, NULL, read_many, NULL) == 0);
    // This makes the call hot, for a layout by profile.
    for (int i = 0; i < 5000; i++) CHECK(write(ends[1], "x", 1) == 1);
    for (int i = 0; i < 5000 && !was_inside; i++) usleep(1000), pthread_kill(thread, SIGUSR1);
    CHECK(write(ends[1], "", 1) == 1 && pthread_join(thread, NULL) == 0);
    SHOW(was_inside);
}
//--- marked.S
#include "asm.h"
.globl range_start, range_end
fn marked_read
    .cfi_startproc
range_start:
    xor %eax, %eax
    syscall
range_end:
    ret
    .cfi_endproc
endfn marked_read
