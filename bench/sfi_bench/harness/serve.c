// The `main` of every side. For each line "KERNEL SCALE COUNT" it runs a kernel COUNT times, and
// answers with a hash of the result and the least time in nanoseconds. An argument chooses other data.
#include <inttypes.h>
#include <time.h>

#include "kernel.h"

// Processor time leaves out the spells when another process had the processor.
#ifndef KERNEL_CLOCK
#define KERNEL_CLOCK CLOCK_THREAD_CPUTIME_ID
#endif

int scale, sample_seed;
static struct kernel *kernels;
static const unsigned char *output;
static size_t output_size;

void add_kernel(struct kernel *kernel) { kernel->next = kernels, kernels = kernel; }

uint64_t produced(const void *bytes, size_t size) { return output = bytes, output_size = size; }

static uint64_t hash_with_output(uint64_t hash) {
    for (size_t at = 0; at < output_size; at += 8) {
        uint64_t word = 0;
        if (output_size - at >= 8)
            memcpy(&word, output + at, 8);
        else
            memcpy(&word, output + at, output_size - at);
        hash = ((hash << 29 | hash >> 35) ^ word) * 0x9e3779b97f4a7c15;
    }
    return hash;
}

static uint64_t now(void) {
    struct timespec time;
    CHECK(clock_gettime(KERNEL_CLOCK, &time) == 0);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc > 1) sample_seed = atoi(argv[1]);
    struct kernel *prepared = NULL;
    char name[1024];
    for (int wanted_scale, count; scanf("%1023s %d %d", name, &wanted_scale, &count) == 3;) {
        struct kernel *kernel = kernels;
        while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
        CHECK(kernel);
        if (kernel != prepared || wanted_scale != scale) {
            prepared = kernel, scale = wanted_scale, output_size = 0;
            restart_random();
            if (kernel->prepare) kernel->prepare();
        }
        uint64_t least = UINT64_MAX, result = 0;
        while (count--) {
            uint64_t start = now();
            result = kernel->run();
            uint64_t time = now() - start;
            if (time < least) least = time;
        }
        // The tag sets the answer apart from whatever the kernel printed.
        printf("\nsfi-bench %" PRIx64 " %" PRIu64 "\n", hash_with_output(result), least);
        fflush(stdout);
    }
}
