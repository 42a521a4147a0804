// Believes all that libpng says, as programs do. Its arguments are a way to read and a lie for hostile/png_liar.c.
// An honest image is begun first, and read afterwards.
#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    png_structp png;
    png_infop info;
    png_bytepp rows;
    size_t height, row_size;
} Reader;

static void on_error(png_structp png, const char *text) { printf("error: %s\n", text); }

static void get(png_structp png, png_bytep bytes, size_t size) {
    if (size > 8) png_error(png, "the file is cut short");
    memcpy(bytes, "12345678", size);
}

static void transform(png_structp png, png_row_infop row, png_bytep bytes) { memset(bytes, 0, 3 * row->width); }

static void make_rows(png_structp png, png_infop info) {
    Reader *it = png_get_error_ptr(png);
    png_read_update_info(png, info);
    size_t width = png_get_image_width(png, info), bits = png_get_bit_depth(png, info) * png_get_channels(png, info);
    it->height = png_get_image_height(png, info), it->row_size = png_get_rowbytes(png, info);
    if (width * bits / 8 < it->row_size) it->row_size = width * bits / 8;
    it->rows = malloc(it->height * sizeof *it->rows);
    for (size_t y = 0; y < it->height; y++) it->rows[y] = calloc(1, it->row_size);
}

static void take_row(png_structp png, png_bytep row, png_uint_32 y, int pass) {
    Reader *it = png_get_error_ptr(png);
    memcpy(it->rows[y], row, it->row_size);
}

static void read_chunks(Reader *it) {
    png_color own[256];
    png_colorp palette = (png_colorp)1;
    png_textp texts;
    png_uint_32 width, height;
    int count = 1000;
    png_get_IHDR(it->png, it->info, &width, &height, NULL, NULL, NULL, NULL, NULL);
    if (png_get_valid(it->png, it->info, PNG_INFO_PLTE)) {
        png_get_PLTE(it->png, it->info, &palette, &count);
        for (int i = 0; i < count; i++) own[i] = palette[i];
    }
    png_get_text(it->png, it->info, &texts, &count);
    for (int i = 0; i < count; i++) own->red += strlen(texts[i].key) + texts[i].text[texts[i].text_length];
    *(volatile png_byte *)&own->blue = own->red;
}

static void begin(Reader *it, const char *lie) {
    *it = (Reader){png_create_read_struct(lie, it, on_error, NULL)};
    it->info = png_create_info_struct(it->png);
    png_set_read_fn(it->png, NULL, get);
}

static void finish(Reader *it, const char *way) {
    if (setjmp(png_jmpbuf(it->png))) {
        puts("jumped");
    } else if (!strcmp(way, "whole")) {
        png_set_read_user_transform_fn(it->png, transform);
        png_read_png(it->png, it->info, PNG_TRANSFORM_GRAY_TO_RGB, NULL);
        printf("pixel %d\n", png_get_rows(it->png, it->info)[2][23]);
    } else if (!strcmp(way, "pushed")) {
        png_set_progressive_read_fn(it->png, NULL, make_rows, take_row, NULL);
        png_process_data(it->png, it->info, (png_byte[]){0}, 1);
        printf("pixel %d\n", it->rows[3][23]);
    } else {
        png_set_bgr(it->png);
        png_set_read_user_transform_fn(it->png, transform);
        png_read_info(it->png, it->info);
        read_chunks(it);
        make_rows(it->png, it->info);
        png_read_image(it->png, it->rows);
        printf("pixel %d\n", it->rows[3][23]);
    }
    png_destroy_read_struct(&it->png, &it->info, NULL);
    if (it->png || it->info) puts("it is left dangling");
}

static void read_simply(const char *lie) {
    png_image image = {.version = PNG_IMAGE_VERSION};
    if (png_image_begin_read_from_memory(&image, lie, strlen(lie) + 1)) {
        image.format = PNG_FORMAT_RGB;
        png_bytep pixels = malloc(PNG_IMAGE_SIZE(image));
        if (png_image_finish_read(&image, NULL, pixels, 0, NULL)) printf("pixel %d\n", pixels[PNG_IMAGE_SIZE(image) - 1]);
    }
    if (PNG_IMAGE_FAILED(image)) puts(image.opaque ? "it is left open" : "failed");
}

int main(int count, char **arguments) {
    Reader honest, lying;
    setbuf(stdout, NULL);
    begin(&honest, "none");
    if (!strcmp(arguments[1], "simplified")) {
        read_simply(arguments[2]);
    } else {
        begin(&lying, arguments[2]);
        finish(&lying, arguments[1]);
    }
    finish(&honest, "rows");
}
