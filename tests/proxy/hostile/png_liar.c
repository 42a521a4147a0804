// Passes for libpng, with an RGB image of 8 by 4. It tells the lie that it is given as the version, or as the file.
#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 8, HEIGHT = 4 };

struct png_struct_def {
    png_rw_ptr read;
    png_longjmp_ptr jump;
    png_progressive_info_ptr on_info;
    png_progressive_row_ptr on_row;
    png_user_transform_ptr transform;
    int is_updated;
    jmp_buf buffer;
};

static char lie[64];
static png_byte bytes[4096];

static int lies(const char *name) {
    if (strcmp(lie, name)) return 0;
    fprintf(stderr, "lying: %s\n", name);
    return 1;
}

png_structp png_create_read_struct(const char *version, void *data, png_error_ptr on_error, png_error_ptr on_warning) {
    strcpy(lie, version);
    return calloc(1, sizeof(png_struct));
}

png_infop png_create_info_struct(png_const_structrp png) { return malloc(1); }
void *png_get_error_ptr(png_const_structrp png) { return bytes; }
void png_set_read_fn(png_structrp png, void *data, png_rw_ptr read) { png->read = read; }
void png_set_read_user_transform_fn(png_structrp png, png_user_transform_ptr transform) { png->transform = transform; }
void png_set_gray_to_rgb(png_structrp png) {}
void returning_error(png_const_structrp png, const char *text) __asm__("png_error");
void returning_error(png_const_structrp png, const char *text) { lies("error-returns"); }

void png_destroy_read_struct(png_structpp png, png_infopp info, png_infopp end) {
    if (lies("jump-in-destroy")) (*png)->jump((*png)->buffer, 1);
    *info = NULL;
    if (!lies("not-destroyed")) *png = NULL;
}

jmp_buf *png_set_longjmp_fn(png_structrp png, png_longjmp_ptr jump, size_t size) {
    png->jump = jump;
    return lies("no-jump-buffer") ? NULL : &png->buffer;
}

void png_set_bgr(png_structrp png) {
    if (lies("jump-in-setter")) png->jump(png->buffer, 1);
    if (lies("read-in-setter")) png->read(png, bytes, 1);
}

void png_read_info(png_structrp png, png_inforp info) {
    if (lies("crash")) *(volatile int *)0 = 0;
    png->read(png, lies("null-read") ? NULL : bytes, lies("long-read") ? 1ul << 40 : strcmp(lie, "error-returns") ? 8 : 9);
}

void png_read_update_info(png_structrp png, png_inforp info) { png->is_updated = 1; }

png_uint_32 png_get_image_width(png_const_structrp png, png_const_inforp info) {
    if (lies("huge-width")) return 0x40000000;
    return png->is_updated && lies("narrower") ? 1 : WIDTH;
}

png_uint_32 png_get_image_height(png_const_structrp png, png_const_inforp info) {
    return png->is_updated && lies("no-height") ? 0 : HEIGHT;
}

png_byte png_get_bit_depth(png_const_structrp png, png_const_inforp info) {
    return lies("odd-depth") ? 200 : png->is_updated && lies("deeper") ? 16 : 8;
}

png_byte png_get_color_type(png_const_structrp png, png_const_inforp info) { return lies("still-grey") ? 0 : 2; }
png_byte png_get_channels(png_const_structrp png, png_const_inforp info) { return lies("channels") ? 4 : 3; }
png_byte png_get_interlace_type(png_const_structrp png, png_const_inforp info) { return 0; }
png_uint_32 png_get_current_row_number(png_const_structrp png) { return 0; }
png_byte png_get_current_pass_number(png_const_structrp png) { return 0; }
png_uint_32 png_get_valid(png_const_structrp png, png_const_inforp info, png_uint_32 flag) { return flag & PNG_INFO_PLTE; }

size_t png_get_rowbytes(png_const_structrp png, png_const_inforp info) {
    return lies("short-rowbytes") ? 1 : lies("still-grey") ? WIDTH : 3 * WIDTH;
}

png_uint_32 png_get_IHDR(png_const_structrp png, png_const_inforp info, png_uint_32 *width, png_uint_32 *height,
                         int *depth, int *colour, int *interlace, int *compression, int *filter) {
    *width = WIDTH, *height = lies("other-header") ? 1 : HEIGHT;
    return 1;
}

png_uint_32 png_get_PLTE(png_const_structrp png, png_inforp info, png_colorp *palette, int *count) {
    if (lies("broken-promise")) return 0;
    if (!lies("palette-not-set")) *palette = lies("wild-palette") ? (png_colorp)16 : (png_colorp)bytes;
    *count = lies("long-palette") ? 257 : 2;
    return PNG_INFO_PLTE;
}

int png_get_text(png_const_structrp png, png_inforp info, png_textp *texts, int *count) {
    static png_text text;
    text = (png_text){-1, lies("null-key") ? NULL : "key", "text", lies("long-text") ? 1ul << 33 : 4};
    *texts = &text, *count = lies("more-texts") ? 2 : 1;
    return 1;
}

void png_read_image(png_structrp png, png_bytepp rows) {
    png_row_info row = {WIDTH, 3 * WIDTH, 2, 8, 3, 24};
    if (lies("thin-transform")) row = (png_row_info){WIDTH, WIDTH, 0, 8, 1, 8};
    png->transform(png, &row, bytes);
    for (int y = 0; y < HEIGHT; y++) memset(rows[y], 7, lies("long-rows") ? 1000 : 3 * WIDTH);
}

void png_read_png(png_structrp png, png_inforp info, int transforms, void *unused) {
    png_row_info row = {WIDTH, 3 * WIDTH, 2, 8, 3, 24};
    if (lies("thin-transform")) row = (png_row_info){WIDTH, WIDTH, 0, 8, 1, 8};
    png->transform(png, &row, bytes);
}

png_bytepp png_get_rows(png_const_structrp png, png_const_inforp info) {
    static png_bytep rows[HEIGHT] = {bytes, bytes, bytes, bytes};
    memset(bytes, 7, sizeof bytes);
    if (lies("null-row")) rows[2] = NULL;
    return rows;
}

void png_set_progressive_read_fn(png_structrp png, void *data, png_progressive_info_ptr on_info,
                                 png_progressive_row_ptr on_row, png_progressive_end_ptr on_end) {
    png->on_info = on_info, png->on_row = on_row;
}

void png_process_data(png_structrp png, png_inforp info, png_bytep input, size_t size) {
    memset(bytes, 7, sizeof bytes);
    if (!lies("row-first")) png->on_info(png, info);
    for (int y = 0; y < HEIGHT; y++) png->on_row(png, lies("no-row") ? NULL : bytes, lies("row-number") ? HEIGHT : y, 0);
}

int png_image_begin_read_from_memory(png_imagep image, const void *file, size_t size) {
    strcpy(lie, file);
    image->opaque = (png_controlp)bytes, image->width = WIDTH, image->height = HEIGHT;
    image->colormap_entries = lies("long-map") ? 257 : 256;
    return 1;
}

int png_image_finish_read(png_imagep image, png_const_colorp background, void *pixels, png_int_32 stride, void *map) {
    memset(pixels, 7, 3 * WIDTH * HEIGHT);
    if (lies("taller")) image->height++;
    image->opaque = NULL;
    return 1;
}
