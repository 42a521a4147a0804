#include <stddef.h>
#include <stdint.h>

/* An image is a count of colours, the colours, and then runs: pairs of a length and a colour's index.
 * Returns the number of pixels, or -1. */
long decode(const uint8_t *image, size_t size, uint8_t *pixels, size_t capacity);
