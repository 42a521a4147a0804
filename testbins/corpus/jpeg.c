// @link: -ljpeg
#include <setjmp.h>

#include "samples.h"
// jpeglib.h needs stdio.h first.
#include <jpeglib.h>

int jsimd_can_rgb_ycc(void), jsimd_can_idct_islow(void), jsimd_can_huff_encode_one_block(void);

static jmp_buf failed;
static unsigned char decoded[WIDTH * HEIGHT * 3];

static void report(j_common_ptr codec) {
    char message[JMSG_LENGTH_MAX];
    codec->err->format_message(codec, message);
    SHOW_TEXT(message);
    longjmp(failed, 1);
}

static unsigned long encode(unsigned char *pixels, unsigned char **file, J_DCT_METHOD method, int progressive) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct codec = {.err = jpeg_std_error(&errors)};
    unsigned long size = 0;
    jpeg_create_compress(&codec);
    jpeg_mem_dest(&codec, file, &size);
    codec.image_width = WIDTH, codec.image_height = HEIGHT;
    codec.input_components = 3, codec.in_color_space = JCS_RGB;
    jpeg_set_defaults(&codec);
    codec.dct_method = method;
    if (progressive) jpeg_simple_progression(&codec);
    jpeg_start_compress(&codec, TRUE);
    for (unsigned char *row = pixels; codec.next_scanline < HEIGHT; row += WIDTH * 3) jpeg_write_scanlines(&codec, &row, 1);
    jpeg_finish_compress(&codec);
    jpeg_destroy_compress(&codec);
    return size;
}

static int decode(const unsigned char *file, unsigned long size, J_DCT_METHOD method) {
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct codec = {.err = jpeg_std_error(&errors)};
    errors.error_exit = report;
    if (setjmp(failed)) return 0;
    jpeg_create_decompress(&codec);
    jpeg_mem_src(&codec, file, size);
    jpeg_read_header(&codec, TRUE);
    codec.dct_method = method;
    jpeg_start_decompress(&codec);
    for (unsigned char *row = decoded; codec.output_scanline < HEIGHT; row += WIDTH * 3) jpeg_read_scanlines(&codec, &row, 1);
    jpeg_finish_decompress(&codec);
    jpeg_destroy_decompress(&codec);
    return 1;
}

int main(void) {
#ifndef SHARED
    CHECK(jsimd_can_rgb_ycc() && jsimd_can_idct_islow() && jsimd_can_huff_encode_one_block());
#endif
    unsigned char *pixels = sample_rgb();
    for (J_DCT_METHOD method = JDCT_ISLOW; method <= JDCT_FLOAT; method++) {
        unsigned char *file = NULL;
        unsigned long size = encode(pixels, &file, method, method == JDCT_IFAST);
        SHOW_BYTES(file, size);
        CHECK(decode(file, size, method) && mean_difference(pixels, decoded, sizeof decoded) < 20);
        SHOW_BYTES(decoded, sizeof decoded);
        CHECK(decode(file, size / 2, method));
        SHOW_BYTES(decoded, sizeof decoded);
        memset(file + 20, 0xff, 3);
        CHECK(!decode(file, size, method));
    }
}
