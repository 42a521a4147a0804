/* Many faults, many threads and many domains. */
#include "host.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>

static void *fault_often(void *unused) {
  static const struct {
    const char *function, *kind;
    uint64_t argument;
  } faults[] = {
      {"store", "wild access", 0},        {"load", "wild access", 0xdeadbeef},
      {"divide", "division by zero", 1},  {"illegal", "illegal instruction", 0},
      {"aborts", "abort", 0},             {"exits", "exit", 3},
      {"apply", "wild branch", 0},        {"leave_a_mess", "illegal instruction", 1},
      {"misaligned", "protection fault", 0}, {"forbidden", "forbidden instruction", 0},
  };
  sfi_domain *domain = new_domain(NULL);
  for (size_t i = 0; i < 1250; i++) {
    /* An overflow touches the whole stack, which is slow. */
    bool overflow = i % 250 == 0;
    size_t which = i % COUNT(faults);
    CHECK(try_call(domain, overflow ? "recurse" : faults[which].function, faults[which].argument, 0) == SFI_FAULT);
    CHECK(strcmp(sfi_last_fault()->kind, overflow ? "stack overflow" : faults[which].kind) == 0);
    OK(sfi_domain_reset(domain));
    CHECK(call(domain, "increment", 0, 0) == 8);
  }
  OK(sfi_domain_free(domain));
  return NULL;
}

TEST(ten_thousand_faults_on_eight_threads) { on_threads(8, fault_often, NULL); }

static atomic_long entered;

static void *contend(void *domain) {
  sfi_function increment = function("increment");
  long count = 0;
  for (int i = 1; count < 500000; i++) {
    sfi_status status = sfi_call(domain, &increment, NULL, 0, NULL);
    CHECK(status == SFI_OK || status == SFI_BUSY);
    count += status == SFI_OK;
    /* Pauses let another thread win the lock's bias, so that it can be taken away. */
    if (status == SFI_BUSY && i % 16 == 0) usleep(20);
  }
  entered += count;
  return NULL;
}

TEST(threads_that_share_a_domain_never_overlap) {
  sfi_domain *domain = new_domain(NULL);
  on_threads(3, contend, domain);
  CHECK(call(domain, "increment", 0, 0) == (uint64_t)entered + 8);
}

struct usage {
  long mappings, descriptors, address_space, resident;
};

static struct usage usage(void) {
  struct usage now = {0};
  FILE *file = fopen("/proc/self/maps", "r");
  for (int c; (c = getc(file)) != EOF;) now.mappings += c == '\n';
  file = freopen("/proc/self/statm", "r", file);
  CHECK(fscanf(file, "%ld", &now.address_space) == 1);
  /* statm's figure for this lags by a batch of pages for each processor. */
  file = freopen("/proc/self/smaps_rollup", "r", file);
  CHECK(fscanf(file, "%*[^\n] Rss: %ld", &now.resident) == 1);
  now.resident /= 4;
  fclose(file);
  DIR *directory = opendir("/proc/self/fd");
  while (readdir(directory)) now.descriptors++;
  closedir(directory);
  return now;
}

static void check_no_leak(void (*round)(void), long count) {
  /* The kernel may otherwise fill in a huge page at any time. */
  CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
  for (int i = 0; i < 100; i++) round();
  /* The first measurement brings in pages of its own code. */
  usage();
  struct usage before = usage();
  for (long i = 0; i < count; i++) round();
  struct usage after = usage();
  CHECK(after.mappings <= before.mappings && after.descriptors == before.descriptors);
  CHECK(after.address_space < before.address_space + 64 && after.resident < before.resident + 64);
}

static void create_and_drop(void) {
  sfi_config *config = sfi_config_new();
  OK(sfi_config_directory(config, ".", false));
  OK(sfi_domain_free(new_domain(config)));
}

TEST(domains_leak_nothing) { check_no_leak(create_and_drop, 100000); }

static void *one_call(void *unused) {
  sfi_domain *domain = new_domain(NULL);
  CHECK(try_call(domain, "store", 0, 0) == SFI_FAULT);
  return (void *)sfi_domain_free(domain);
}

static void one_thread(void) { on_threads(1, one_call, NULL); }

TEST(threads_leak_nothing) { check_no_leak(one_thread, 500); }

/* Makes domains until that fails, and checks that they all still work and then all go away. */
static long exhaust(void) {
  static sfi_domain *domains[1 << 16];
  long count = 0;
  OK(sfi_domain_free(new_domain(NULL)));
  struct usage before = usage();
  sfi_status status;
  while ((status = sfi_domain_new(module, NULL, &domains[count])) == SFI_OK) count++;
  CHECK(status == SFI_SYSTEM_ERROR && strstr(sfi_last_error(), "out of address space"));
  for (long i = 0; i < count; i++) {
    CHECK(call(domains[i], "increment", 0, 0) == 8);
    OK(sfi_domain_free(domains[i]));
  }
  CHECK(usage().mappings <= before.mappings + 2);
  return count;
}

TEST(six_thousand_domains_and_then_a_clear_error) { CHECK(exhaust() >= 6000); }

TEST(a_limit_on_address_space_is_a_clear_error) {
  setrlimit(RLIMIT_AS, &(struct rlimit){100ul << 30, 100ul << 30});
  CHECK(exhaust() >= 10);
}
