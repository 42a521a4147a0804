/* Written by sfi-embed. Link with NAME_module.o. */
#ifndef SFI_EMBEDDED_NAME
#define SFI_EMBEDDED_NAME

#include <sfi.h>

#ifdef __cplusplus
extern "C" {
#endif

extern const unsigned char NAME_module_bytes[];
extern const size_t NAME_module_size;

/* As sfi_module_open: the bytes are verified each time. */
static inline sfi_status NAME_module_open(sfi_protect weakest, sfi_module **result) {
  return sfi_module_from_bytes("NAME.sfi", NAME_module_bytes, NAME_module_size, weakest, result);
}

#ifdef __cplusplus
}
#endif

#endif
