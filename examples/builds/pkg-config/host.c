/* One executable that holds both the loader and libpng's module, and uses no stubs. */
#include <stdio.h>

#include "png_module.h"

int main(void) {
  sfi_module *module;
  sfi_domain *domain;
  sfi_function version;
  uint64_t result;
  sfi_error *error = sfi_error_of(png_module_open(SFI_PROTECT_ALL, &module));
  if (!error) error = sfi_try_module_function(module, "png_access_version_number", &version);
  if (!error) error = sfi_try_domain_new(module, NULL, &domain);
  if (!error) error = sfi_try_call(domain, &version, NULL, 0, &result);
  if (error) return fprintf(stderr, "%s\n", sfi_error_message(error)), 1;
  unsigned number = (uint32_t)result;
  printf("libpng %u.%u.%u\n", number / 10000, number / 100 % 100, number % 100);
}
