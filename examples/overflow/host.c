/* Decodes a good image, a crafted one, and the good one again. Usage: host [MODULE] */
#include <sfi.h>
#include <stdio.h>

#include "decoder.h"

enum { CAPACITY = 64 };

static char user[] = "guest";
static sfi_module *module;

/* Each image gets a domain of its own, so a bad one cannot spoil the next. */
static long decode_in_domain(const uint8_t *image, size_t size, uint8_t *pixels, size_t capacity) {
  sfi_domain *domain = NULL;
  sfi_function function;
  uint64_t in, out, count;
  sfi_error *error = sfi_try_module_function(module, "decode", &function);
  if (!error) error = sfi_try_domain_new(module, NULL, &domain);
  if (!error) error = sfi_try_allocate(domain, size, &in);
  if (!error) error = sfi_try_allocate(domain, capacity, &out);
  if (!error) error = sfi_try_write(domain, in, image, size);
  if (!error) error = sfi_try_call(domain, &function, (uint64_t[]){in, size, out, capacity}, 4, &count);
  if (!error) error = sfi_try_read(domain, out, pixels, capacity);
  bool failed = error != NULL;
  if (failed) printf("  error: %s\n", sfi_error_message(error));
  sfi_error_free(error);
  sfi_domain_free(domain);
  /* The count is the module's word, like all that comes out of a domain. */
  return failed || count > capacity ? -1 : (long)count;
}

static void show(const char *title, const void *image, size_t size) {
  uint8_t pixels[CAPACITY] = {0};
  printf("%s image\n", title);
  long count = (module ? decode_in_domain : decode)(image, size, pixels, CAPACITY);
  if (count >= 0) printf("  pixels: %.*s\n", (int)count, (char *)pixels);
  printf("  user: %s\n", user);
}

int main(int argc, char **argv) {
  static const uint8_t good[] = {2, '.', '#', 3, 0, 4, 1, 3, 0};
  /* Its palette runs over glibc's header of the next block, and on to `next_pixel`. */
  struct __attribute__((packed)) {
    uint8_t count;
    char colours[24];
    uint64_t block_size;
    char *next_pixel;
    uint8_t runs[10];
  } crafted = {40, "admin", 0x31, user, {1, 0, 1, 1, 1, 2, 1, 3, 1, 4}};

  sfi_error *error = argc > 1 ? sfi_try_module_open(argv[1], SFI_PROTECT_ALL, &module) : NULL;
  if (error) return fprintf(stderr, "%s\n", sfi_error_message(error)), 1;
  show("good", good, sizeof good);
  show("crafted", &crafted, sizeof crafted);
  show("good", good, sizeof good);
}
