// Has one stream of a library lie, and then goes on with another. It believes all that it is told.
#include <brotli/decode.h>
#include <brotli/encode.h>
#include <bzlib.h>
#include <lzma.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

enum { SIZE = 4, ROOM = 64 };
static char *in, *out;

static void offer(int lie) { memset(in, lie, SIZE), memset(out, '.', ROOM); }
static void show(long code, size_t size) { printf("%ld %.*s\n", code, (int)size, (char *)memcpy(malloc(size), out, size)); }

static void bzip2_step(bz_stream *s, int lie) {
    offer(lie);
    s->next_in = in, s->avail_in = SIZE, s->next_out = out, s->avail_out = ROOM;
    int code = BZ2_bzDecompress(s);
    show(code, s->total_out_lo32);
    BZ2_bzDecompressEnd(s);
}

static void bzip2(int lie) {
    bz_stream good = {0}, bad = {0};
    BZ2_bzDecompressInit(&good, 0, 0);
    if (strchr("run", lie)) {
        int error, count = 0;
        void *unused;
        offer(lie);
        BZFILE *file = BZ2_bzReadOpen(&error, stdin, 0, 0, in, 1);
        if (lie == 'r') count = BZ2_bzRead(&error, file, out, ROOM);
        else BZ2_bzReadGetUnused(&error, file, &unused, &count);
        show(error, count);
        BZ2_bzReadClose(&error, file);
    } else {
        BZ2_bzDecompressInit(&bad, 0, 0);
        bzip2_step(&bad, lie);
    }
    bzip2_step(&good, '-');
}

static void *allocate(void *data, size_t count, size_t size) { return malloc(count * size); }
static void release(void *data, void *block) { free(block); }

static void lzma_step(lzma_stream *s, int lie) {
    offer(lie);
    s->next_in = in, s->avail_in = SIZE, s->next_out = out, s->avail_out = ROOM;
    int code = lzma_code(s, LZMA_RUN);
    show(code, s->total_out);
    lzma_end(s);
}

static void lzma(int lie) {
    lzma_stream good = LZMA_STREAM_INIT, bad = {.allocator = &(lzma_allocator){allocate, release}};
    lzma_auto_decoder(&good, -1, 0);
    if (strchr("xy", lie)) {
        size_t limit = -1, in_pos = 0, out_pos = 0;
        offer(lie);
        int code = lzma_stream_buffer_decode(&limit, 0, NULL, in, &in_pos, SIZE, out, &out_pos, ROOM);
        show(code, in_pos + out_pos);
    } else if (strchr("ewPF", lie)) {
        lzma_filter *filters = calloc(LZMA_FILTERS_MAX + 1, sizeof *filters);
        int place, has_failed = lzma_str_to_filters((char[]){lie, 0}, &place, filters, 0, NULL) != NULL;
        if (lie == 'F') lzma_filters_free(filters, NULL), has_failed = filters[1].id == LZMA_VLI_UNKNOWN;
        show(has_failed * LZMA_DATA_ERROR, 0);
    } else if (lie == 'k') {
        lzma_stream_flags flags = {0};
        int code = lzma_stream_header_decode(&flags, out);
        show(code, flags.check);
    } else {
        lzma_auto_decoder(&bad, -1, 0);
        lzma_step(&bad, lie);
    }
    lzma_step(&good, '-');
}

static void zstd_step(ZSTD_DCtx *context, int lie) {
    ZSTD_inBuffer input = {in, SIZE};
    ZSTD_outBuffer output = {out, ROOM};
    offer(lie);
    size_t code = ZSTD_decompressStream(context, &output, &input);
    show(code, output.pos);
    ZSTD_freeDCtx(context);
}

static void zstd(int lie) {
    ZSTD_DCtx *good = ZSTD_createDCtx();
    offer(lie);
    if (strchr("rR", lie)) show(ZSTD_decompress(out, ROOM, in, SIZE), 0);
    else if (lie == 'f') show(ZSTD_findFrameCompressedSize(in, SIZE), 0);
    else if (lie == 'e') show(ZSTD_isError(-20), 0);
    else zstd_step(ZSTD_createDCtx(), lie);
    zstd_step(good, '-');
}

static void brotli_step(BrotliDecoderState *state, int lie) {
    size_t avail_in = SIZE, avail_out = ROOM, total = 0;
    const uint8_t *next_in = in;
    uint8_t *next_out = out;
    offer(lie);
    int code = BrotliDecoderDecompressStream(state, &avail_in, &next_in, &avail_out, &next_out, &total);
    show(code, total);
    BrotliDecoderDestroyInstance(state);
}

static void brotli(int lie) {
    BrotliDecoderState *good = BrotliDecoderCreateInstance(0, 0, 0), *bad = BrotliDecoderCreateInstance(0, 0, 0);
    size_t size = lie == 'r' ? ROOM : lie;
    if (strchr("ns", lie)) {
        int is_given = BrotliDecoderTakeOutput(bad, &size) != NULL;
        show(is_given, size);
    } else if (lie == 'r') {
        int code = BrotliDecoderDecompress(SIZE, in, &size, out);
        show(code, size - ROOM);
    } else brotli_step(bad, lie);
    brotli_step(good, '-');
}

static void encoder_step(BrotliEncoderState *state, int lie) {
    size_t avail_in = SIZE, avail_out = ROOM, total = 0;
    const uint8_t *next_in = in;
    uint8_t *next_out = out;
    offer(lie);
    int code = BrotliEncoderCompressStream(state, BROTLI_OPERATION_FINISH, &avail_in, &next_in, &avail_out, &next_out, &total);
    show(code, total);
    BrotliEncoderDestroyInstance(state);
}

static void encoder(int lie) {
    BrotliEncoderState *good = BrotliEncoderCreateInstance(0, 0, 0), *bad = BrotliEncoderCreateInstance(0, 0, 0);
    size_t size = lie == 'r' ? ROOM : lie;
    if (strchr("ns", lie)) {
        int is_given = BrotliEncoderTakeOutput(bad, &size) != NULL;
        show(is_given, size);
    } else if (lie == 'r') {
        int code = BrotliEncoderCompress(1, 16, BROTLI_MODE_GENERIC, SIZE, in, &size, out);
        show(code, size - ROOM);
    } else encoder_step(bad, lie);
    encoder_step(good, '-');
}

int main(int count, char **words) {
    in = malloc(SIZE), out = malloc(ROOM);
    if (!strcmp(words[1], "bz2")) bzip2(*words[2]);
    if (!strcmp(words[1], "lzma")) lzma(*words[2]);
    if (!strcmp(words[1], "zstd")) zstd(*words[2]);
    if (!strcmp(words[1], "brotlidec")) brotli(*words[2]);
    if (!strcmp(words[1], "brotlienc")) encoder(*words[2]);
}
