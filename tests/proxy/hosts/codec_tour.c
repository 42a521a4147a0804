// Uses what the installed programs do not, and prints each answer. An argument chooses the library.
#define ZSTD_STATIC_LINKING_ONLY
#include <brotli/decode.h>
#include <brotli/encode.h>
#include <bzlib.h>
#include <fcntl.h>
#include <lzma.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <zdict.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { SIZE = 200000, ROOM = 300000 };
static unsigned char text[SIZE], packed[ROOM], unpacked[ROOM];

#define SHOW(value) printf("%s = %lld\n", #value, (long long)(value))
#define REQUIRE(condition) ((condition) ? (void)0 : (printf("false: %s\n", #condition), exit(1)))

static void digest(const char *name, const void *bytes, size_t size) {
    unsigned hash = 0;
    for (size_t at = 0; at < size; at++) hash = hash * 31 + ((unsigned char *)bytes)[at];
    printf("%s: %zu bytes, %x\n", name, size, hash);
}

static void require_text(size_t size) {
    REQUIRE(size == SIZE && !memcmp(text, unpacked, SIZE));
    memset(unpacked, 0, ROOM);
}

static struct { long made, live, refuse; } blocks;
static void *allocate(void *data, size_t size) {
    REQUIRE(data == &blocks);
    return blocks.refuse ? NULL : (blocks.made++, blocks.live++, malloc(size));
}
static void *allocate_ints(void *data, int count, int size) { return allocate(data, (size_t)count * size); }
static void *allocate_sizes(void *data, size_t count, size_t size) { return allocate(data, count * size); }
static void release(void *data, void *block) { blocks.live -= block != NULL, free(block); }

static void *bzip2_finish(void *stream) { return (void *)(long)BZ2_bzCompress(stream, BZ_FINISH); }

static void bzip2(void) {
    bz_stream s = {.bzalloc = allocate_ints, .bzfree = release, .opaque = &blocks};
    blocks.refuse = 1;
    SHOW(BZ2_bzCompressInit(&s, 1, 0, 0));
    blocks.refuse = 0;
    s.next_in = text, s.avail_in = SIZE, s.next_out = packed, s.avail_out = ROOM;
    SHOW(BZ2_bzCompressInit(&s, 1, 0, 0));
    SHOW(BZ2_bzCompress(&s, BZ_RUN));
    pthread_t thread;
    void *code;
    pthread_create(&thread, NULL, bzip2_finish, &s), pthread_join(thread, &code);
    SHOW(code), SHOW(BZ2_bzCompress(&s, BZ_RUN)), SHOW(BZ2_bzCompressEnd(&s)), SHOW(BZ2_bzCompressEnd(&s));
    digest("stream", packed, s.total_out_lo32);

    unsigned size = 10;
    SHOW(BZ2_bzBuffToBuffDecompress(unpacked, &size, packed, s.total_out_lo32, 0, 0));
    size = ROOM;
    SHOW(BZ2_bzBuffToBuffDecompress(unpacked, &size, packed, s.total_out_lo32, 1, 0));
    require_text(size);

    BZFILE *file = BZ2_bzopen("a.bz2", "w1");
    SHOW(BZ2_bzwrite(file, text, SIZE)), SHOW(BZ2_bzread(file, unpacked, 1));
    int error, count;
    puts(BZ2_bzerror(file, &error));
    BZ2_bzclose(file);
    file = BZ2_bzopen("b.bz2", "w1");
    BZ2_bzwrite(file, text, SIZE), BZ2_bzclose(file);
    file = BZ2_bzdopen(open("b.bz2", O_RDONLY), "r");
    require_text(BZ2_bzread(file, unpacked, ROOM));
    BZ2_bzclose(file);
    SHOW(BZ2_bzopen("missing", "r"));

    // Each close that is refused leaves the file open.
    FILE *stream = fopen("b.bz2", "r");
    void *unused;
    file = BZ2_bzReadOpen(&error, stream, 0, 0, NULL, 0);
    BZ2_bzReadGetUnused(&error, file, &unused, &count), SHOW(error);
    file = (BZ2_bzReadClose(&error, file), rewind(stream), BZ2_bzReadOpen(&error, stream, 0, 0, NULL, 0));
    BZ2_bzWriteClose(&error, file, 0, NULL, NULL), SHOW(error);
    require_text(BZ2_bzRead(&error, file, unpacked, ROOM));
    fclose(stream);
    BZ2_bzReadClose(&error, file), SHOW(error);
}

