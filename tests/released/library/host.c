// Written for the first release's stubs. It is run as `host MODULE`.
#include <stdio.h>

#include "tiny_stubs.h"

static sfi_status twice(void *data, long value, long *result) {
  (void)data;
  *result = 2 * value;
  return SFI_OK;
}

int main(int count, char **words) {
  tiny_library tiny;
  tiny_apply_function_binding binding = {twice, NULL};
  tiny_apply_function_ptr callback;
  double area;
  long applied, total;
  unsigned char filled[4] = {0};
  sfi_bytes name;
  if (count != 2 || tiny_library_open(&tiny, words[1], NULL) || tiny_area(&tiny, (tiny_box){6, 7}, &area) ||
      tiny_apply_function_register(&tiny, &binding, &callback) || tiny_apply(&tiny, callback, tiny_SIDES, &applied) ||
      tiny_total(&tiny, (int[]){1, 2, 3}, 3, &total) || tiny_fill(&tiny, filled, 3) || tiny_name(&tiny, &name))
    return fprintf(stderr, "%s\n", sfi_last_error()), 1;
  printf("%g %ld %ld %s %s\n", area, applied, total, filled, name.data);
  free(name.data);
  return tiny_library_close(&tiny);
}
