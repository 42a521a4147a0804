// Runs a module that wasm2c translated under the name `m`, with the little of WASI that serve.c needs.
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "m.h"

enum { WASI_EBADF = 8, WASI_EIO = 29 };

typedef struct w2c_wasi__snapshot__preview1 {
    w2c_m module;
} host;
#define WASI(name) w2c_wasi__snapshot__preview1_##name

static void *at(host *self, u32 address) { return w2c_m_memory(&self->module)->data + address; }

// Only the first buffer that is not empty is used, as a short read or write may.
static u32 transfer(host *self, bool is_read, u32 descriptor, u32 vectors, u32 count, u32 result) {
    const u32 *vector = at(self, vectors);
    while (count > 1 && vector[1] == 0) vector += 2, count--;
    void *bytes = at(self, vector[0]);
    ssize_t size = is_read ? read(descriptor, bytes, vector[1]) : write(descriptor, bytes, vector[1]);
    *(u32 *)at(self, result) = size;
    return size < 0 ? WASI_EIO : 0;
}

u32 WASI(fd_read)(host *self, u32 descriptor, u32 vectors, u32 count, u32 result) {
    return transfer(self, true, descriptor, vectors, count, result);
}

u32 WASI(fd_write)(host *self, u32 descriptor, u32 vectors, u32 count, u32 result) {
    return transfer(self, false, descriptor, vectors, count, result);
}

u32 WASI(clock_time_get)(host *self, u32 clock, u64 precision, u32 result) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    *(u64 *)at(self, result) = time.tv_sec * 1000000000ull + time.tv_nsec;
    return 0;
}

u32 WASI(environ_sizes_get)(host *self, u32 count, u32 size) { return *(u32 *)at(self, count) = *(u32 *)at(self, size) = 0; }

// Some versions of wasi-libc ask for the arguments even if `main` takes none.
u32 WASI(args_sizes_get)(host *self, u32 count, u32 size) { return WASI(environ_sizes_get)(self, count, size); }

u32 WASI(args_get)(host *self, u32 pointers, u32 bytes) { return 0; }

u32 WASI(fd_prestat_get)(host *self, u32 descriptor, u32 result) { return WASI_EBADF; }

void WASI(proc_exit)(host *self, u32 status) { exit(status); }

int main(void) {
    static host self;
    wasm_rt_init();
    wasm2c_m_instantiate(&self.module, &self);
    w2c_m_0x5Fstart(&self.module);
}
