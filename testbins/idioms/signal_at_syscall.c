// A `syscall` keeps the vector registers, the x87 stack and the flags, even if a handler runs as it returns.
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "show.h"

static volatile double noise = 1.5;
static volatile long double wide_noise = 2.5;

static void handler(int signal) {
    char text[64];
    snprintf(text, sizeof text, "%f %Lf", noise *= signal, wide_noise *= signal);
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pcmpeqd %xmm\\n, %xmm\\n; .endr; clc");
}

#define RAISE(process, ...) \
    __asm__ volatile("stc; syscall; setc %0" : "=q"(carry), "+a"(number), __VA_ARGS__ : "D"(process), "S"((long)SIGUSR1) : "rcx", "r11", "memory")

int main(void) {
    signal(SIGUSR1, handler);
    long process = getpid(), number = SYS_kill;
    unsigned char carry;
    double x = noise * 3, y = noise * 5;
    RAISE(process, "+x"(x), "+x"(y));
    SHOW_REAL(x), SHOW_REAL(y), SHOW(carry);

    long double z = wide_noise * 7;
    number = SYS_kill;
    RAISE(process, "+t"(z));
    SHOW_REAL(z), SHOW_REAL(noise);
}
