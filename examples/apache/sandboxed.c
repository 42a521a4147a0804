#include <apr_strings.h>
#include <math.h>

#include "markdown_stubs.h"
#include "renderer.h"

/* For each process. Domains are made as needed, so there are seldom more than it has busy threads. */
enum { MOST_DOMAINS = 256, MEMORY_LIMIT = 256 << 20 };

struct renderer {
  markdown_library library; /* with no domain: each request leases one */
  sfi_pool *domains;
  double time_limit;
};

static apr_status_t close_renderer(void *data) {
  renderer *self = data;
  sfi_pool_free(self->domains);
  sfi_module_free(self->library.module);
  return APR_SUCCESS;
}

/* This runs in the parent, so the module is verified once and shared. Only the children make domains. */
const char *renderer_open(apr_pool_t *pool, const char *module_path, double time_limit, renderer **made) {
  renderer *self = *made = apr_pcalloc(pool, sizeof *self);
  apr_pool_cleanup_register(pool, self, close_renderer, apr_pool_cleanup_null);
  self->time_limit = time_limit;

  sfi_config *config = sfi_config_new();
  sfi_config_memory_limit(config, MEMORY_LIMIT);
  /* Apache and its modules install handlers through the C library, so the watchdog need not search for others. */
  sfi_config_trust_signal_handlers(config);
  /* A request's deadline cannot cover the start-up of its domain, but this does. */
  sfi_status status = sfi_config_timeout(config, time_limit);
  SFI_THEN(status, sfi_module_open(module_path, SFI_PROTECT_ALL, &self->library.module));
  SFI_THEN(status, markdown_library_attach(&self->library, self->library.module, NULL));
  self->domains = sfi_pool_new_exclusive(MOST_DOMAINS, config);
  sfi_config_free(config);
  return status == SFI_OK ? NULL : apr_pstrdup(pool, sfi_last_error());
}

static sfi_status copy_in(const markdown_library *library, text markdown, uint64_t *address) {
  if (markdown.size > markdown_SMALL_PAGE_BYTES) return sfi_allocate_copy(library->domain, markdown.bytes, markdown.size, address);
  sfi_status status = sfi_variable(library->domain, "small_page", address);
  SFI_THEN(status, sfi_write(library->domain, *address, markdown.bytes, markdown.size));
  return status;
}

static sfi_status convert(const markdown_library *library, apr_pool_t *pool, text markdown, text *answer) {
  markdown_char_ptr copy;
  markdown_html html = {0};
  const char *view;
  sfi_status status = copy_in(library, markdown, &copy.address);
  SFI_THEN(status, markdown_render(library, copy, markdown.size, &html));
  if (status == SFI_OK && !html.bytes.address) return sfi_refuse(SFI_INVALID, "the library refused the document");

  /* The domain chose the address and the size. The view checks both, before the host allocates that much. */
  SFI_THEN(status, markdown_char_ptr_view(library, html.bytes, html.size, &view));
  if (status == SFI_OK) *answer = (text){apr_pmemdup(pool, view, html.size), html.size};
  return status;
}

static int failure(sfi_status status, apr_pool_t *pool, text *answer) {
  answer->bytes = apr_pstrdup(pool, sfi_last_error());
  return status == SFI_TIMEOUT || status == SFI_POOL_FULL ? HTTP_SERVICE_UNAVAILABLE : HTTP_INTERNAL_SERVER_ERROR;
}

int renderer_render(const renderer *self, request_rec *request, text markdown, text *answer) {
  markdown_library library = self->library;
  sfi_lease *lease;
  /* The origin is the virtual host, so one site's page cannot plant anything in another's. */
  sfi_status status = sfi_pool_get(self->domains, library.module, &request->server, sizeof request->server, &lease);
  if (status != SFI_OK) return failure(status, request->pool, answer);
  library.domain = sfi_lease_domain(lease);

  status = sfi_set_deadline(library.domain, self->time_limit);
  SFI_THEN(status, convert(&library, request->pool, markdown, answer));
  SFI_THEN(status, sfi_set_deadline(library.domain, INFINITY));
  int result = status == SFI_OK ? OK : failure(status, request->pool, answer);
  /* The pool would reset only a domain that has stopped, and one that gave a bad answer has not. */
  if (status != SFI_OK) sfi_domain_reset(library.domain);
  sfi_lease_free(lease);
  return result;
}
