/* What a proxy needs inside its domain, besides glue.s. */

#include <stdio.h>
#include <sys/mman.h>

enum { GUARD_SIZE = 64 << 10 };

/* Nothing would flush it, and a write that is refused must be reported. */
__attribute__((constructor)) static void unbuffer_stdout(void) { setvbuf(stdout, NULL, _IONBF, 0); }

void *sfi_proxy_new_stack(size_t size) {
  void *stack = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return stack == MAP_FAILED || mprotect(stack, GUARD_SIZE, PROT_NONE) ? NULL : stack;
}

/* With no buffer, it takes no more from the program's stream than the library asks for. */
FILE *sfi_proxy_open_stream(int descriptor) {
  FILE *stream = fdopen(descriptor, "r+");
  if (stream) setvbuf(stream, NULL, _IONBF, 0);
  return stream;
}

/* Gives back any byte of an `ungetc`. The program's own stream remembers an end or an error. */
void sfi_proxy_settle(FILE *stream) {
  fflush(stream);
  clearerr(stream);
}

void sfi_proxy_close_stream(FILE *stream) { fclose(stream); }
