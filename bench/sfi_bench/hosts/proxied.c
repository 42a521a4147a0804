// Times zlib natively, as a module whose buffers are in its domain already, and through a proxy.
// Usage: proxied LIBRARY MODULE PROXY TEXT ROUNDS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <zlib.h>

#include "host.h"

enum { TEXT_SIZE = 2 << 20, SMALL_SIZE = 400, SIDES = 3 };
enum { DEFLATE_INIT, DEFLATE, DEFLATE_END, INFLATE_INIT, INFLATE, INFLATE_END, CRC32, FUNCTIONS };
static const char *const names[] = {"deflateInit_", "deflate", "deflateEnd", "inflateInit_", "inflate", "inflateEnd", "crc32"};

struct memory {
    z_stream stream;
    char version[32];
    size_t packed_size, small_size;
    unsigned char text[TEXT_SIZE], packed[TEXT_SIZE + 4096], small[2 * SMALL_SIZE], out[TEXT_SIZE + 4096];
};

static struct side {
    const char *name;
    struct memory *memory;
    sfi_domain *domain;
    sfi_function inside[FUNCTIONS];
    long (*plain[FUNCTIONS])(long, long, long, long);
} sides[SIDES] = {{"native"}, {"module"}, {"proxy"}};

static inline int call(struct side *side, int function, long a, long b, long c, long d) {
    uint64_t result;
    if (!side->domain) return side->plain[function](a, b, c, d);
    MUST(sfi_call(side->domain, &side->inside[function], (uint64_t[]){a, b, c, d}, 4, &result));
    return result;
}

// Each call is offered `offered` bytes of input, and has `room` for output. Gives the output's size.
static size_t pump(struct side *side, int function, unsigned char *from, size_t size, size_t offered, size_t room, unsigned char *kept) {
    z_stream *stream = &side->memory->stream;
    long address = (long)stream, version = (long)side->memory->version;
    *stream = (z_stream){.next_in = from};
    if (function == DEFLATE) call(side, DEFLATE_INIT, address, 1, version, sizeof *stream);
    if (function == INFLATE) call(side, INFLATE_INIT, address, version, sizeof *stream, 0);
    for (int status = Z_OK; status != Z_STREAM_END;) {
        size_t left = from + size - stream->next_in;
        if (!stream->avail_in) stream->avail_in = left < offered ? left : offered;
        stream->next_out = kept ? kept + stream->total_out : side->memory->out, stream->avail_out = room;
        status = call(side, function, address, function == DEFLATE && stream->avail_in == left ? Z_FINISH : Z_NO_FLUSH, 0, 0);
        if (status < 0) fprintf(stderr, "%s: %s gave %d\n", side->name, names[function], status), exit(1);
    }
    size_t total = stream->total_out;
    call(side, function + 1, address, 0, 0, 0);
    return total;
}

static long deflate_all(struct side *side, size_t size) { return pump(side, DEFLATE, side->memory->text, TEXT_SIZE, size, size, NULL); }

static long inflate_all(struct side *side, size_t size) {
    return pump(side, INFLATE, side->memory->packed, side->memory->packed_size, size, size, NULL);
}

static long inflate_mapped(struct side *side, size_t size) {
    return pump(side, INFLATE, side->memory->packed, side->memory->packed_size, TEXT_SIZE, size, NULL);
}

static long inflate_small(struct side *side, size_t count) {
    long total = 0;
    while (count--) total += pump(side, INFLATE, side->memory->small, side->memory->small_size, SMALL_SIZE, 4096, NULL);
    return total;
}

static long checksum(struct side *side, size_t size) {
    unsigned sum = 0;
    for (size_t done = 0; done < (size < 4096 ? 4096 * size : TEXT_SIZE); done += size)
        sum = call(side, CRC32, sum, (long)side->memory->text + done, size, 0);
    return sum;
}

static const struct job {
    const char *title;
    long (*run)(struct side *, size_t);
    size_t size, count;
} jobs[] = {
    {"deflate, 16 KiB buffers", deflate_all, 16 << 10, 1},
    {"inflate, 16 KiB buffers", inflate_all, 16 << 10, 1},
    {"inflate, 256 KiB buffers", inflate_all, 256 << 10, 1},
    {"inflate, 16 KiB out, offered all its input each time", inflate_mapped, 16 << 10, 1},
    {"crc32, 16 KiB buffers", checksum, 16 << 10, 1},
    {"a whole stream of 400 bytes", inflate_small, 500, 500},
    {"crc32 of one byte", checksum, 1, 4096},
};

static void open_side(struct side *side, const char *path) {
    if (side == &sides[1]) {
        sfi_module *module;
        sfi_pinned *pin;
        uint64_t address;
        MUST(sfi_module_open(path, SFI_PROTECT_ALL, &module));
        MUST(sfi_domain_new(module, NULL, &side->domain));
        MUST(sfi_allocate(side->domain, sizeof *side->memory, &address));
        MUST(sfi_pin(side->domain, address, sizeof *side->memory, &pin, (void **)&side->memory));
        for (int i = 0; i < FUNCTIONS; i++) MUST(sfi_module_function(module, names[i], &side->inside[i]));
        return;
    }
    void *library = dlopen(path, RTLD_NOW);
    if (!library) fprintf(stderr, "%s\n", dlerror()), exit(1);
    for (int i = 0; i < FUNCTIONS; i++) side->plain[i] = dlsym(library, names[i]);
    side->memory = calloc(1, sizeof *side->memory);
}

int main(int count, char **words) {
    for (int i = 0; i < SIDES; i++) open_side(&sides[i], words[1 + i]);
    struct memory *first = sides[0].memory;
    FILE *text = fopen(words[4], "r");
    if (!text || !fread(first->text, TEXT_SIZE, 1, text)) return fprintf(stderr, "%s is too short\n", words[4]), 1;
    strcpy(first->version, ZLIB_VERSION);
    first->packed_size = pump(sides, DEFLATE, first->text, TEXT_SIZE, TEXT_SIZE, sizeof first->packed, first->packed);
    first->small_size = pump(sides, DEFLATE, first->text, SMALL_SIZE, SMALL_SIZE, sizeof first->small, first->small);
    for (int i = 1; i < SIDES; i++) *sides[i].memory = *first;

    for (int round = atoi(words[5]); round--;)
        for (const struct job *job = jobs; job < jobs + COUNT(jobs); job++) {
            long answers[SIDES];
            for (int turn = 0; turn < SIDES; turn++) {
                int i = (round + turn) % SIDES;
                char name[100];
                snprintf(name, sizeof name, "%s/%s", job->title, sides[i].name);
                TIME(name, job->count, answers[i] = job->run(&sides[i], job->size));
            }
            if (answers[1] != answers[0] || answers[2] != answers[0]) return fprintf(stderr, "%s: the answers differ\n", job->title), 1;
        }
}
