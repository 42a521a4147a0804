#include <stddef.h>

/* How many bytes the text takes once zlib has compressed it, or 0 if that fails. */
size_t squeeze_size(const char *text);
