// Several domains from C. It is run as `pair_host STORE NEWER SHOP`.
#include <errno.h>
#include <stdio.h>

#include "shop_stubs.h"
#include "store_stubs.h"

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, sfi_last_error()), exit(1)))
#define OK(call) CHECK((call) == SFI_OK)

static store_library store, newer;
static shop_library shop;
static sfi_module *module;
static sfi_config *config;
static long result;

static void rebind(const char *name, sfi_target *target) {
  OK(sfi_rebind(shop.domain, name, target));
  sfi_target_free(target);
}

static sfi_status subtract(sfi_domain *domain, void *data, const sfi_arguments *given, uint64_t stack, sfi_results *results) {
  (void)data, (void)stack;
  results->integer[0] = given->integer[0] - given->integer[1];
  return domain == shop.domain ? SFI_OK : SFI_INVALID;
}

static void table(void) {
  int line;
  OK(shop_check_all(&shop, &line));
  CHECK(line == 0 && shop_ask_extra(&shop, 1, &result) == SFI_OK && result == 7);

  sfi_target *target = sfi_target_new(subtract, NULL);
  OK(sfi_target_with_constant(target, 50));
  rebind("extra", target);
  CHECK(shop_ask_extra(&shop, 8, &result) == SFI_OK && result == 42);

  store_account_ptr account;
  OK(store_open_account(&store, 100, &account));
  OK(store_library_link(&store, "deposit", &target));
  OK(sfi_target_with_constant(target, account.address));
  rebind("extra", target);
  CHECK(shop_ask_extra(&shop, 5, &result) == SFI_OK && result == 105);

  sfi_function version;
  uint64_t pointer;
  OK(sfi_module_function(newer.module, "version", &version));
  OK(sfi_target_link(newer.domain, &version, &(sfi_signature){.integer_results = {8}}, &target));
  OK(sfi_add_target(shop.domain, target, &pointer));
  CHECK(shop_call_pointer(&shop, (shop_call_pointer_function_ptr){pointer}, 0, &result) == SFI_OK && result == 2);
  CHECK(sfi_rebind(shop.domain, "absent", target) == SFI_NOT_FOUND);
  rebind("version", target);
  CHECK(shop_ask_version(&shop, &result) == SFI_OK && result == 2);
  CHECK(store_library_link(&store, "print", &target) == SFI_INVALID && strstr(sfi_last_error(), "variadic"));
}

static sfi_status count(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  (void)domain, (void)crossing;
  return ++*(int *)data, SFI_OK;
}

static sfi_status double_it(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  (void)data;
  CHECK(domain == shop.domain && crossing->kind == SFI_IMPORTS && !strcmp(crossing->name, "extra"));
  OK(shop_ask_version(&shop, &result));
  crossing->arguments.integer[0] *= 2;
  sfi_status status = sfi_crossing_proceed(crossing);
  crossing->results.integer[0] += 1000;
  return status;
}

static sfi_status deny(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  (void)domain;
  if (data) return sfi_crossing_redirect(crossing, data);
  OK(sfi_crossing_refuse(crossing, EPERM));
  CHECK(strstr(sfi_crossing_trace(crossing), "getpid"));
  return SFI_OK;
}

static sfi_status pass_on(sfi_domain *domain, void *data, sfi_crossing *crossing) {
  (void)domain, (void)data;
  return sfi_crossing_proceed(crossing);
}

static void wrappers(void) {
  static int calls;
  sfi_wrapper *doubler, *denier;
  OK(sfi_wrap(shop.domain, SFI_IMPORTS, "extra", double_it, NULL, &doubler));
  OK(sfi_wrap(shop.domain, SFI_ALL, NULL, count, &calls, NULL));
  CHECK(shop_ask_extra(&shop, 5, &result) == SFI_OK && result == 1115 && calls == 2);
  OK(sfi_unwrap(shop.domain, doubler));
  CHECK(sfi_unwrap(shop.domain, doubler) == SFI_INVALID);
  CHECK(shop_ask_extra(&shop, 5, &result) == SFI_OK && result == 120 && calls == 3);

  OK(sfi_wrap(shop.domain, SFI_SYSCALLS, "getpid", deny, NULL, &denier));
  CHECK(shop_process_id(&shop, &result) == SFI_OK && result == -EPERM);
  sfi_target *nine = sfi_target_constant(9);
  OK(sfi_wrap(shop.domain, SFI_SYSCALLS, "getpid", deny, nine, NULL));
  CHECK(shop_process_id(&shop, &result) == SFI_OK && result == 9);
  CHECK(sfi_wrap(shop.domain, SFI_SYSCALLS, "getpud", deny, NULL, NULL) == SFI_INVALID);
  OK(sfi_wrap(shop.domain, SFI_IMPORTS, "crash", pass_on, NULL, NULL));
  sfi_wrapper_free(doubler), sfi_wrapper_free(denier);
}

