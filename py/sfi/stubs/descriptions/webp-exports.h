/* libwebp exports these for libwebpdemux and libwebpmux, and declares them in no header that it installs. */

#include <stddef.h>
#include <stdint.h>

void *WebPSafeMalloc(uint64_t count, size_t size);
void *WebPSafeCalloc(uint64_t count, size_t size);
void WebPSafeFree(void *ptr);
