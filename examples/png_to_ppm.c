// Decodes a PNG with libpng in a fault domain, and writes a PPM.
//
//   sfi-link -o png.sfi -lpng -lz -lm
//   sfi-stubs png.sfi --header png.h --lang c --name box -o stubs
//   cc png_to_ppm.c -Istubs $(pkg-config --cflags --libs sfi) -o png_to_ppm
//   ./png_to_ppm png.sfi in.png > out.ppm
#include <stdio.h>

#include "box_stubs.h"

#define LARGEST_SIDE 16384
#define TRY(call) \
  for (sfi_status status = (call); status != SFI_OK;) return status

typedef struct {
  box_library png;
  FILE *input;
  char problem[200];
} decoder;

static sfi_status refuse(decoder *self, const char *problem) {
  for (size_t at = 0; problem[at] && at < sizeof self->problem - 1; at++)
    self->problem[at] = problem[at] >= ' ' && problem[at] <= '~' ? problem[at] : '?';
  return SFI_HOST_ERROR;
}

// libpng's error function must not return. It does not: a failed status ends the call into libpng.
static sfi_status on_error(void *data, box_png_structp png, box_char_ptr message) {
  decoder *self = data;
  const char *text;
  (void)png;
  TRY(sfi_view_string(self->png.domain, message.address, 1000, &text));
  return refuse(self, text);
}

static sfi_status on_read(void *data, box_png_structp png, box_png_bytep buffer, size_t size) {
  decoder *self = data;
  unsigned char *bytes;
  (void)png;
  TRY(box_uchar_ptr_edit(&self->png, buffer, size, &bytes));
  return fread(bytes, 1, size, self->input) == size ? SFI_OK : refuse(self, "the file ends too soon");
}

static sfi_status decode(decoder *self) {
  const box_library *lib = &self->png;
  const box_void_ptr no_data = {0};
  box_png_error_ptr_binding error_binding = {on_error, self};
  box_png_rw_ptr_binding read_binding = {on_read, self};
  box_png_error_ptr error, no_warnings = {0};
  box_png_rw_ptr read;
  TRY(box_png_error_ptr_register(lib, &error_binding, &error));
  TRY(box_png_rw_ptr_register(lib, &read_binding, &read));

  box_png_structp png;
  box_png_infop info;
  TRY(box_png_create_read_struct(lib, box_PNG_LIBPNG_VER_STRING, no_data, error, no_warnings, &png));
  TRY(box_png_create_info_struct(lib, png, &info));
  TRY(box_png_set_read_fn(lib, png, no_data, read));
  TRY(box_png_read_info(lib, png, info));
  TRY(box_png_set_expand(lib, png));
  TRY(box_png_set_strip_16(lib, png));
  TRY(box_png_set_strip_alpha(lib, png));
  TRY(box_png_set_gray_to_rgb(lib, png));
  int passes;
  TRY(box_png_set_interlace_handling(lib, png, &passes));
  TRY(box_png_read_update_info(lib, png, info));

  unsigned width, height;
  TRY(box_png_get_image_width(lib, png, info, &width));
  TRY(box_png_get_image_height(lib, png, info, &height));
  if (width > LARGEST_SIDE || height > LARGEST_SIDE || passes > 7) return refuse(self, "the image is too large");

  // The pixels are in the domain, so a wrong idea of their size can harm only libpng.
  const size_t stride = 3 * (size_t)width;
  box_png_bytep pixels;
  TRY(box_uchar_ptr_new(lib, stride * height, &pixels));
  for (int pass = 0; pass < passes; pass++)
    for (size_t y = 0; y < height; y++)
      TRY(box_png_read_row(lib, png, (box_png_bytep){pixels.address + y * stride}, SFI_NULL(box_png_bytep)));
  TRY(box_png_read_end(lib, png, info));

  const unsigned char *bytes;
  TRY(box_uchar_ptr_view(lib, pixels, stride * height, &bytes));
  printf("P6\n%u %u\n255\n", width, height);
  fwrite(bytes, stride, height, stdout);
  return SFI_OK;
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: png_to_ppm MODULE FILE\n", stderr), 2;
  decoder self = {.input = fopen(argv[2], "rb")};
  if (!self.input) return perror(argv[2]), 1;
  sfi_error *error = box_try_library_open(&self.png, argv[1], NULL);
  if (!error) error = sfi_error_of(decode(&self));
  // This frees all that libpng allocated, however it ended.
  box_library_close(&self.png);
  fclose(self.input);
  if (!error) return 0;
  fprintf(stderr, "%s: %s\n", argv[2], *self.problem ? self.problem : sfi_error_message(error));
  sfi_error_free(error);
  return 1;
}
