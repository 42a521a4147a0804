/* Markdown to HTML, for any thread. sandboxed.c runs discount in a domain, and unprotected.c is for comparison. */
#ifndef RENDERER_H
#define RENDERER_H

#include <httpd.h>

typedef struct renderer renderer;

typedef struct text {
  const char *bytes;
  int size;
} text;

/* It lasts as long as `pool`. Returns null, or what went wrong. */
const char *renderer_open(apr_pool_t *pool, const char *module_path, double time_limit, renderer **renderer);

/* Returns OK with the HTML in the request's pool, or an HTTP status with what went wrong there. */
int renderer_render(const renderer *renderer, request_rec *request, text markdown, text *answer);

#endif
