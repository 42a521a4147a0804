// @link: -lx264 -lm
// @package: libx264-dev
#include "kernel.h"
// x264.h needs stdint.h first.
#include <x264.h>

enum { WIDTH = 1024, HEIGHT = 256, FRAMES = 32 };
static x264_picture_t pictures[FRAMES];
static x264_param_t settings;
static unsigned char stream[WIDTH * HEIGHT * FRAMES];

static void to_encode(void) {
    CHECK(x264_param_default_preset(&settings, "medium", NULL) == 0);
    settings.i_width = WIDTH, settings.i_height = HEIGHT, settings.i_threads = scale;
    settings.i_log_level = X264_LOG_ERROR;
    for (x264_picture_t *picture = pictures; picture < pictures + FRAMES; picture++) {
        CHECK(x264_picture_alloc(picture, X264_CSP_I420, WIDTH, HEIGHT) == 0);
        picture->i_pts = picture - pictures;
        for (int i = 0; i < 3; i++)
            sample_plane(picture->img.plane[i], WIDTH, HEIGHT, picture->img.i_stride[i], i, picture->i_pts);
    }
}

KERNEL(encode, to_encode) {
    x264_t *encoder = x264_encoder_open(&settings);
    CHECK(encoder);
    size_t used = 0;
    for (int frame = 0; frame < FRAMES || x264_encoder_delayed_frames(encoder); frame++) {
        x264_nal_t *units;
        x264_picture_t out;
        int count, size = x264_encoder_encode(encoder, &units, &count, frame < FRAMES ? &pictures[frame] : NULL, &out);
        CHECK(size >= 0 && used + size <= sizeof stream);
        if (size) memcpy(stream + used, units->p_payload, size), used += size;
    }
    x264_encoder_close(encoder);
    return produced(stream, used);
}
