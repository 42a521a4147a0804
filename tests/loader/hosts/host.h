/* Shared by the C hosts. Each is run as `host MODULE TEST`, and exits 0 if the test passes. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sfi.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                   \
  ((condition) ? (void)0                                                                   \
               : (fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, \
                          sfi_last_error()),                                               \
                  _exit(1)))
#define OK(status) CHECK((status) == SFI_OK)
/* A time limit is elapsed time, so a machine that stalls can use it up on work that takes none. */
#define IN_TIME(work)                                                        \
  for (sfi_status tries = 0, status_; (status_ = (work)) != SFI_OK; tries++) \
  CHECK(status_ == SFI_TIMEOUT && tries < 10)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static const char *module_path;
static sfi_module *module;

static inline sfi_function function(const char *name) {
  sfi_function found;
  OK(sfi_module_function(module, name, &found));
  return found;
}

/* Takes the configuration, which may be null. */
static inline sfi_domain *new_domain(sfi_config *config) {
  sfi_domain *domain;
  IN_TIME(sfi_domain_new(module, config, &domain));
  sfi_config_free(config);
  return domain;
}

static inline sfi_config *with_timeout(double seconds) {
  sfi_config *config = sfi_config_new();
  OK(sfi_config_timeout(config, seconds));
  return config;
}

/* A domain that may write the working directory, and the address of a name in it. */
static inline sfi_domain *domain_with_file(const char *name, uint64_t *address) {
  sfi_config *config = sfi_config_new();
  OK(sfi_config_directory(config, ".", true));
  sfi_domain *domain = new_domain(config);
  OK(sfi_allocate(domain, strlen(name) + 1, address));
  OK(sfi_write(domain, *address, name, strlen(name) + 1));
  return domain;
}

static inline sfi_status try_call(sfi_domain *domain, const char *name, uint64_t a, uint64_t b) {
  sfi_function found = function(name);
  return sfi_call(domain, &found, (uint64_t[]){a, b}, 2, NULL);
}

static inline uint64_t call(sfi_domain *domain, const char *name, uint64_t a, uint64_t b) {
  sfi_function found = function(name);
  uint64_t result;
  OK(sfi_call(domain, &found, (uint64_t[]){a, b}, 2, &result));
  return result;
}

static inline uint64_t callback(sfi_domain *domain, sfi_host_function function, void *data) {
  uint64_t pointer;
  OK(sfi_add_callback(domain, function, data, &pointer));
  return pointer;
}

#define HOST_FUNCTION(name)                                                                     \
  static sfi_status name(sfi_domain *domain, void *data, const sfi_arguments *arguments, uint64_t stack, \
                         sfi_results *results)

static inline void on_threads(int count, void *(*body)(void *), void *argument) {
  pthread_t threads[count];
  for (int i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, body, argument) == 0);
  for (int i = 0; i < count; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

struct test {
  const char *name;
  void (*run)(void);
};

/* test_c_hosts.py finds the tests by this macro. */
#define TEST(name)                                                                            \
  static void name(void);                                                                     \
  __attribute__((used, section("tests"))) static struct test test_##name = {#name, name}; \
  static void name(void)

int main(int argc, char **argv) {
  extern struct test __start_tests[], __stop_tests[];
  OK(sfi_module_open(module_path = argv[1], SFI_PROTECT_ALL, &module));
  for (struct test *test = __start_tests; test < __stop_tests; test++)
    if (strcmp(test->name, argv[2]) == 0) return test->run(), 0;
  return 2;
}
