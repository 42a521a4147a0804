/* What the domain exports. */
#ifndef GLUE_H
#define GLUE_H

typedef struct html {
  const char *bytes; /* good until the next call, or null if discount refused */
  long size;
} html;

/* `markdown` is from malloc, and this frees it. */
html render(char *markdown, int size);

#endif
