// A call into a domain with threads. That module comes first, ahead of the usual arguments.
#include "places.h"

int main(int argc, char **argv) {
    start_domain(argv[1], NULL);
    sfi_function function = find("empty");
    for (int repeat = 0; repeat < REPEATS; repeat++)
        REPEAT("c threaded call", CALLS / 10, MUST(sfi_call(domain, &function, NULL, 0, NULL)));
}
