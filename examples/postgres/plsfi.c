/* The language plsfi, whose functions take two polygons, return a boolean and run in a domain. */
#include "postgres.h"

#include <limits.h>
#include <sfi.h>

#include "access/htup_details.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "fmgr.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "nodes/primnodes.h"
#include "storage/fd.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "watch.h"

PG_MODULE_MAGIC;

enum { ARGUMENTS = 2, LEAST_BUFFER = 8192 };

/* Memory in the domain for one argument. It is pinned, so the module cannot unmap it. */
typedef struct Argument {
  sfi_pinned *pin;
  void *view;
  size_t size;
  const struct Site *constant_of; /* whose constant argument it holds, if any */
} Argument;

/* One function's domain. Each backend and parallel worker makes its own, after the fork. */
typedef struct Sandbox {
  sfi_domain *domain; /* null at first, and after a fault */
  sfi_function function;
  uint64_t addresses[ARGUMENTS];
  Argument buffers[ARGUMENTS];
  sfi_module *module;
  struct Sandbox *next;
  char source[FLEXIBLE_ARRAY_MEMBER];
} Sandbox;

/* One call of a function in a query's plan. */
typedef struct Site {
  Sandbox *sandbox;
  bool is_constant[ARGUMENTS];
} Site;

static Sandbox *sandboxes;

void _PG_init(void);
void _PG_init(void) {
  DefineCustomIntVariable("plsfi.time_limit", "The longest that one call may take.",
                          "Zero is no limit.", &watch_limit_ms, 10000, 0, INT_MAX, PGC_SUSET,
                          GUC_UNIT_MS, NULL, NULL, NULL);
}

static const char *in_server_encoding(const char *text) {
  return pg_any_to_server(text, strlen(text), PG_UTF8);
}

/* An error is a longjmp, so it is raised only here, after the loader has returned. */
static pg_noinline void fail(Sandbox *sandbox, sfi_status status) {
  sfi_error *error = sfi_error_of(status);
  const sfi_fault *fault = sfi_error_fault(error);
  /* PostgreSQL frees these copies after the longjmp. */
  const char *message = pstrdup(sfi_error_message(error));
  const char *report = fault ? pstrdup(fault->report) : NULL;

  sfi_error_free(error);
  if (sandbox) {
    for (int i = 0; i < ARGUMENTS; i++) sfi_unpin(sandbox->buffers[i].pin);
    memset(sandbox->buffers, 0, sizeof sandbox->buffers);
    sfi_domain_free(sandbox->domain);
    sandbox->domain = NULL;
  }
  if (status == SFI_CANCELLED) {
    CHECK_FOR_INTERRUPTS();
    ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
            errmsg("the function ran for longer than plsfi.time_limit"),
            errdetail("%s", in_server_encoding(report)));
  }
  ereport(ERROR, errcode(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION),
          errmsg("%s", in_server_encoding(message)),
          report ? errdetail("%s", in_server_encoding(report)) : 0);
}

/* For anything that may run the module's code, which its start-up and its malloc do too. */
#define WATCHED(sandbox, work)                             \
  do {                                                     \
    sfi_status status;                                     \
    watch_begin();                                         \
    status = (work);                                       \
    watch_end();                                           \
    if (unlikely(status != SFI_OK)) fail(sandbox, status); \
  } while (0)

/* `source` is PATH:FUNCTION. */
static Sandbox *find_sandbox(const char *source) {
  const char *colon = strrchr(source, ':'), *path;
  Sandbox *sandbox;
  sfi_status status;

  for (sandbox = sandboxes; sandbox; sandbox = sandbox->next)
    if (strcmp(sandbox->source, source) == 0) return sandbox;
  if (!colon)
    ereport(ERROR, errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
            errmsg("the body of a plsfi function must be 'PATH:FUNCTION'"));
  path = pnstrdup(source, colon - source);
  sandbox = MemoryContextAllocZero(TopMemoryContext, sizeof *sandbox + strlen(source) + 1);
  if ((status = sfi_module_open(path, SFI_PROTECT_ALL, &sandbox->module)) ||
      (status = sfi_module_function(sandbox->module, colon + 1, &sandbox->function))) {
    sfi_module_free(sandbox->module);
    pfree(sandbox);
    fail(NULL, status);
  }
  ReserveExternalFD(); /* the module keeps one */
  strcpy(sandbox->source, source);
  sandbox->next = sandboxes;
  return sandboxes = sandbox;
}

