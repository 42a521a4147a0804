// What examples/png_two_domains.py does, with no domains. The linker's --wrap counts libpng's calls.
#include <png.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNTED(name)                                                    \
  static int name##_count;                                               \
  long __real_##name(long, long, long, long);                            \
  long __wrap_##name(long a, long b, long c, long d) {                   \
    name##_count += !inside, inside++;                                   \
    long result = __real_##name(a, b, c, d);                             \
    return inside--, result;                                             \
  }

// zlib's calls to itself are no crossings.
static int inside;
COUNTED(inflate)
COUNTED(crc32)

int main(int argc, char **argv) {
  png_image image = {.version = PNG_IMAGE_VERSION};
  if (argc != 2 || !png_image_begin_read_from_file(&image, argv[1])) return 1;
  image.format = PNG_FORMAT_RGBA;
  void *pixels = malloc(PNG_IMAGE_SIZE(image));
  if (!png_image_finish_read(&image, NULL, pixels, 0, NULL)) return 1;
  fwrite(pixels, 1, PNG_IMAGE_SIZE(image), stdout);
  fprintf(stderr, "%d inflate\n%d crc32\n", inflate_count, crc32_count);
}
