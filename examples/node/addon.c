/* Gives JavaScript a hasher, by Node-API. bcrypt.js is what programs use. */
#define NAPI_VERSION 8
#include <limits.h>
#include <node_api.h>
#include <stdlib.h>
#include <string.h>

#include "hasher.h"

/* Tells a hasher from any other object. */
static const napi_type_tag HASHER_TAG = {0x7c1f0b6e52d94a38, 0xa4e3916d08c75bf2};

typedef struct job {
  hasher *hasher;
  char password[128], setting[128];
  outcome outcome;
  /* These are only for the worker pool. `handle` keeps the hasher from being collected. */
  napi_ref handle;
  napi_deferred promise;
  napi_async_work work;
} job;

static napi_value new_string(napi_env env, const char *text) {
  napi_value string = NULL;
  napi_create_string_utf8(env, text, NAPI_AUTO_LENGTH, &string);
  return string;
}

/* A string for a success, and otherwise an Error. */
static napi_value value_of(napi_env env, const outcome *outcome) {
  napi_value value = new_string(env, outcome->text);
  if (outcome->error_code) napi_create_error(env, new_string(env, outcome->error_code), value, &value);
  return value;
}

static napi_value fail(napi_env env, const outcome *outcome) {
  napi_throw(env, value_of(env, outcome));
  return NULL;
}

static napi_value refuse_arguments(napi_env env) {
  napi_throw_type_error(env, NULL, "an argument has the wrong type, is too long, or has a NUL");
  return NULL;
}

/* False unless C would see the whole string. */
static bool get_string(napi_env env, napi_value value, char *text, size_t room) {
  size_t size;
  return napi_get_value_string_utf8(env, value, NULL, 0, &size) == napi_ok &&
         napi_get_value_string_utf8(env, value, text, room, NULL) == napi_ok && strlen(text) == size;
}

/* Reads (handle, password, setting), and returns the handle, or null if one is wrong. */
static napi_value get_job(napi_env env, napi_callback_info info, job *job) {
  napi_value arguments[3];
  size_t count = 3;
  bool is_hasher;
  bool is_right = napi_get_cb_info(env, info, &count, arguments, NULL, NULL) == napi_ok &&
                  napi_check_object_type_tag(env, arguments[0], &HASHER_TAG, &is_hasher) == napi_ok &&
                  is_hasher && napi_unwrap(env, arguments[0], (void **)&job->hasher) == napi_ok &&
                  get_string(env, arguments[1], job->password, sizeof job->password) &&
                  get_string(env, arguments[2], job->setting, sizeof job->setting);
  return is_right ? arguments[0] : NULL;
}

static void run_job(napi_env env, void *data) {
  job *job = data;
  hasher_crypt(job->hasher, job->password, job->setting, &job->outcome);
  explicit_bzero(job->password, sizeof job->password);
}

static void finish_job(napi_env env, napi_status status, void *data) {
  job *job = data;
  napi_value value = value_of(env, &job->outcome);
  (job->outcome.error_code ? napi_reject_deferred : napi_resolve_deferred)(env, job->promise, value);
  napi_delete_reference(env, job->handle);
  napi_delete_async_work(env, job->work);
  free(job);
}

static napi_value crypt_sync(napi_env env, napi_callback_info info) {
  job job = {0};
  if (!get_job(env, info, &job)) return refuse_arguments(env);
  run_job(env, &job);
  return job.outcome.error_code ? fail(env, &job.outcome) : value_of(env, &job.outcome);
}

static napi_value crypt_async(napi_env env, napi_callback_info info) {
  job *job = calloc(1, sizeof *job);
  if (!job) return fail(env, &(outcome){"ENOMEM", "out of memory"});
  napi_value promise, handle = get_job(env, info, job);
  if (!handle) return free(job), refuse_arguments(env);

  /* With right arguments, these fail only while the thread's JavaScript is being shut down. */
  if (napi_create_promise(env, &job->promise, &promise) != napi_ok ||
      napi_create_reference(env, handle, 1, &job->handle) != napi_ok ||
      napi_create_async_work(env, NULL, new_string(env, "bcrypt"), run_job, finish_job, job, &job->work) != napi_ok ||
      napi_queue_async_work(env, job->work) != napi_ok)
    return free(job), NULL;
  return promise;
}

static void close_hasher(napi_env env, void *hasher, void *hint) { hasher_close(hasher); }

static napi_value open_hasher(napi_env env, napi_callback_info info) {
  napi_value arguments[2], handle;
  size_t count = 2;
  char path[PATH_MAX];
  double time_limit;
  if (napi_get_cb_info(env, info, &count, arguments, NULL, NULL) != napi_ok ||
      !get_string(env, arguments[0], path, sizeof path) ||
      napi_get_value_double(env, arguments[1], &time_limit) != napi_ok)
    return refuse_arguments(env);

  outcome outcome = {0};
  hasher *hasher = hasher_open(path, time_limit, &outcome);
  if (!hasher) return fail(env, &outcome);
  if (napi_create_object(env, &handle) != napi_ok || napi_type_tag_object(env, handle, &HASHER_TAG) != napi_ok ||
      napi_wrap(env, handle, hasher, close_hasher, NULL, NULL) != napi_ok)
    return hasher_close(hasher), NULL;
  return handle;
}

NAPI_MODULE_INIT() {
  const napi_property_descriptor functions[] = {
      {.utf8name = "open", .method = open_hasher},
      {.utf8name = "cryptSync", .method = crypt_sync},
      {.utf8name = "crypt", .method = crypt_async},
  };
  napi_define_properties(env, exports, sizeof functions / sizeof *functions, functions);
  return exports;
}
