/* A run-length decoder with a DELIBERATE heap overflow. Do not use it for anything else. */
#include "decoder.h"

#include <stdlib.h>

enum { MOST_COLOURS = 16 };

struct decoder {
  uint8_t *next_pixel;
  size_t room, colours;
  uint8_t *palette;
};

__attribute__((noinline)) struct decoder *decoder_new(uint8_t *pixels, size_t capacity) {
  uint8_t *palette = malloc(MOST_COLOURS);
  struct decoder *decoder = palette ? malloc(sizeof *decoder) : NULL;
  if (!decoder) abort();
  *decoder = (struct decoder){pixels, capacity, 0, palette};
  return decoder;
}

long decode(const uint8_t *image, size_t size, uint8_t *pixels, size_t capacity) {
  if (size == 0 || image[0] >= size) return -1;
  struct decoder *decoder = decoder_new(pixels, capacity);
  size_t at = 1;

  /* The bug: nothing compares the count with MOST_COLOURS. */
  while (decoder->colours < image[0]) decoder->palette[decoder->colours++] = image[at++];

  for (; at + 1 < size && image[at] <= decoder->room && image[at + 1] < decoder->colours; at += 2) {
    uint8_t colour = decoder->palette[image[at + 1]];
    decoder->room -= image[at];
    for (int i = 0; i < image[at]; i++) *decoder->next_pixel++ = colour;
  }
  long count = at == size ? (long)(capacity - decoder->room) : -1;
  free(decoder->palette);
  free(decoder);
  return count;
}
