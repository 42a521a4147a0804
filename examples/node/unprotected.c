/* The same library linked into Node.js, for the benchmark. It has no module and no time limit. */
#include <crypt.h>
#include <stdio.h>

#include "hasher.h"

struct hasher {
  char unused;
};

hasher *hasher_open(const char *module_path, double time_limit, outcome *outcome) {
  static hasher only;
  return &only;
}

void hasher_close(hasher *self) {}

void hasher_crypt(hasher *self, const char *password, const char *setting, outcome *outcome) {
  struct crypt_data scratch = {0};
  const char *hash = crypt_rn(password, setting, &scratch, sizeof scratch);
  snprintf(outcome->text, sizeof outcome->text, "%s", hash ? hash : "");
}
