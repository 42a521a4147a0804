/* A kernel that says less about a fault. */
#include "host.h"

#include <ucontext.h>

static struct sigaction loader_s;

static void without_error_code(int number, siginfo_t *info, void *context) {
  ((ucontext_t *)context)->uc_mcontext.gregs[REG_ERR] = 0;
  loader_s.sa_sigaction(number, info, context);
}

/* As under gVisor. */
TEST(faults_without_an_error_code) {
  int __sigaction(int, const struct sigaction *, struct sigaction *);
  const char *expected[][2] = {{"store", "wild access: write"}, {"load", "wild access: read"}, {"apply", "wild branch"}};
  for (size_t i = 0; i < COUNT(expected); i++) {
    sfi_domain *domain = new_domain(NULL);
    struct sigaction front = {.sa_sigaction = without_error_code, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    CHECK(__sigaction(SIGSEGV, &front, &loader_s) == 0);
    call(domain, "churn", 1, 0);
    uint64_t data;
    OK(sfi_variable(domain, "zeroed", &data));
    CHECK(try_call(domain, expected[i][0], i < 2 ? 16 : data, 0) == SFI_FAULT);
    CHECK(strstr(sfi_last_error(), expected[i][1]));
    CHECK(__sigaction(SIGSEGV, &loader_s, NULL) == 0);
  }
}
