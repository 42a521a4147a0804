/* This goes into the domain with libcrypt, and holds its 32 KiB of working memory. */
#include "glue.h"

#include <crypt.h>
#include <string.h>

static struct crypt_data scratch;

/* A reset copies back the pages that start-up filled, and frees those that it left as zeros. Faulting these in again for
 * each password would take much longer than the copy. */
__attribute__((constructor)) static void fill_scratch(void) { memset(&scratch, 1, sizeof scratch); }

const char *hash(const char *password, const char *setting) {
  return crypt_rn(password, setting, memset(&scratch, 0, sizeof scratch), sizeof scratch);
}
