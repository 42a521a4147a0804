/* This goes into the domain with discount, so that a page takes one call or two, and not eight.
 * Each call that has a time limit makes a system call. */
#include "glue.h"

#include <stdlib.h>
#include <string.h>

#include "flags.h"

char small_page[SMALL_PAGE_BYTES];

html render(char *markdown, int size) {
  static char *copy;
  free(copy);
  copy = NULL;

  char *start;
  MMIOT *document = mkd_string(markdown, size, MARKDOWN_FLAGS);
  if (markdown != small_page) free(markdown);
  if (!document) return (html){NULL, 0};
  size = mkd_compile(document, MARKDOWN_FLAGS) ? mkd_document(document, &start) : -1;
  if (size >= 0 && (copy = malloc(size + 1L))) memcpy(copy, start, size);
  /* If the document has corrupted the heap, it is its own request that fails here. */
  mkd_cleanup(document);
  return (html){copy, size};
}
