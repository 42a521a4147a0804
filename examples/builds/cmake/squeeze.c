#include "squeeze.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

size_t squeeze_size(const char *text) {
  uLongf size = compressBound(strlen(text));
  Bytef *packed = malloc(size);
  if (!packed || compress(packed, &size, (const Bytef *)text, strlen(text)) != Z_OK) size = 0;
  free(packed);
  return size;
}
