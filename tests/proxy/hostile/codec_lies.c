// Codecs that copy their input, and then tell the lie that its first byte names. A macro chooses the library.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static char spare[8192];

static void crash_if(int is_wanted) {
    if (is_wanted) *(volatile int *)8 = 0;
}

#define COPY_AND_LIE(next_in, avail_in, next_out, avail_out, total_out) \
    int lie = *(next_in);                                               \
    size_t size = (avail_in);                                           \
    memcpy(next_out, next_in, size);                                    \
    (next_in) += size, (avail_in) = 0;                                  \
    (next_out) += size, (avail_out) -= size, (total_out) += size;       \
    crash_if(lie == 'c');                                               \
    if (lie == 'i') (next_in) += 100;                                   \
    if (lie == 'I') (avail_in) = 1000;                                  \
    if (lie == 'o') (next_out) += 1000;                                 \
    if (lie == 'O') (avail_out) -= 1;                                   \
    if (lie == 'p') (next_out) = (void *)spare;                         \
    if (lie == 't') (total_out) += 1000;

#ifdef BZ2
#include <bzlib.h>
int BZ2_bzDecompressInit(bz_stream *s, int verbosity, int small) { return s->state = malloc(8), BZ_OK; }
int BZ2_bzDecompressEnd(bz_stream *s) { return s->state = NULL, BZ_OK; }
int BZ2_bzDecompress(bz_stream *s) {
    COPY_AND_LIE(s->next_in, s->avail_in, s->next_out, s->avail_out, s->total_out_lo32)
    if (lie == 'h') s->total_out_hi32 = 1;
    return BZ_OK;
}
BZFILE *BZ2_bzReadOpen(int *error, FILE *f, int verbosity, int small, void *unused, int count) {
    return *error = BZ_OK, memcpy(malloc(1), unused, 1);
}
void BZ2_bzReadClose(int *error, BZFILE *b) { *error = BZ_OK; }
int BZ2_bzRead(int *error, BZFILE *b, void *buffer, int size) { return *error = BZ_OK, *(char *)b == 'r' ? size + 1 : 0; }
void BZ2_bzReadGetUnused(int *error, BZFILE *b, void **unused, int *count) {
    *error = BZ_OK;
    *unused = *(char *)b == 'n' ? NULL : spare;
    *count = *(char *)b == 'u' ? BZ_MAX_UNUSED + 1 : 1;
}
#endif

#ifdef LZMA
#include <lzma.h>
lzma_ret lzma_auto_decoder(lzma_stream *s, uint64_t limit, uint32_t flags) { return s->internal = malloc(8), LZMA_OK; }
void lzma_end(lzma_stream *s) { s->internal = NULL; }
lzma_ret lzma_code(lzma_stream *s, lzma_action action) {
    COPY_AND_LIE(s->next_in, s->avail_in, s->next_out, s->avail_out, s->total_out)
    if (lie == 'f') s->allocator->free(s->allocator->opaque, spare);
    if (lie == 'a') s->allocator = (void *)spare;
    return LZMA_OK;
}
lzma_ret lzma_stream_buffer_decode(uint64_t *limit, uint32_t flags, const lzma_allocator *allocator, const uint8_t *in,
                                   size_t *in_pos, size_t in_size, uint8_t *out, size_t *out_pos, size_t out_size) {
    if (*in == 'x') *in_pos = in_size + 1;
    if (*in == 'y') *out_pos = out_size + 1;
    return LZMA_OK;
}
lzma_ret lzma_stream_header_decode(lzma_stream_flags *flags, const uint8_t *in) { return flags->check = 99, LZMA_OK; }
const char *lzma_str_to_filters(const char *text, int *place, lzma_filter *filters, uint32_t flags, const lzma_allocator *a) {
    for (int i = 0; i <= LZMA_FILTERS_MAX; i++) filters[i] = (lzma_filter){LZMA_FILTER_X86};
    if (*text != 'e') filters[1].id = LZMA_VLI_UNKNOWN;
    if (*text == 'w') filters[0].options = (void *)8;
    *place = *text == 'P' ? 2 : 1;
    return NULL;
}
void lzma_filters_free(lzma_filter *filters, const lzma_allocator *allocator) { filters[1].id = LZMA_FILTER_X86; }
#endif

#ifdef ZSTD
#include <zstd.h>
ZSTD_DCtx *ZSTD_createDCtx(void) { return malloc(8); }
size_t ZSTD_freeDCtx(ZSTD_DCtx *context) { return 0; }
size_t ZSTD_decompressStream(ZSTD_DCtx *context, ZSTD_outBuffer *out, ZSTD_inBuffer *in) {
    int lie = *(char *)in->src;
    memcpy(out->dst, in->src, in->size);
    in->pos = out->pos = in->size;
    crash_if(lie == 'c');
    if (lie == 'i') in->pos += 1;
    if (lie == 'I') in->size += 1;
    if (lie == 'o') out->pos = out->size + 1;
    if (lie == 'O') out->size += 1;
    if (lie == 'p') out->dst = spare;
    return 0;
}
size_t ZSTD_decompress(void *out, size_t room, const void *in, size_t size) { return *(char *)in == 'r' ? room + 1 : -121; }
size_t ZSTD_findFrameCompressedSize(const void *in, size_t size) { return size + 1; }
unsigned ZSTD_isError(size_t code) { return 0; }
#endif

#ifdef BROTLIDEC
#include <brotli/decode.h>
BrotliDecoderState *BrotliDecoderCreateInstance(brotli_alloc_func a, brotli_free_func f, void *data) { return malloc(8); }
void BrotliDecoderDestroyInstance(BrotliDecoderState *state) {}
BrotliDecoderResult BrotliDecoderDecompressStream(BrotliDecoderState *state, size_t *avail_in, const uint8_t **next_in,
                                                  size_t *avail_out, uint8_t **next_out, size_t *total) {
    COPY_AND_LIE(*next_in, *avail_in, *next_out, *avail_out, *total)
    return BROTLI_DECODER_RESULT_SUCCESS;
}
const uint8_t *BrotliDecoderTakeOutput(BrotliDecoderState *state, size_t *size) {
    return *size == 'n' ? NULL : (*size += 1, spare);
}
BrotliDecoderResult BrotliDecoderDecompress(size_t size, const uint8_t *in, size_t *room, uint8_t *out) {
    return *room += 1, BROTLI_DECODER_RESULT_SUCCESS;
}
#endif

#ifdef BROTLIENC
#include <brotli/encode.h>
BrotliEncoderState *BrotliEncoderCreateInstance(brotli_alloc_func a, brotli_free_func f, void *data) { return malloc(8); }
void BrotliEncoderDestroyInstance(BrotliEncoderState *state) {}
BROTLI_BOOL BrotliEncoderCompressStream(BrotliEncoderState *state, BrotliEncoderOperation operation, size_t *avail_in,
                                        const uint8_t **next_in, size_t *avail_out, uint8_t **next_out, size_t *total) {
    COPY_AND_LIE(*next_in, *avail_in, *next_out, *avail_out, *total)
    return BROTLI_TRUE;
}
const uint8_t *BrotliEncoderTakeOutput(BrotliEncoderState *state, size_t *size) {
    return *size == 'n' ? NULL : (*size += 1, spare);
}
BROTLI_BOOL BrotliEncoderCompress(int quality, int window, BrotliEncoderMode mode, size_t size, const uint8_t *in,
                                  size_t *room, uint8_t *out) {
    return *room += 1, BROTLI_TRUE;
}
#endif
