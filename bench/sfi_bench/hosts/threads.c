// A call into a domain with threads. That module comes first, ahead of the usual arguments.
#include <stdbool.h>

#include "places.h"

static void time_calls(const char *name, const char *path, const sfi_config *config, bool has_company) {
    start_domain(path, config);
    // To the loader, a live view is as good as a second thread inside.
    uint64_t address;
    sfi_pinned *view = NULL;
    void *bytes;
    MUST(sfi_allocate(domain, 1, &address));
    if (has_company) MUST(sfi_pin(domain, address, 1, &view, &bytes));
    sfi_function function = find("empty");
    for (int repeat = 0; repeat < REPEATS; repeat++)
        REPEAT(name, CALLS / 10, MUST(sfi_call(domain, &function, NULL, 0, NULL)));
    sfi_unpin(view);
    MUST(sfi_domain_free(domain));
}

int main(int argc, char **argv) {
    sfi_config *config = sfi_config_new();
    time_calls("c threaded call", argv[1], config, false);
    time_calls("c contended call", argv[1], config, true);
    sfi_config_trust_signal_handlers(config);
    time_calls("c trusting call", argv[1], config, true);
}
