/* train MODULE PROFILE < PAGE: renders a page, to show sfi-link which code is hot. */
#include <sfi.h>
#include <stdio.h>

/* Enough that the library's start-up counts for little. */
enum { ROUNDS = 50 };

int main(int count, char **words) {
  static char page[1 << 20];
  uint64_t arguments[2] = {0, fread(page, 1, sizeof page, stdin)};
  sfi_module *module;
  sfi_domain *domain;
  sfi_function render;
  if (count != 3) return fputs("usage: train MODULE PROFILE < PAGE\n", stderr), 2;

  bool failed = sfi_module_open(words[1], SFI_PROTECT_ALL, &module) ||
                sfi_module_function(module, "render", &render) || sfi_domain_new(module, NULL, &domain);
  for (int round = 0; round < ROUNDS && !failed; round++)
    failed = sfi_allocate_copy(domain, page, arguments[1], &arguments[0]) ||
             sfi_call(domain, &render, arguments, 2, NULL);
  if (failed || sfi_save_profile(domain, words[2])) return fprintf(stderr, "%s\n", sfi_last_error()), 1;
}
