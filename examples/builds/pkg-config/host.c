/* One executable that holds both the loader and libpng's module, and uses no stubs. */
#include <stdio.h>

#include "png_module.h"

int main(void) {
  sfi_module *module;
  sfi_domain *domain;
  sfi_function version;
  uint64_t result;
  if (png_module_open(SFI_PROTECT_ALL, &module) ||
      sfi_module_function(module, "png_access_version_number", &version) ||
      sfi_domain_new(module, NULL, &domain) || sfi_call(domain, &version, NULL, 0, &result))
    return fprintf(stderr, "%s\n", sfi_last_error()), 1;
  unsigned number = (uint32_t)result;
  printf("libpng %u.%u.%u\n", number / 10000, number / 100 % 100, number % 100);
}
