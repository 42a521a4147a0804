/* What the domain exports. */
#ifndef GLUE_H
#define GLUE_H

typedef struct html {
  const char *bytes; /* good until the next call, or null if discount refused */
  long size;
} html;

/* The host can put a page here with no call of malloc. */
enum { SMALL_PAGE_BYTES = 16 << 10 };
extern char small_page[SMALL_PAGE_BYTES];

/* Any other `markdown` is from malloc, and this frees it. */
html render(char *markdown, int size);

#endif
