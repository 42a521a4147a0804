// Runs each generated case on random state, and prints the state that it leaves on one line.
#include <pthread.h>

#include "show.h"

struct state {
    uint64_t registers[15], flags, red_zone[16], vectors[32];
};

_Alignas(64) struct state before, after;
_Alignas(64) unsigned char memory[512];
_Alignas(64) __thread unsigned char per_thread[512];
__thread void *thread_slot;
void *stack_slot, *saved_stack;
extern void (*const cases[])(void);

__asm__(".globl returns_elsewhere\n"
        ".type returns_elsewhere, @function\n"
        "returns_elsewhere: ret");

static void *run_cases(void *unused) {
    static const char *const names[] = {"rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "r8",
                                        "r9",  "r10", "r11", "r12", "r13", "r14", "r15"};
    for (int n = 0; cases[n]; n++) {
        fill_random(&before, sizeof before);
        fill_random(memory, sizeof memory);
        fill_random(per_thread, sizeof per_thread);
        cases[n]();
        for (int i = 0; i < 15; i++) printf("%s=%lx ", names[i], after.registers[i]);
        for (int i = 0; i < 16; i++) printf("-%d(rsp)=%lx ", 8 * (i + 1), after.red_zone[i]);
        printf("flags=%lx vectors=%llx memory=%llx tls=%llx\n", after.flags, digest(after.vectors, sizeof after.vectors),
               digest(memory, sizeof memory), digest(per_thread, sizeof per_thread));
    }
    return unused;
}

// Where there can be a second thread, use it: it shows up a guard that finds the first one's storage.
int main(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_cases, NULL) == 0) return pthread_join(thread, NULL);
    run_cases(NULL);
}
