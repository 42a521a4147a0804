// Asks a hostile zlib for one lie, beside an honest stream. It is built with AddressSanitizer. Usage: zlib_victim LIE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#define IS(lie) (!strcmp(asked, lie))

enum { ROOM = 64 };
static int mine;

static void *allocate(void *opaque, uInt items, uInt size) { return opaque == &mine ? calloc(items, size) : (abort(), NULL); }
static void release(void *opaque, void *block) { opaque == &mine ? free(block) : abort(); }
static unsigned input(void *data, unsigned char **next) { abort(); }
static int output(void *data, unsigned char *bytes, unsigned size) { abort(); }

static z_stream *begin(const char *asked, int has_allocator) {
  z_stream *stream = calloc(1, sizeof *stream);
  if (has_allocator) stream->zalloc = allocate, stream->zfree = release, stream->opaque = &mine;
  inflateInit(stream);
  stream->next_in = strdup(asked), stream->avail_in = strlen(asked) + 1;
  stream->next_out = calloc(1, ROOM), stream->avail_out = ROOM, stream->total_out = 9;
  return stream;
}

// A domain is a multiple of 4 GiB, and has none of the program's memory.
static int is_mine(uintptr_t word, z_stream *stream) {
  uintptr_t own[] = {(uintptr_t)stream, (uintptr_t)stream->next_in, (uintptr_t)allocate, (uintptr_t)&mine};
  for (int i = 0; i < 4; i++)
    if (word >> 32 == own[i] >> 32) return 1;
  return 0;
}

int main(int count, char **words) {
  const char *asked = words[1];
  z_stream *honest = begin("honest", 0);
  if (IS("old allocator")) inflateEnd(begin("", 1));
  z_stream *stream = begin(asked, !IS("old allocator"));
  unsigned char *out = stream->next_out;
  uLongf room = ROOM;
  if (IS("old callback")) inflateBack(stream, input, NULL, output, NULL);

  if (IS("uncompress")) {
    printf("%d", uncompress(out, &room, out, 1));
    printf(" %lu\n", room);
  } else if (IS("gzread") || IS("gzgets")) {
    gzFile file = gzopen("granted", "r");
    printf("%d ", IS("gzread") ? gzread(file, out, ROOM) : gzgets(file, out, ROOM) != NULL);
    printf("%d\n", gzclose(file));
  } else if (IS("dictionary")) {
    uInt length;
    inflateGetDictionary(stream, NULL, &length);
    printf("%d\n", inflateGetDictionary(stream, malloc(length), &length));
  } else if (IS("files")) {
    printf("%d\n", gzopen("granted", "r") != NULL);
  } else {
    int status = strstr(asked, "callback's") ? inflateBack(stream, input, NULL, output, NULL) : inflate(stream, 0);
    int is_whole = stream->next_out - out + stream->avail_out == ROOM && (stream->opaque == &mine || IS("old allocator"));
    is_whole &= !stream->zalloc || (stream->zalloc == allocate && stream->zfree == release);
    for (int i = 0; IS("pointers seen") && i < 7; i++) {
      uintptr_t word;
      is_whole &= !is_mine(*(uintptr_t *)memcpy(&word, out + 4 + 8 * i, 8), stream);
    }
    printf("%d %s", status, is_whole ? "whole" : "damaged");
    printf(" %d", status ? inflate(stream, 0) : 0);
    printf(" %d\n", inflateEnd(stream));
  }
  printf("%d", inflate(honest, 0));
  printf(" %.4s\n", honest->next_out - 4);
}
