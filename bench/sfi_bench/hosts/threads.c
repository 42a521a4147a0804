// A call into a domain with threads. That module comes first, ahead of the usual arguments.
#include "places.h"

static void time_calls(const char *name, const char *path, const sfi_config *config) {
    start_domain(path, config);
    sfi_function function = find("empty");
    for (int repeat = 0; repeat < REPEATS; repeat++)
        REPEAT(name, CALLS / 10, MUST(sfi_call(domain, &function, NULL, 0, NULL)));
    MUST(sfi_domain_free(domain));
}

int main(int argc, char **argv) {
    sfi_config *config = sfi_config_new();
    time_calls("c threaded call", argv[1], config);
    sfi_config_trust_signal_handlers(config);
    time_calls("c trusting call", argv[1], config);
}
