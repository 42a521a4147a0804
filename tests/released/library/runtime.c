// All that a module needs of a C library, so that the stored one is small and holds only this project's code.
#include <stddef.h>

int main(void);

__attribute__((force_align_arg_pointer)) void _start(void) { main(); }

static _Alignas(16) char heap[1 << 20];
static size_t used;

void *malloc(size_t size) {
  if (size >= sizeof heap - used) return NULL;
  void *block = heap + used;
  used += (size + 16) & ~(size_t)15;
  return block;
}

void free(void *block) {}
int fflush(void *stream) { return 0; }

// The released linker script counts on code in .init, and on some that uses x87.
__attribute__((section(".init"))) void _init(void) {}
long double halve(long double value) { return value / 2; }
