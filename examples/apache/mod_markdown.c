/* Serves files of Markdown as HTML, for `SetHandler markdown`. */
#include <httpd.h>

#include <apr_strings.h>
#include <http_config.h>
#include <http_log.h>
#include <http_protocol.h>
#include <http_request.h>

#include "renderer.h"

APLOG_USE_MODULE(markdown);

enum { MOST_FILE_BYTES = 16 << 20, DEFAULT_SECONDS = 2 };

typedef struct settings {
  int is_set;
  renderer *renderer;
} settings;

static void *new_settings(apr_pool_t *pool, char *directory) { return apr_pcalloc(pool, sizeof(settings)); }

static const char *set_module(cmd_parms *command, void *data, const char *path, const char *seconds) {
  settings *settings = data;
  char *end = "";
  double time_limit = seconds ? strtod(seconds, &end) : DEFAULT_SECONDS;
  if (*end || !(time_limit > 0)) return "the time limit must be a positive number of seconds";
  const char *whole_path = ap_server_root_relative(command->temp_pool, path);
  if (!whole_path) return "that is not a path";
  settings->is_set = 1;
  return renderer_open(command->pool, whole_path, time_limit, &settings->renderer);
}

static apr_status_t read_file(request_rec *request, text *content) {
  apr_file_t *file;
  apr_size_t size = request->finfo.size;
  char *bytes = apr_palloc(request->pool, size + 1);
  apr_status_t status = apr_file_open(&file, request->filename, APR_FOPEN_READ, 0, request->pool);
  if (status == APR_SUCCESS && size) status = apr_file_read_full(file, bytes, size, NULL);
  *content = (text){bytes, size};
  return status;
}

static int refuse(request_rec *request, int http_status, apr_status_t cause, const char *reason) {
  ap_log_rerror(APLOG_MARK, APLOG_ERR, cause, request, "%s: %s", request->filename, reason);
  return http_status;
}

static int handle(request_rec *request) {
  if (!request->handler || strcmp(request->handler, "markdown") != 0) return DECLINED;
  const settings *settings = ap_get_module_config(request->per_dir_config, &markdown_module);
  ap_allow_standard_methods(request, REPLACE_ALLOW, M_GET, -1);
  if (request->method_number != M_GET) return HTTP_METHOD_NOT_ALLOWED;
  if (request->finfo.filetype != APR_REG) return HTTP_NOT_FOUND;
  if (!settings->is_set) return refuse(request, HTTP_INTERNAL_SERVER_ERROR, 0, "there is no MarkdownModule");
  if (request->finfo.size > MOST_FILE_BYTES) return refuse(request, HTTP_FORBIDDEN, 0, "it is over 16 MiB");

  text markdown, answer;
  apr_status_t status = read_file(request, &markdown);
  if (status != APR_SUCCESS) return refuse(request, HTTP_FORBIDDEN, status, "it cannot be read");
  int result = renderer_render(settings->renderer, request, markdown, &answer);
  if (result != OK) return refuse(request, result, 0, answer.bytes);

  /* A library that a document has taken over can write any HTML, so the browser is told not to trust it either. */
  apr_table_setn(request->headers_out, "Content-Security-Policy", "sandbox");
  ap_set_content_type(request, "text/html; charset=utf-8");
  ap_set_content_length(request, answer.size);
  ap_rwrite(answer.bytes, answer.size, request);
  return OK;
}

static void register_hooks(apr_pool_t *pool) { ap_hook_handler(handle, NULL, NULL, APR_HOOK_MIDDLE); }

static const command_rec commands[] = {
    AP_INIT_TAKE12("MarkdownModule", set_module, NULL, RSRC_CONF | ACCESS_CONF,
                   "the path of markdown.sfi, and optionally the seconds that a page may take"),
    {NULL},
};

module AP_MODULE_DECLARE_DATA markdown_module = {
    STANDARD20_MODULE_STUFF,
    .create_dir_config = new_settings,
    .cmds = commands,
    .register_hooks = register_hooks,
};