static sfi_status peek(sfi_domain *domain, void *data, uint64_t address) {
  CHECK(domain == shop.domain);
  return shop_peek(&shop, (shop_long_ptr){*(uint64_t *)data = address}, &result);
}

static void regions(void) {
  sfi_region *region;
  uint64_t address;
  size_t index;
  void *view;
  long head, value = 0;
  OK(sfi_region_new(8192, &region));
  OK(sfi_share(shop.domain, region, true, &address));
  OK(sfi_share(store.domain, region, false, NULL));
  CHECK((uint32_t)address == sfi_region_offset(region) && sfi_region_size(region) == 8192);
  OK(shop_build_list(&shop, (shop_void_ptr){address}, 100, &head));
  OK(sfi_region_locate(region, head, 16, &index));
  CHECK(sfi_region_locate(region, head, 8192, &index) == SFI_BAD_RANGE);
  CHECK(sfi_region_read(region, index + 8, &value, 8) == SFI_OK && value == 100);
  view = sfi_region_view(region);
  ((long *)view)[1] = 11;
  CHECK(shop_walk_there(&shop, head, &result) == SFI_OK && result == 5060 && ((const long *)sfi_region_view(region))[1] == 11);

  OK(sfi_unshare(shop.domain, region));
  OK(sfi_region_write(region, 4096, &value, 8));
  CHECK(sfi_lend(shop.domain, region, 4096, 4096, false, peek, &address) == SFI_OK && result == 100);
  CHECK(peek(shop.domain, &address, address) == SFI_FAULT);
  OK(sfi_domain_reset(shop.domain));
  sfi_region_free(region);
}

static void faults(void) {
  CHECK(shop_misuse(&shop, 4, &result) == SFI_INVALID && strstr(sfi_last_error(), "client could not call"));
  CHECK(sfi_needs_reset(shop.domain) && !sfi_needs_reset(store.domain));
  OK(sfi_domain_reset(shop.domain));
  CHECK(shop_misuse(&shop, 9, &result) == SFI_FAULT && strstr(sfi_last_fault()->domain, "store.sfi"));
  OK(sfi_domain_reset(store.domain));
}

static void pools(void) {
  int calls = 0;
  OK(sfi_config_wrap(config, SFI_IMPORTS, "extra", count, &calls));
  sfi_pool *pool = sfi_pool_new(1, config);
  sfi_lease *lease, *other;
  shop_library tenant;
  long token;
  OK(sfi_pool_get(pool, module, "a", 1, &lease));
  OK(shop_library_attach(&tenant, module, sfi_lease_domain(lease)));
  OK(shop_new_account(&tenant, 1, &token));
  CHECK(sfi_pool_get(pool, module, "b", 1, &other) == SFI_POOL_FULL && !sfi_pool_evict(pool, module, "a", 1));
  sfi_lease_free(lease);
  OK(sfi_pool_get(pool, module, "a", 1, &lease));
  CHECK(shop_pay(&tenant, token, 1, &result) == SFI_OK && result == 2);
  sfi_lease_free(lease);
  OK(sfi_pool_get(pool, module, "b", 1, &lease));
  CHECK(sfi_lease_domain(lease) == tenant.domain && shop_ask_extra(&tenant, 0, &result) == SFI_OK && calls == 1);
  CHECK(shop_pay(&tenant, token, 1, &result) == SFI_INVALID);
  sfi_lease_free(lease);
  CHECK(sfi_pool_len(pool) == 1 && sfi_pool_evict(pool, module, "b", 1) && sfi_pool_len(pool) == 0);
  sfi_pool_free(pool);
}

int main(int argc, char **argv) {
  CHECK(argc == 4);
  static char bytes[1 << 22];
  size_t size = fread(bytes, 1, sizeof bytes, fopen(argv[2], "rb"));
  OK(store_library_open(&store, argv[1], NULL));
  OK(store_library_from_bytes(&newer, bytes, size, NULL));
  OK(sfi_module_open(argv[3], SFI_PROTECT_ALL, &module));
  sfi_target *seven = sfi_target_constant(7);
  sfi_config_name(config = sfi_config_new(), "client");
  sfi_config_bind(config, "extra", seven);
  sfi_target_free(seven);
  OK(store_library_link_all(&store, module, config));
  sfi_domain *domain;
  OK(sfi_domain_new(module, config, &domain));
  OK(shop_library_attach(&shop, module, domain));
  table(), wrappers(), regions(), faults(), pools();

  OK(sfi_domain_reset(shop.domain));
  OK(store_library_close(&newer));
  CHECK(shop_ask_version(&shop, &result) == SFI_INVALID && strstr(sfi_last_error(), "closed"));
  CHECK(!strcmp(sfi_status_name(SFI_TOO_MANY_THREADS), "SFI_TOO_MANY_THREADS"));
  puts("done");
}