static char *read_definition(Oid function) {
  HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
  Form_pg_proc row;
  bool is_null;
  char *source;

  if (!HeapTupleIsValid(tuple)) elog(ERROR, "cache lookup failed for function %u", function);
  row = (Form_pg_proc)GETSTRUCT(tuple);
  if (row->pronargs != ARGUMENTS || row->proargtypes.values[0] != POLYGONOID ||
      row->proargtypes.values[1] != POLYGONOID || row->prorettype != BOOLOID || row->proretset ||
      row->prokind != PROKIND_FUNCTION || !row->proisstrict)
    ereport(ERROR, errcode(ERRCODE_INVALID_FUNCTION_DEFINITION),
            errmsg("a plsfi function must be (polygon, polygon) RETURNS boolean STRICT"));
  source = TextDatumGetCString(SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_prosrc, &is_null));
  ReleaseSysCache(tuple);
  return source;
}

static pg_noinline Site *new_site(FmgrInfo *info) {
  Site *site = MemoryContextAllocZero(info->fn_mcxt, sizeof *site);
  Node *call = info->fn_expr;

  site->sandbox = find_sandbox(read_definition(info->fn_oid));
  for (int i = 0; i < ARGUMENTS; i++) {
    site->is_constant[i] =
        call && IsA(call, FuncExpr) && IsA(list_nth(((FuncExpr *)call)->args, i), Const);
    site->sandbox->buffers[i].constant_of = NULL; /* an old site may have had this address */
  }
  watch_prepare();
  /* PL/Perl, for one, installs the handler of SIGFPE again when it starts. The loader misses that
   * where the system forbids it to redirect sigaction. */
  WATCHED(site->sandbox, sfi_claim_signals());
  return info->fn_extra = site;
}

static pg_noinline void grow(Sandbox *sandbox, int index, size_t size) {
  Argument *buffer = &sandbox->buffers[index];
  uint64_t *address = &sandbox->addresses[index];

  if (!sandbox->domain) WATCHED(sandbox, sfi_domain_new(sandbox->module, NULL, &sandbox->domain));
  if (buffer->pin) {
    sfi_unpin(buffer->pin);
    buffer->pin = NULL;
    WATCHED(sandbox, sfi_free(sandbox->domain, *address));
  }
  buffer->size = size + size / 2 + LEAST_BUFFER;
  WATCHED(sandbox, sfi_allocate(sandbox->domain, buffer->size, address));
  WATCHED(sandbox, sfi_pin(sandbox->domain, *address, buffer->size, &buffer->pin, &buffer->view));
}

static pg_attribute_always_inline void copy_in(const Site *site, int index, Datum argument) {
  Argument *buffer = &site->sandbox->buffers[index];
  struct varlena *polygon = (struct varlena *)DatumGetPointer(argument);
  size_t size;

  if (buffer->constant_of == site) return;
  /* One with a short header needs no unpacking, as the copy aligns it. */
  if (unlikely(VARATT_IS_COMPRESSED(polygon) || VARATT_IS_EXTERNAL(polygon)))
    polygon = pg_detoast_datum(polygon);
  size = VARSIZE_ANY_EXHDR(polygon);
  if (unlikely(VARHDRSZ + size > buffer->size)) grow(site->sandbox, index, VARHDRSZ + size);
  buffer->constant_of = site->is_constant[index] ? site : NULL;
  SET_VARSIZE(buffer->view, VARHDRSZ + size);
  memcpy(VARDATA(buffer->view), VARDATA_ANY(polygon), size);
}

PG_FUNCTION_INFO_V1(plsfi_call);
Datum plsfi_call(PG_FUNCTION_ARGS) {
  Site *site = fcinfo->flinfo->fn_extra ? fcinfo->flinfo->fn_extra : new_site(fcinfo->flinfo);
  Sandbox *sandbox = site->sandbox;
  uint64_t result;

  copy_in(site, 0, PG_GETARG_DATUM(0));
  copy_in(site, 1, PG_GETARG_DATUM(1));
  WATCHED(sandbox,
          sfi_call(sandbox->domain, &sandbox->function, sandbox->addresses, ARGUMENTS, &result));
  /* Only the low byte of a bool is defined, and the module may put anything in it. */
  PG_RETURN_BOOL((uint8_t)result != 0);
}
