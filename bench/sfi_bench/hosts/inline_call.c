// A call from C with SFI_INLINE_CALL.
#define SFI_INLINE_CALL
#include "places.h"

int main(int argc, char **argv) {
    start_domain(argv[1], NULL);
    sfi_domain *here = domain;
    sfi_function function = find("empty");
    for (int repeat = 0; repeat < REPEATS; repeat++) REPEAT("c inline call", CALLS, MUST(sfi_call(here, &function, NULL, 0, NULL)));
}
