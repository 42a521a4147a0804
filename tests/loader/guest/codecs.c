// Encoders with worker threads. `codecs NAME [THREADS ROUNDS]` runs one of them.
#include <vpx/vp8cx.h>
#include <vpx/vp8dx.h>
#include <vpx/vpx_decoder.h>
#include <vpx/vpx_encoder.h>
#include <zstd.h>

#include "samples.h"
// x264.h needs stdint.h first.
#include <x264.h>

// Wide enough for VP9 to have several columns of tiles.
enum { WIDE = 1024, HIGH = 256, FRAMES = 6 };

static void vpx(int threads, int rounds) {
    vpx_codec_enc_cfg_t settings;
    vpx_codec_ctx_t encoder, decoder;
    CHECK(vpx_codec_enc_config_default(vpx_codec_vp9_cx(), &settings, 0) == 0);
    settings.g_w = WIDE, settings.g_h = HIGH, settings.g_threads = threads, settings.g_lag_in_frames = 0;
    CHECK(vpx_codec_enc_init(&encoder, vpx_codec_vp9_cx(), &settings, 0) == 0);
    CHECK(vpx_codec_dec_init(&decoder, vpx_codec_vp9_dx(), &(vpx_codec_dec_cfg_t){.threads = threads}, 0) == 0);
    CHECK(vpx_codec_control(&encoder, VP8E_SET_CPUUSED, 4) == 0 && vpx_codec_control(&encoder, VP9E_SET_TILE_COLUMNS, 2) == 0);
    vpx_image_t *in = vpx_img_alloc(NULL, VPX_IMG_FMT_I420, WIDE, HIGH, 32);
    for (int frame = 0; frame < FRAMES * rounds; frame++) {
        for (int i = 0; i < 3; i++) sample_plane(in->planes[i], WIDE >> !!i, HIGH >> !!i, in->stride[i], frame);
        CHECK(vpx_codec_encode(&encoder, in, frame, 1, 0, VPX_DL_GOOD_QUALITY) == 0);
        vpx_codec_iter_t packets = NULL, pictures = NULL;
        const vpx_codec_cx_pkt_t *packet = vpx_codec_get_cx_data(&encoder, &packets);
        SHOW_BYTES(packet->data.frame.buf, packet->data.frame.sz);
        CHECK(vpx_codec_decode(&decoder, packet->data.frame.buf, packet->data.frame.sz, NULL, 0) == 0);
        vpx_image_t *out = vpx_codec_get_frame(&decoder, &pictures);
        SHOW_BYTES(out->planes[0] + 50 * out->stride[0], WIDE);
    }
    vpx_codec_destroy(&encoder), vpx_codec_destroy(&decoder);
}

static void x264(int threads, int rounds) {
    x264_param_t settings;
    CHECK(x264_param_default_preset(&settings, "medium", NULL) == 0);
    settings.i_width = WIDE, settings.i_height = HIGH, settings.i_threads = threads, settings.i_log_level = X264_LOG_ERROR;
    x264_t *encoder = x264_encoder_open(&settings);
    x264_picture_t in, out;
    CHECK(encoder && x264_picture_alloc(&in, X264_CSP_I420, WIDE, HIGH) == 0);
    for (int frame = 0, frames = 2 * FRAMES * rounds; frame < frames || x264_encoder_delayed_frames(encoder); frame++) {
        for (int i = 0; i < 3; i++) sample_plane(in.img.plane[i], WIDE >> !!i, HIGH >> !!i, in.img.i_stride[i], frame);
        in.i_pts = frame;
        x264_nal_t *units;
        int count, size = x264_encoder_encode(encoder, &units, &count, frame < frames ? &in : NULL, &out);
        CHECK(size >= 0);
        if (size) SHOW_BYTES(units->p_payload, size);
    }
    x264_encoder_close(encoder);
}

static void zstd(int threads, int rounds) {
    size_t size = (size_t)rounds << 22, room = ZSTD_compressBound(size);
    unsigned char *text = sample_text(), *in = malloc(size), *packed = malloc(room), *out = malloc(size);
    for (size_t i = 0; i < size; i++) in[i] = text[i % TEXT_SIZE] + i / TEXT_SIZE;
    ZSTD_CCtx *context = ZSTD_createCCtx();
    SHOW_TEXT(ZSTD_getErrorName(ZSTD_CCtx_setParameter(context, ZSTD_c_nbWorkers, threads)));
    ZSTD_CCtx_setParameter(context, ZSTD_c_jobSize, 1 << 20);
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, 7);
    size_t length = ZSTD_compress2(context, packed, room, in, size);
    CHECK(ZSTD_decompress(out, size, packed, length) == size && !memcmp(in, out, size));
    SHOW_BYTES(packed, length);
    ZSTD_freeCCtx(context);
}

int main(int count, char **words) {
    CHECK(count > 1);
    int threads = count > 3 ? atoi(words[2]) : 4, rounds = count > 3 ? atoi(words[3]) : 1;
    if (!strcmp(words[1], "vpx")) vpx(threads, rounds);
    if (!strcmp(words[1], "x264")) x264(threads, rounds);
    if (!strcmp(words[1], "zstd")) zstd(threads, rounds);
}
