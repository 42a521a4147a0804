/* Goes ahead of a host's source, so that its tests take the inline sfi_call's quick way. */
#define _GNU_SOURCE
#define SFI_INLINE_CALL
#include <sfi.h>

/* That way is open only to a thread that has entered the domain many times in a row. */
static inline sfi_status new_and_biased(const sfi_module *module, const sfi_config *config, sfi_domain **domain) {
  sfi_status status = sfi_domain_new(module, config, domain);
  for (int count = 0; status == SFI_OK && count < 300; count++) sfi_needs_reset(*domain);
  return status;
}
#define sfi_domain_new new_and_biased
