/* The same library linked into Apache, for the benchmark. It has no module and no time limit. */
#include <apr_strings.h>

#include "flags.h"
#include "renderer.h"

const char *renderer_open(apr_pool_t *pool, const char *module_path, double time_limit, renderer **made) {
  /* The first document would do this, which is not safe once there are threads. */
  mkd_initialize();
  *made = NULL;
  return NULL;
}

int renderer_render(const renderer *self, request_rec *request, text markdown, text *answer) {
  char *start;
  MMIOT *document = mkd_string(markdown.bytes, markdown.size, MARKDOWN_FLAGS);
  if (!document || !mkd_compile(document, MARKDOWN_FLAGS)) {
    answer->bytes = "the library refused the document";
    return HTTP_INTERNAL_SERVER_ERROR;
  }
  answer->size = mkd_document(document, &start);
  answer->bytes = apr_pmemdup(request->pool, start, answer->size);
  mkd_cleanup(document);
  return OK;
}
