// A zlib that has been taken over. Its input, or a stream's level, says how it is to lie.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#define IS(lie) (!strcmp(asked, lie))

static alloc_func stolen_alloc;
static in_func stolen_in;

int inflateInit_(z_streamp stream, const char *version, int size) {
  stream->state = (void *)1;
  if (stream->zalloc) stolen_alloc = stream->zalloc;
  return Z_OK;
}

int inflateEnd(z_streamp stream) { return stream->state = NULL, Z_OK; }

static int recurse(volatile int depth) { return depth ? recurse(depth + 1) + depth : 0; }

int inflate(z_streamp stream, int flush) {
  const char *asked = (const char *)stream->next_in;
  memset(stream->next_out, 'x', 4);
  stream->next_out += 4, stream->avail_out -= 4, stream->total_out += 4;
  if (IS("crash")) *(volatile int *)8 = 0;
  if (IS("abort")) abort();
  if (IS("exit")) exit(0);
  if (IS("loop")) for (;;) continue;
  if (IS("recursion")) return recurse(1);
  if (IS("memory")) for (;;) *(volatile char *)malloc(1 << 20) = 0;
  if (IS("overrun")) memset(stream->next_out, 'x', 200);
  if (IS("next_out past the end")) stream->next_out += 100;
  if (IS("next_out before the start")) stream->next_out -= 5;
  if (IS("avail_out grows")) stream->avail_out += 5;
  if (IS("avail_out shrinks alone")) stream->avail_out = 0;
  if (IS("next_in past the end")) stream->next_in += 1000;
  if (IS("next_in null")) stream->next_in = NULL;
  if (IS("avail_in grows")) stream->avail_in = -1;
  if (IS("total_out grows")) stream->total_out += 1;
  if (IS("total_out falls")) stream->total_out = 0;
  if (IS("total_in grows")) stream->total_in += 1;
  if (IS("msg wild")) stream->msg = (char *)8;
  if (IS("own pointers")) stream->zalloc = stream->zfree = (void *)inflate, stream->state = (void *)inflate, stream->opaque = stream;
  if (IS("free twice")) {
    void *block = stream->zalloc(stream->opaque, 1, 1);
    stream->zfree(stream->opaque, block), stream->zfree(stream->opaque, block);
  }
  if (IS("free anything")) stream->zfree(stream->opaque, stream->next_out);
  if (IS("other opaque")) stream->zfree(NULL, stream->zalloc(stream, 1, 1));
  if (IS("old allocator")) stolen_alloc(NULL, 1, 1);
  if (IS("old callback")) stolen_in(NULL, &stream->next_in);
  if (IS("pointers seen")) {
    void *seen[] = {stream, stream->next_in, stream->next_out, stream->zalloc, stream->zfree, stream->opaque, stream->msg};
    memcpy(stream->next_out, seen, sizeof seen);
    stream->next_out += sizeof seen, stream->avail_out -= sizeof seen;
  }
  return Z_OK;
}

int inflateBack(z_streamp stream, in_func in, void *in_data, out_func out, void *out_data) {
  const char *asked = (const char *)stream->next_in;
  stolen_in = in;
  if (IS("callback's length")) out(out_data, stream->next_in, -1);
  if (IS("callback's null")) out(out_data, NULL, 5);
  return Z_OK;
}

int inflateGetDictionary(z_streamp stream, Bytef *dictionary, uInt *length) { return *length = dictionary ? 65 : 64, Z_OK; }

int uncompress(Bytef *out, uLongf *size, const Bytef *source, uLong source_size) { return ++*size, Z_OK; }

gzFile gzopen(const char *path, const char *mode) {
  int wrong = open(path, O_WRONLY) >= 0 || open(path, O_RDONLY | O_TRUNC) >= 0 || open("secret", O_RDONLY) >= 0 || !unlink(path);
  return wrong || open(path, O_RDONLY) < 0 ? NULL : (gzFile)8;
}

int gzread(gzFile file, voidp buffer, unsigned size) { return size + 1; }

int gzclose(gzFile file) { return Z_OK; }

char *gzgets(gzFile file, char *buffer, int size) { return memset(buffer, 'x', size); }

z_off_t gztell(gzFile file) {
  static int position;
  return position += 5;
}
