// @link: -lvpx -lm
#include <vpx/vp8cx.h>
#include <vpx/vp8dx.h>
#include <vpx/vpx_decoder.h>
#include <vpx/vpx_encoder.h>

#include "samples.h"

extern void (*vpx_convolve8)(void);
void vpx_convolve8_c(void), vpx_convolve8_sse2(void);

static void round_trip(vpx_codec_iface_t *encoding, vpx_codec_iface_t *decoding) {
    vpx_codec_enc_cfg_t settings;
    vpx_codec_ctx_t encoder, decoder;
    CHECK(vpx_codec_enc_config_default(encoding, &settings, 0) == 0);
    settings.g_w = WIDTH, settings.g_h = HEIGHT, settings.g_threads = 1, settings.g_lag_in_frames = 0;
    CHECK(vpx_codec_enc_init(&encoder, encoding, &settings, 0) == 0 && vpx_codec_dec_init(&decoder, decoding, NULL, 0) == 0);
    CHECK(vpx_codec_control(&encoder, VP8E_SET_CPUUSED, 2) == 0);

    vpx_image_t *in = vpx_img_alloc(NULL, VPX_IMG_FMT_I420, WIDTH, HEIGHT, 32);
    for (int frame = 0; frame < 6; frame++) {
        for (int i = 0; i < 3; i++) sample_plane(in->planes[i], WIDTH >> !!i, HEIGHT >> !!i, in->stride[i], frame);
        CHECK(vpx_codec_encode(&encoder, in, frame, 1, 0, VPX_DL_GOOD_QUALITY) == 0);
        vpx_codec_iter_t packets = NULL, pictures = NULL;
        const vpx_codec_cx_pkt_t *packet = vpx_codec_get_cx_data(&encoder, &packets);
        SHOW_BYTES(packet->data.frame.buf, packet->data.frame.sz);
        CHECK(vpx_codec_decode(&decoder, packet->data.frame.buf, packet->data.frame.sz, NULL, 0) == 0);
        vpx_image_t *out = vpx_codec_get_frame(&decoder, &pictures);
        CHECK(mean_difference(out->planes[0] + 50 * out->stride[0], in->planes[0] + 50 * in->stride[0], WIDTH) < 20);
        SHOW_BYTES(out->planes[0] + 50 * out->stride[0], WIDTH);
    }
}

int main(void) {
    round_trip(vpx_codec_vp9_cx(), vpx_codec_vp9_dx());
    round_trip(vpx_codec_vp8_cx(), vpx_codec_vp8_dx());
#ifndef SHARED
    CHECK(vpx_convolve8 != vpx_convolve8_c);
    SHOW(vpx_convolve8 == vpx_convolve8_sse2);
#endif
}
