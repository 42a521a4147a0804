/* Threads that share a module and a pool, and have no race of their own, for ThreadSanitizer. */
#include <pthread.h>
#include <sfi.h>
#include <stdio.h>
#include <stdlib.h>

#define OK(status) ((status) ? (fprintf(stderr, "%s\n", sfi_last_error()), exit(1)) : (void)0)
#define THREADS 3

static sfi_module *module;
static sfi_pool *pool;

static void use(sfi_domain *domain) {
  sfi_function add;
  uint64_t block;
  OK(sfi_module_function(module, "add", &add));
  OK(sfi_call(domain, &add, (uint64_t[]){1, 2}, 2, NULL));
  OK(sfi_allocate_copy(domain, "some text", 10, &block));
}

static void *work(void *number) {
  for (long round = 0; round < 100; round++) {
    sfi_domain *domain;
    OK(sfi_domain_new(module, NULL, &domain));
    use(domain);
    OK(sfi_domain_free(domain));

    sfi_lease *lease;
    long origin[] = {(long)number, round};
    OK(sfi_pool_get(pool, module, origin, sizeof origin, &lease));
    use(sfi_lease_domain(lease));
    sfi_lease_free(lease);
  }
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t threads[THREADS];
  OK(sfi_module_open(arguments[count - 1], SFI_PROTECT_ALL, &module));
  pool = sfi_pool_new(THREADS, NULL);
  for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void *)i);
  for (long i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  sfi_pool_free(pool);
  sfi_module_free(module);
}
