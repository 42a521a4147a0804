#include <stdio.h>

#include "squeeze_module.h"
#include "squeeze_stubs.h"

int main(int count, char **words) {
  squeeze_library library;
  sfi_error *error = squeeze_try_library_from_bytes(&library, squeeze_module_bytes, squeeze_module_size, NULL);
  for (int index = 1; !error && index < count; index++) {
    size_t size;
    error = squeeze_try_squeeze_size(&library, words[index], &size);
    if (!error) printf("%zu bytes\n", size);
  }
  if (error) return fprintf(stderr, "%s\n", sfi_error_message(error)), 1;
  return squeeze_library_close(&library);
}
