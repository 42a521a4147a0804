#include <stdio.h>

#include "squeeze_module.h"
#include "squeeze_stubs.h"

int main(int count, char **words) {
  squeeze_library library;
  sfi_status status = squeeze_library_from_bytes(&library, squeeze_module_bytes, squeeze_module_size, NULL);
  for (int index = 1; status == SFI_OK && index < count; index++) {
    size_t size;
    status = squeeze_squeeze_size(&library, words[index], &size);
    if (status == SFI_OK) printf("%zu bytes\n", size);
  }
  if (status != SFI_OK) return fprintf(stderr, "%s\n", sfi_last_error()), 1;
  return squeeze_library_close(&library);
}
