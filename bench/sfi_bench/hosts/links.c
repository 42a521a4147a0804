// Calls from one domain to another. The loop is in the calling domain.
#include "guest_stubs.h"
#include "host.h"

static guest_library client, server;

static uint64_t entry_for(sfi_target *target) {
    uint64_t pointer;
    MUST(sfi_add_target(client.domain, target, &pointer));
    sfi_target_free(target);
    return pointer;
}

static sfi_target *link_to(const char *name) {
    sfi_target *target;
    MUST(guest_library_link(&server, name, &target));
    return target;
}

static sfi_status count(sfi_domain *domain, void *calls, sfi_crossing *crossing) { return ++*(long *)calls, SFI_OK; }

enum { CROSSINGS = CALLS / 10 };

#define CALL_BACK(name, pointer) TIME(name, CROSSINGS, MUST(guest_call_back(&client, (guest_call_back_function_ptr){pointer}, CROSSINGS)))

int main(int argc, char **argv) {
    MUST(guest_library_open(&client, argv[1], NULL));
    MUST(guest_library_open(&server, argv[1], NULL));
    sfi_target *hiding = link_to("identity");
    MUST(sfi_target_with_constant(hiding, 1));
    uint64_t link = entry_for(link_to("empty")), hidden = entry_for(hiding), constant = entry_for(sfi_target_constant(0));
    guest_call_stamp_function_ptr stamp = {entry_for(link_to("stamp"))};
    long size = BUFFER_SIZE * atoi(argv[2]), calls = 0;
    guest_uchar_ptr bytes;
    MUST(guest_uchar_ptr_new(&client, size, &bytes));

    for (int repeat = 0; repeat < REPEATS; repeat++) {
        CALL_BACK("link", link);
        CALL_BACK("link with a constant", hidden);
        CALL_BACK("constant", constant);
        TIME("link buffer", COPIES, MUST(guest_call_stamp(&client, stamp, bytes, size, COPIES)));
        sfi_wrapper *counter;
        MUST(sfi_wrap(client.domain, SFI_CALLBACKS, NULL, count, &calls, &counter));
        CALL_BACK("wrapped link", link);
        MUST(sfi_unwrap(client.domain, counter));
        sfi_wrapper_free(counter);
    }
    CHECK(calls == REPEATS * CROSSINGS);
}
