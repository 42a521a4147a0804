/* Before 2.33, a position-independent static glibc runs the IFUNC resolvers before it has looked at the processor. They
   then choose the SSE2 code, which is slower, and in libm rounds differently. */

static void resolve_all(void) { resolve(0); }

__attribute__((used, section(".preinit_array"))) static void (*first)(void) = resolve_all;