static size_t lzma_run(lzma_stream *s, const void *in, size_t size, void *out) {
    s->next_in = in, s->avail_in = size, s->next_out = out, s->avail_out = ROOM;
    SHOW(lzma_code(s, LZMA_FINISH));
    return s->total_out;
}

static void lzma(void) {
    lzma_allocator allocator = {allocate_sizes, release, &blocks};
    lzma_options_lzma options;
    lzma_options_delta delta;
    memset(&options, 0x55, sizeof options), memset(&delta, 0x55, sizeof delta);
    SHOW(lzma_lzma_preset(&options, 0));
    delta.type = LZMA_DELTA_TYPE_BYTE, delta.dist = 2;
    lzma_filter filters[] = {{LZMA_FILTER_X86, &(lzma_options_bcj){16}}, {LZMA_FILTER_DELTA, &delta},
                             {LZMA_FILTER_LZMA2, &options}, {LZMA_VLI_UNKNOWN, (void *)1}};
    size_t size = 7, used = 7, made = 0;
    uint64_t limit = 1;
    SHOW(lzma_stream_buffer_encode(filters, LZMA_CHECK_SHA256, &allocator, text, SIZE, packed, &size, ROOM));
    digest("buffer", packed, size);
    for (int attempt = 0; attempt < 2; attempt++)
        SHOW(lzma_stream_buffer_decode(&limit, 0, NULL, packed, &used, size, unpacked, &made, ROOM));
    require_text(made);

    lzma_stream s = {.allocator = &allocator};
    lzma_index *index;
    SHOW(lzma_file_info_decoder(&s, &index, -1, size - 7));
    lzma_run(&s, packed + 7, size - 7, unpacked);
    SHOW(lzma_index_uncompressed_size(index)), SHOW(lzma_index_checks(index));
    SHOW(lzma_index_encoder(&s, index));
    digest("index", unpacked, lzma_run(&s, NULL, 0, unpacked));
    lzma_index_end(index, &allocator);

    lzma_block block = {.check = LZMA_CHECK_CRC32, .filters = filters, .compressed_size = -1, .uncompressed_size = -1};
    SHOW(lzma_block_header_size(&block)), SHOW(lzma_block_header_encode(&block, packed));
    digest("header", packed, block.header_size);
    SHOW(lzma_block_encoder(&s, &block));
    digest("block", packed, lzma_run(&s, text, SIZE, packed));
    SHOW(block.compressed_size), SHOW(block.uncompressed_size), digest("check", block.raw_check, 4);

    options.preset_dict = text, options.preset_dict_size = 5000;
    SHOW(lzma_raw_encoder(&s, filters + 2));
    digest("raw", packed, size = lzma_run(&s, text, SIZE, packed));
    SHOW(lzma_raw_decoder(&s, filters + 2));
    require_text(lzma_run(&s, packed, size, unpacked));
    SHOW(lzma_raw_decoder(&s, (lzma_filter[]){{77, &delta}, {LZMA_VLI_UNKNOWN}}));
    lzma_end(&s), lzma_end(&s);

    lzma_filter decoded = {LZMA_FILTER_X86, (void *)1};
    SHOW(lzma_properties_decode(&decoded, NULL, packed, 0)), SHOW(decoded.options);
    SHOW(lzma_properties_encode(filters + 1, packed));
    decoded.id = LZMA_FILTER_DELTA;
    SHOW(lzma_properties_decode(&decoded, NULL, packed, 1)), SHOW(((lzma_options_delta *)decoded.options)->dist);
    free(decoded.options);
    SHOW(lzma_crc64(text, SIZE, 0));
}

