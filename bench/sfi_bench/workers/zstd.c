// Only the shared build of the system's zstd has threads.
// @link: -l:libzstd.so
// @package: libzstd-dev
#include <zstd.h>

#include "kernel.h"

static buffer plain, packed;

static void to_compress(void) { plain = sample_text(8 << 20), packed = new_buffer(ZSTD_compressBound(plain.size)); }

KERNEL(compress, to_compress) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    CHECK(!ZSTD_isError(ZSTD_CCtx_setParameter(context, ZSTD_c_nbWorkers, scale)));
    ZSTD_CCtx_setParameter(context, ZSTD_c_jobSize, 1 << 20);
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, 7);
    size_t size = ZSTD_compress2(context, packed.bytes, packed.size, plain.bytes, plain.size);
    CHECK(!ZSTD_isError(size));
    ZSTD_freeCCtx(context);
    return produced(packed.bytes, size);
}
