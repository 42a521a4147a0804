// What a kernel is written against.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kernel {
    const char *name;
    void (*prepare)(void);
    uint64_t (*run)(void);
    struct kernel *next;
};
void add_kernel(struct kernel *kernel);

// `prepare` runs once and is not timed. The body is, and must give the same result every time.
#define KERNEL(name, prepare)                                                    \
    static uint64_t run_##name(void);                                            \
    __attribute__((constructor)) static void add_##name(void) {                  \
        static struct kernel kernel = {#name, prepare, run_##name, NULL};        \
        add_kernel(&kernel);                                                     \
    }                                                                            \
    static uint64_t run_##name(void)

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

// How many times larger than the small input this one is.
extern int scale;
// Each value gives other data of the same kind.
extern int sample_seed;

// Names bytes of the result. They are hashed after the clock has stopped.
uint64_t produced(const void *bytes, size_t size);

typedef struct {
    unsigned char *bytes;
    size_t size;
} buffer;

// Every generator draws on one stream, which starts again before each `prepare`.
void restart_random(void);
uint32_t next_random(void);
buffer new_buffer(size_t size);
const char *sample_word(void);
buffer sample_text(size_t size); // followed by a zero byte
buffer sample_xml(size_t size);
void sample_plane(unsigned char *plane, int width, int height, int stride, int channel, int frame);
buffer sample_rgb(int width, int height);
float *sample_stereo(int frames);

#ifdef __cplusplus
}
#endif
