// @link: -lvpx -lm
// @package: libvpx-dev
#include <vpx/vp8cx.h>
#include <vpx/vp8dx.h>
#include <vpx/vpx_decoder.h>
#include <vpx/vpx_encoder.h>

#include "kernel.h"

// Wide enough for VP9 to have four columns of tiles.
enum { WIDTH = 1024, HEIGHT = 256, FRAMES = 6 };
static vpx_image_t *images[FRAMES];
static unsigned char luma[HEIGHT][WIDTH];

static void to_transcode(void) {
    for (int frame = 0; frame < FRAMES; frame++) {
        vpx_image_t *image = images[frame] = vpx_img_alloc(NULL, VPX_IMG_FMT_I420, WIDTH, HEIGHT, 32);
        for (int i = 0; i < 3; i++) sample_plane(image->planes[i], WIDTH, HEIGHT, image->stride[i], i, frame);
    }
}

KERNEL(transcode, to_transcode) {
    vpx_codec_enc_cfg_t settings;
    vpx_codec_ctx_t encoder, decoder;
    CHECK(vpx_codec_enc_config_default(vpx_codec_vp9_cx(), &settings, 0) == 0);
    settings.g_w = WIDTH, settings.g_h = HEIGHT, settings.g_threads = scale, settings.g_lag_in_frames = 0;
    CHECK(vpx_codec_enc_init(&encoder, vpx_codec_vp9_cx(), &settings, 0) == 0);
    CHECK(vpx_codec_dec_init(&decoder, vpx_codec_vp9_dx(), &(vpx_codec_dec_cfg_t){.threads = scale}, 0) == 0);
    CHECK(vpx_codec_control(&encoder, VP8E_SET_CPUUSED, 4) == 0);
    CHECK(vpx_codec_control(&encoder, VP9E_SET_TILE_COLUMNS, 2) == 0);
    vpx_image_t *image = NULL;
    for (int frame = 0; frame < FRAMES; frame++) {
        CHECK(vpx_codec_encode(&encoder, images[frame], frame, 1, 0, VPX_DL_GOOD_QUALITY) == 0);
        const vpx_codec_cx_pkt_t *packet = vpx_codec_get_cx_data(&encoder, &(vpx_codec_iter_t){NULL});
        CHECK(packet && vpx_codec_decode(&decoder, packet->data.frame.buf, packet->data.frame.sz, NULL, 0) == 0);
        image = vpx_codec_get_frame(&decoder, &(vpx_codec_iter_t){NULL});
    }
    for (int y = 0; y < HEIGHT; y++) memcpy(luma[y], image->planes[0] + y * image->stride[0], WIDTH);
    vpx_codec_destroy(&encoder), vpx_codec_destroy(&decoder);
    return produced(luma, sizeof luma);
}
