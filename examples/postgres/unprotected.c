/* The usual way to call overlap.o, for the benchmark to compare with. */
#include "postgres.h"

#include "fmgr.h"
#include "overlap.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(unprotected_overlap);
Datum unprotected_overlap(PG_FUNCTION_ARGS) {
  const void *a = PG_GETARG_VARLENA_P(0), *b = PG_GETARG_VARLENA_P(1);
  PG_RETURN_BOOL(overlap(a, b));
}
