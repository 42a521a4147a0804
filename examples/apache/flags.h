#include <mkdio.h>

/* No raw HTML, and no links that run scripts. */
#define MARKDOWN_FLAGS (MKD_NOHTML | MKD_SAFELINK | MKD_FENCEDCODE)