static void zstd(void) {
    size_t size = ZSTD_compress(packed, ROOM, text, SIZE, 3);
    digest("frame", packed, size);
    SHOW(ZSTD_getFrameContentSize(packed, size)), SHOW(ZSTD_findFrameCompressedSize(packed, ROOM));
    ZSTD_frameHeader header;
    SHOW(ZSTD_getFrameHeader(&header, packed, 2)), SHOW(ZSTD_getFrameHeader(&header, packed, size)), SHOW(header.headerSize);
    size_t error = ZSTD_decompress(unpacked, 10, packed, size);
    SHOW(ZSTD_isError(error)), SHOW(ZSTD_getErrorCode(error)), puts(ZSTD_getErrorName(error));
    require_text(ZSTD_decompress(unpacked, ROOM, packed, size));
    SHOW(ZSTD_cParam_getBounds(ZSTD_c_windowLog).upperBound), SHOW(ZSTD_getCParams(5, SIZE, 0).hashLog);

    ZSTD_CCtx *encoder = ZSTD_createCCtx();
    ZSTD_DCtx *decoder = ZSTD_createDCtx();
    for (int workers = 0; workers <= 2; workers += 2) {
        SHOW(ZSTD_CCtx_setParameter(encoder, ZSTD_c_nbWorkers, workers));
        void *prefix = memcpy(malloc(9000), text + 500, 9000);
        SHOW(ZSTD_CCtx_refPrefix(encoder, prefix, 9000)), SHOW(ZSTD_DCtx_refPrefix(decoder, prefix, 9000));
        ZSTD_inBuffer in = {text, 0};
        ZSTD_outBuffer out = {packed, ROOM};
        for (; in.size < SIZE; in.size += 1000) REQUIRE(!ZSTD_isError(ZSTD_compressStream(encoder, &out, &in)));
        while (ZSTD_compressStream2(encoder, &out, &in, ZSTD_e_end)) REQUIRE(out.pos < ROOM);
        digest("stream", packed, out.pos);
        in = (ZSTD_inBuffer){packed, out.pos}, out = (ZSTD_outBuffer){unpacked, 0};
        do out.size += 777;
        while (ZSTD_decompressStream(decoder, &out, &in) && out.size < ROOM - 777);
        require_text(out.pos);
    }
    SHOW(ZSTD_freeCCtx(encoder)), SHOW(ZSTD_freeDCtx(decoder)), SHOW(ZSTD_freeDCtx(NULL));

    size_t sizes[100];
    for (int index = 0; index < 100; index++) sizes[index] = 300 + index;
    size = ZDICT_trainFromBuffer(packed, 2000, text, sizes, 100);
    REQUIRE(!ZDICT_isError(size));
    digest("dictionary", packed, size), SHOW(ZDICT_getDictID(packed, size));
}

static ZSTD_CDict *for_encoders;
static ZSTD_DDict *for_decoders;

static void *use_dictionaries(void *piece) {
    char frame[2000], back[1000];
    for (int round = 0; round < 20; round++) {
        ZSTD_CCtx *encoder = ZSTD_createCCtx();
        ZSTD_DCtx *decoder = ZSTD_createDCtx();
        size_t size = ZSTD_compress_usingCDict(encoder, frame, sizeof frame, piece, sizeof back, for_encoders);
        REQUIRE(size < 100 && ZSTD_isError(ZSTD_decompressDCtx(decoder, back, sizeof back, frame, size)));
        ZSTD_DCtx_refDDict(decoder, for_decoders);
        REQUIRE(ZSTD_decompressDCtx(decoder, back, sizeof back, frame, size) == sizeof back && !memcmp(back, piece, sizeof back));
        ZSTD_freeCCtx(encoder), ZSTD_freeDCtx(decoder);
    }
    return NULL;
}

