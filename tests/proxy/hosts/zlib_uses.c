// What zlib's example programs do not do. Each case prints what it sees. Usage: zlib_uses CASE
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d is false\n", __LINE__), exit(1)))

enum { SIZE = 3 << 20, THREADS = 4 };
static unsigned char text[SIZE], packed[SIZE + 4096];
static uLongf packed_size = sizeof packed;

// Inflates up to `steps` pieces of 10,000 bytes, and compares them.
static int step(z_stream *stream, int steps) {
  unsigned char out[10000];
  int status = Z_OK;
  while (steps-- && status == Z_OK) {
    size_t done = stream->total_out;
    stream->next_out = out, stream->avail_out = sizeof out;
    status = inflate(stream, Z_NO_FLUSH);
    CHECK(!memcmp(out, text + done, sizeof out - stream->avail_out));
  }
  return status;
}

static void begin(z_stream *stream) {
  *stream = (z_stream){.next_in = packed, .avail_in = packed_size};
  CHECK(inflateInit(stream) == Z_OK);
}

static void *finish(void *stream) {
  CHECK(step(stream, -1) == Z_STREAM_END && ((z_stream *)stream)->total_out == SIZE && inflateEnd(stream) == Z_OK);
  return NULL;
}

static int blocks, allowed;
static void *counting_alloc(void *opaque, uInt items, uInt size) {
  CHECK(opaque == &blocks);
  printf("alloc %u\n", items * size);
  return allowed-- > 0 ? (blocks++, malloc(items * size)) : NULL;
}
static void counting_free(void *opaque, void *block) { --*(int *)opaque, free(block); }

static void allocators(void) {
  for (int most = 0; most < 8; most++) {
    z_stream stream = {.zalloc = counting_alloc, .zfree = counting_free, .opaque = &blocks}, copy;
    allowed = most * 2;
    int status = deflateInit(&stream, 6), copied = status ? status : deflateCopy(&copy, &stream);
    printf("%d %d, %d blocks\n", status, copied, blocks);
    if (!copied) CHECK(copy.zalloc == counting_alloc && copy.opaque == &blocks && deflateEnd(&copy) == Z_OK);
    if (!status) CHECK(deflateEnd(&stream) == Z_OK && !stream.state);
    CHECK(blocks == 0);
  }
}

static void threads(void) {
  z_stream streams[THREADS];
  pthread_t ids[THREADS];
  for (int i = 0; i < THREADS; i++) begin(&streams[i]), step(&streams[i], 3);
  for (int i = 0; i < THREADS; i++) pthread_create(&ids[i], NULL, finish, &streams[i]);
  for (int i = 0; i < THREADS; i++) pthread_join(ids[i], NULL);
}

static pthread_barrier_t barrier;
static unsigned meet(void *seen, unsigned char **next) {
  if (!(*(int *)seen)++) pthread_barrier_wait(&barrier);
  *next = packed + 2;
  return packed_size - 2;
}
static int count_output(void *total, unsigned char *bytes, unsigned size) {
  CHECK(!memcmp(bytes, text + *(size_t *)total, size));
  return *(size_t *)total += size, 0;
}
static void *back(void *unused) {
  unsigned char window[1 << 15];
  z_stream stream = {0};
  size_t total = 0;
  CHECK(inflateBackInit(&stream, 15, window) == Z_OK);
  CHECK(inflateBack(&stream, meet, &(int){0}, count_output, &total) == Z_STREAM_END && total == SIZE);
  CHECK(stream.next_in == packed + packed_size - 4 && stream.avail_in == 4 && inflateBackEnd(&stream) == Z_OK);
  return NULL;
}

// Each thread waits in its callback until all are there.
static void callbacks_together(void) {
  pthread_t ids[THREADS];
  pthread_barrier_init(&barrier, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) pthread_create(&ids[i], NULL, back, NULL);
  for (int i = 0; i < THREADS; i++) pthread_join(ids[i], NULL);
}

static volatile int is_done;
static void *churn(void *unused) {
  for (z_stream stream; !is_done; inflateEnd(&stream)) begin(&stream), step(&stream, 1);
  return NULL;
}

static void forks(void) {
  z_stream stream, other;
  pthread_t id;
  begin(&stream), step(&stream, 250);
  pthread_create(&id, NULL, churn, NULL);
  for (int status, i = 0; i < 30; i++) {
    if (!fork()) finish(&stream), begin(&other), _exit(step(&other, 2));
    CHECK(wait(&status) > 0 && status == 0);
  }
  is_done = 1, pthread_join(id, NULL), finish(&stream);
}

