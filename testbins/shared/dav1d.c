// Assembly with no unwind entries, whose jump tables are label differences. libaom makes its input.
// @link: -ldav1d -l:libaom.so
#include <aom/aom_encoder.h>
#include <aom/aomcx.h>
#include <dav1d/dav1d.h>

#include "samples.h"

enum { FRAMES = 4 };

// Exported for testing, but in no public header.
void dav1d_set_cpu_flags_mask(unsigned mask);

static Dav1dData packets[FRAMES];

static void encode(int depth) {
    aom_codec_enc_cfg_t settings;
    CHECK(aom_codec_enc_config_default(aom_codec_av1_cx(), &settings, AOM_USAGE_GOOD_QUALITY) == 0);
    settings.g_w = WIDTH, settings.g_h = HEIGHT, settings.g_lag_in_frames = 0;
    settings.g_bit_depth = settings.g_input_bit_depth = depth;
    aom_codec_ctx_t encoder;
    CHECK(aom_codec_enc_init(&encoder, aom_codec_av1_cx(), &settings, depth > 8 ? AOM_CODEC_USE_HIGHBITDEPTH : 0) == 0);
    CHECK(aom_codec_control(&encoder, AOME_SET_CPUUSED, 4) == 0);
    CHECK(aom_codec_control(&encoder, AV1E_SET_FILM_GRAIN_TEST_VECTOR, 1) == 0);
    aom_image_t *image = aom_img_alloc(NULL, depth > 8 ? AOM_IMG_FMT_I42016 : AOM_IMG_FMT_I420, WIDTH, HEIGHT, 32);
    for (int frame = 0; frame < FRAMES; frame++) {
        for (int plane = 0; plane < 3; plane++) {
            int width = WIDTH >> !!plane, height = HEIGHT >> !!plane;
            sample_plane(image->planes[plane], width, height, image->stride[plane], frame + plane);
            for (int y = 0; y < height && depth > 8; y++) {
                unsigned char *row = image->planes[plane] + y * image->stride[plane];
                for (int x = width; x--;) memcpy(row + 2 * x, &(uint16_t){row[x] << 2}, 2);
            }
        }
        CHECK(aom_codec_encode(&encoder, image, frame, 1, 0) == 0);
        const aom_codec_cx_pkt_t *packet = aom_codec_get_cx_data(&encoder, &(aom_codec_iter_t){NULL});
        CHECK(packet && packet->kind == AOM_CODEC_CX_FRAME_PKT);
        memcpy(dav1d_data_create(&packets[frame], packet->data.frame.sz), packet->data.frame.buf, packet->data.frame.sz);
        SHOW_BYTES(packets[frame].data, packets[frame].sz);
    }
    aom_codec_destroy(&encoder);
}

static unsigned long long decode(unsigned features) {
    dav1d_set_cpu_flags_mask(features);
    Dav1dSettings settings;
    dav1d_default_settings(&settings);
    settings.n_threads = 1;
    Dav1dContext *decoder;
    CHECK(dav1d_open(&decoder, &settings) == 0);
    unsigned long long sum = 0;
    for (int frame = 0; frame < FRAMES; frame++) {
        Dav1dData data;
        memcpy(dav1d_data_create(&data, packets[frame].sz), packets[frame].data, packets[frame].sz);
        Dav1dPicture picture = {0};
        CHECK(dav1d_send_data(decoder, &data) == 0 && dav1d_get_picture(decoder, &picture) == 0);
        for (int plane = 0; plane < 3; plane++)
            for (int y = 0; y < HEIGHT >> !!plane; y++)
                sum = sum * 3 + digest((char *)picture.data[plane] + y * picture.stride[!!plane], WIDTH >> !!plane << (picture.p.bpc > 8));
        dav1d_picture_unref(&picture);
    }
    dav1d_close(&decoder);
    return sum;
}

int main(void) {
    for (int depth = 8; depth <= 10; depth += 2) {
        encode(depth);
        // C alone, then SSE2, SSSE3, SSE4.1, AVX2 and AVX-512 as far as the processor has them.
        unsigned long long plain = decode(0);
        SHOW(plain);
        for (unsigned features = 1; features < 32; features = features * 2 + 1) CHECK(decode(features) == plain);
    }
}
