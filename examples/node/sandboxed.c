#include <stdio.h>

#include "crypt_stubs.h"
#include "hasher.h"

/* libuv has at most 1,024 workers, and the main thread hashes too. Domains are made as needed. */
enum { MOST_THREADS = 1024 + 1, MEMORY_LIMIT = 32 << 20 };

struct hasher {
  crypt_library library; /* with no domain: each hash leases one */
  sfi_pool *pool;
  double time_limit;
};

/* The loader's last error is the thread's own, so it is copied before the job leaves the thread. */
static void describe(sfi_status status, outcome *outcome) {
  outcome->error_code = sfi_status_name(status);
  snprintf(outcome->text, sizeof outcome->text, "%s", sfi_last_error());
}

hasher *hasher_open(const char *module_path, double time_limit, outcome *outcome) {
  hasher *self = calloc(1, sizeof *self);
  if (!self) return describe(sfi_refuse(SFI_SYSTEM_ERROR, "out of memory"), outcome), NULL;
  self->time_limit = time_limit;

  sfi_config *config = sfi_config_new();
  sfi_config_memory_limit(config, MEMORY_LIMIT);
  /* Node.js installs handlers through the C library, so the watchdog need not search for others. */
  sfi_config_trust_signal_handlers(config);
  /* A hash's deadline cannot cover the start-up of its domain, but this does. */
  sfi_status status = sfi_config_timeout(config, time_limit);
  SFI_THEN(status, sfi_module_open(module_path, SFI_PROTECT_ALL, &self->library.module));
  SFI_THEN(status, crypt_library_attach(&self->library, self->library.module, NULL));
  self->pool = sfi_pool_new_exclusive(MOST_THREADS, config);
  sfi_config_free(config);
  if (status == SFI_OK) return self;
  describe(status, outcome);
  hasher_close(self);
  return NULL;
}

void hasher_close(hasher *self) {
  sfi_pool_free(self->pool);
  sfi_module_free(self->library.module);
  free(self);
}

void hasher_crypt(hasher *self, const char *password, const char *setting, outcome *outcome) {
  crypt_library library = self->library;
  sfi_lease *lease;
  sfi_status status = sfi_pool_get(self->pool, library.module, "", 0, &lease);
  if (status != SFI_OK) return describe(status, outcome);
  library.domain = sfi_lease_domain(lease);

  sfi_bytes hash = {0};
  status = sfi_set_deadline(library.domain, self->time_limit);
  SFI_THEN(status, crypt_hash(&library, password, setting, &hash));
  if (status == SFI_OK)
    snprintf(outcome->text, sizeof outcome->text, "%s", hash.data ? hash.data : "");
  else
    describe(status, outcome);
  free(hash.data);

  /* This takes the deadline away, and leaves nothing of this password for the next call to find. */
  status = sfi_domain_reset(library.domain);
  if (status != SFI_OK && !outcome->error_code) describe(status, outcome);
  sfi_lease_free(lease);
}