static void many_streams(void) {
  enum { COUNT = 1100 };
  static z_stream streams[COUNT];
  for (int i = 0; i < COUNT; i++) begin(&streams[i]), streams[i].avail_in = 20000;
  for (int i = 0; i < COUNT; i++) CHECK(step(&streams[i], 1) == Z_OK);
  for (int i = 0; i < COUNT; i++) CHECK(step(&streams[i], 1) == Z_OK && inflateEnd(&streams[i]) == Z_OK);
}

// All that is offered is claimed to be readable, but a copy of much more than zlib takes would crash.
static void vast_input(void) {
  unsigned char *vast = mmap(NULL, UINT_MAX, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  unsigned char *out = mmap(NULL, UINT_MAX, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(vast != MAP_FAILED && out != MAP_FAILED && !mprotect(vast, 3 * SIZE, PROT_READ | PROT_WRITE));
  memcpy(vast + 1, packed, packed_size);
  z_stream stream;
  begin(&stream), stream.next_in = vast + 1, stream.avail_in = UINT_MAX - 1, finish(&stream);
  CHECK(stream.next_in == vast + 1 + packed_size);
  begin(&stream), stream.next_in = vast + 1, stream.avail_in = UINT_MAX - 1;
  stream.next_out = out, stream.avail_out = UINT_MAX;
  CHECK(inflate(&stream, Z_FINISH) == Z_STREAM_END && !memcmp(out, text, SIZE) && inflateEnd(&stream) == Z_OK);
}

// Input that zlib has not yet taken may change between calls.
static void changing_input(void) {
  unsigned char *late = calloc(1, packed_size);
  z_stream stream;
  begin(&stream), stream.next_in = late;
  for (int status = Z_OK; status == Z_OK; status = step(&stream, 1)) {
    size_t done = stream.next_in - late, left = packed_size - done;
    memcpy(late + done, packed + done, left < 12000 ? left : 12000);
  }
  CHECK(stream.total_out == SIZE);
}

static void headers(void) {
  unsigned char file[200], out[100], extra[3] = "..", name[20] = "", comment[4] = "";
  z_stream stream = {.next_in = text, .avail_in = 50, .next_out = file, .avail_out = sizeof file};
  gz_header written = {.time = 7, .extra = "abcde", .extra_len = 5, .name = "name", .comment = "too long", .hcrc = 1};
  CHECK(!deflateInit2(&stream, 6, Z_DEFLATED, 31, 8, 0) && !deflateSetHeader(&stream, &written));
  CHECK(deflate(&stream, Z_FINISH) == Z_STREAM_END && !deflateEnd(&stream));

  gz_header *read = calloc(1, sizeof *read);
  *read = (gz_header){.extra = extra, .extra_max = 2, .name = name, .name_max = 20, .comment = comment, .comm_max = 3};
  stream = (z_stream){.next_in = file, .next_out = out, .avail_out = sizeof out};
  CHECK(!inflateInit2(&stream, 31) && !inflateGetHeader(&stream, read));
  while (!read->done) stream.avail_in = 1, inflate(&stream, Z_NO_FLUSH), printf("%s|%s|%s\n", extra, name, comment);
  printf("%lu %u %d\n", read->time, read->extra_len, read->hcrc);
  free(read);
  stream.avail_in = 150;
  CHECK(inflate(&stream, Z_FINISH) == Z_STREAM_END && !inflateEnd(&stream));
}

static void errors(void) {
  z_stream stream;
  memset(&stream, 0x55, sizeof stream);
  stream.zalloc = NULL, stream.zfree = NULL, stream.next_in = text, stream.avail_in = 100;
  CHECK(inflateInit(&stream) == Z_OK && !stream.msg && stream.next_in == text && stream.avail_in == 100);
  printf("%d ", step(&stream, 1));
  const char *message = stream.msg;
  printf("%d ", inflateEnd(&stream));
  printf("%d %d %s\n", inflateEnd(&stream), inflate(NULL, 0), message);
  printf("%s %s %x %lx\n", zError(Z_BUF_ERROR), zlibVersion(), get_crc_table()[255], crc32(5, NULL, 9));
  uLongf room = 10;
  unsigned char out[12] = "...........";
  printf("%d ", uncompress(out, &room, packed, packed_size));
  printf("%lu %s\n", room, out);
}

static int print_list(gzFile file, const char *format, ...) {
  va_list list;
  va_start(list, format);
  return gzvprintf(file, format, list);
}

static void files(void) {
  char line[32];
  int status;
  CHECK(!gzopen("absent/a.gz", "rb") && errno == ENOENT);
  gzFile file = gzopen("a.gz", "wb9");
  printf("%d\n", gzprintf(file, "%s %d%% %c %.2f %d %d %d %d %d %Lg\n", "a%n", 5, 0, 2.5, 1, 2, 3, 4, 5, 1.5L));
  printf("%d\n", print_list(file, "%s%c\n", "list", 0));
  CHECK(gzfwrite(text, 1000, 300, file) == 300 && gzclose(file) == Z_OK);
  CHECK(!gzopen("a.gz", "wx") && errno == EEXIST);
  file = gzopen("a.gz", "a");
  CHECK(gzputs(file, "more") == 4 && gzclose(file) == Z_OK);

  int descriptor = open("a.gz", O_RDONLY);
  CHECK(!gzdopen(descriptor, "?") && fcntl(descriptor, F_GETFD) == 0);
  file = gzdopen(descriptor, "r");
  for (int i = 0; i < 2; i++) memset(line, '.', sizeof line), printf("%d ", gzgets(file, line, 31) == line), fwrite(line, 32, 1, stdout);
  static unsigned char rest[400000];
  printf("%c ", gzgetc(file));
  printf("%zu ", gzfread(rest, 7000, 50, file));
  printf("%lx %d %d %s\n", crc32(0, rest, sizeof rest), gzeof(file), !gzgets(file, line, 31), (line[31] = 0, line));
  CHECK(gzclose(file) == Z_OK && fcntl(descriptor, F_GETFD) == -1);

  CHECK(!truncate("a.gz", 100));
  file = gzopen("a.gz", "r");
  printf("%d ", gzread(file, rest, sizeof rest));
  printf("%s\n", gzerror(file, &status));
  printf("%d %d\n", status, gzclose(file));
  int ends[2];
  CHECK(!pipe(ends) && gzclose(gzdopen(ends[1], "w")) == Z_OK);
  printf("%zd ", read(ends[0], rest, 100));
  printf("%zd\n", read(ends[0], rest, 100));
  for (int i = 0; i < 2000; i++) CHECK(gzclose(gzopen("a.gz", "r")) == Z_OK);
}

static jmp_buf outside;
static unsigned jump_out(void *unused, unsigned char **next) { longjmp(outside, 1); }

static long resident_pages(void) {
  long pages;
  FILE *file = fopen("/proc/self/statm", "r");
  CHECK(fscanf(file, "%*d %ld", &pages) == 1);
  return fclose(file), pages;
}

static void jumps(void) {
  static unsigned char window[1 << 15];
  static z_stream stream;
  static long before, round;
  for (round = 0; round < 20000; round++) {
    if (round == 1000) before = resident_pages();
    if (round % 100 == 0) CHECK(inflateBackInit(&stream, 15, window) == Z_OK);
    if (!setjmp(outside)) inflateBack(&stream, jump_out, NULL, count_output, NULL), CHECK(0);
    if (round % 100 == 99) CHECK(inflateBackEnd(&stream) == Z_OK);
  }
  CHECK(resident_pages() < before + 500);
}

static void dictionaries(void) {
  z_stream stream = {0};
  unsigned char copy[8] = "........";
  CHECK(deflateInit(&stream, 1) == Z_OK && deflateSetDictionary(&stream, "words", 5) == Z_OK);
  CHECK(deflateGetDictionary(&stream, copy, NULL) == Z_OK && !memcmp(copy, "words...", 8));
  CHECK(deflateEnd(&stream) == Z_OK);
}

int main(int count, char **words) {
  for (unsigned i = 0, seed = 1; i < SIZE; i++) text[i] = "etaoin shr"[(seed = seed * 1103515245 + 12345) / 65536 % 10];
  CHECK(compress2(packed, &packed_size, text, SIZE, 1) == Z_OK);
#define CASE(name) if (!strcmp(words[1], #name)) return name(), puts("done"), 0;
  CASE(allocators) CASE(threads) CASE(callbacks_together) CASE(forks) CASE(many_streams) CASE(vast_input)
  CASE(changing_input) CASE(headers) CASE(errors) CASE(files) CASE(jumps) CASE(dictionaries)
  return 2;
}