static void dictionaries(void) {
    // The dictionary has its own copy, so the program's may go.
    char *bytes = memcpy(malloc(9000), text, 9000);
    for_encoders = ZSTD_createCDict(bytes, 9000, 3), for_decoders = ZSTD_createDDict_byReference(text, 9000);
    memset(bytes, 0, 9000);
    pthread_t threads[3];
    for (int index = 0; index < 3; index++) pthread_create(threads + index, NULL, use_dictionaries, text + 1000 * index);
    for (int index = 0; index < 3; index++) pthread_join(threads[index], NULL);

    ZSTD_CCtx *encoder = ZSTD_createCCtx();
    ZSTD_threadPool *pool = ZSTD_createThreadPool(2);
    SHOW(ZSTD_CCtx_refThreadPool(encoder, pool)), SHOW(ZSTD_CCtx_refCDict(encoder, for_encoders));
    digest("frame", packed, ZSTD_compress2(encoder, packed, ROOM, text, SIZE));
    SHOW(ZSTD_getDictID_fromCDict(for_encoders)), SHOW(ZSTD_CCtx_refCDict(encoder, NULL)), SHOW(ZSTD_freeCDict(for_encoders));
    digest("frame", packed, ZSTD_compress2(encoder, packed, ROOM, text, SIZE));
    ZSTD_freeCCtx(encoder), ZSTD_freeThreadPool(pool), ZSTD_freeDDict(for_decoders);
}

static void brotli(void) {
    size_t size = ROOM, made = ROOM;
    SHOW(BrotliEncoderCompress(5, 22, BROTLI_MODE_TEXT, SIZE, text, &size, packed));
    digest("buffer", packed, size);
    SHOW(BrotliDecoderDecompress(size, packed, &made, unpacked));
    require_text(made);

    BrotliEncoderState *encoder = BrotliEncoderCreateInstance(allocate, release, &blocks);
    SHOW(BrotliEncoderSetParameter(encoder, BROTLI_PARAM_QUALITY, 4));
    const uint8_t *next_in = text;
    uint8_t *next_out = packed;
    size_t avail_in = SIZE, avail_out, total = 0;
    while (!BrotliEncoderIsFinished(encoder)) {
        avail_out = 1000;
        REQUIRE(BrotliEncoderCompressStream(encoder, BROTLI_OPERATION_FINISH, &avail_in, &next_in, &avail_out, &next_out, &total));
    }
    BrotliEncoderDestroyInstance(encoder);
    digest("stream", packed, size = total);

    BrotliDecoderState *decoder = BrotliDecoderCreateInstance(allocate, release, &blocks);
    next_in = packed, avail_in = size, avail_out = made = 0;
    while (BrotliDecoderDecompressStream(decoder, &avail_in, &next_in, &avail_out, NULL, &total) != BROTLI_DECODER_RESULT_SUCCESS) {
        size_t taken = 3000;
        const uint8_t *piece = BrotliDecoderTakeOutput(decoder, &taken);
        REQUIRE(taken);
        memcpy(unpacked + made, piece, taken), made += taken;
    }
    require_text(made), SHOW(total);
    BrotliDecoderDestroyInstance(decoder);

    decoder = BrotliDecoderCreateInstance(NULL, NULL, NULL);
    next_in = text, avail_in = SIZE, next_out = unpacked, avail_out = ROOM;
    SHOW(BrotliDecoderDecompressStream(decoder, &avail_in, &next_in, &avail_out, &next_out, NULL));
    SHOW(avail_in), puts(BrotliDecoderErrorString(BrotliDecoderGetErrorCode(decoder)));
    BrotliDecoderDestroyInstance(decoder);
}

int main(int count, char **words) {
    for (int at = 0; at < SIZE - 20;) at += sprintf(text + at, "word%d ", rand() % 700);
    if (!strcmp(words[1], "bzip2")) bzip2();
    if (!strcmp(words[1], "lzma")) lzma();
    if (!strcmp(words[1], "zstd")) zstd();
    if (!strcmp(words[1], "dictionaries")) dictionaries();
    if (!strcmp(words[1], "brotli")) brotli();
    SHOW(blocks.made), SHOW(blocks.live);
}
