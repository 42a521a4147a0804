// Several domains from C++. It is run as `pair_host STORE NEWER SHOP`.
#include <cerrno>
#include <fstream>
#include <iostream>
#include <map>

#include "shop_stubs.hpp"
#include "store_stubs.hpp"

#define CHECK(condition) ((condition) ? (void)0 : (std::cerr << "line " << __LINE__ << "\n", exit(1)))
#define IS(value, expected) CHECK((value).unsafe_unverified() == (expected))
#define THROWS(type, text, ...)                   \
  try {                                           \
    (void)(__VA_ARGS__), CHECK(false);            \
  } catch (const type &thrown) {                  \
    CHECK(strstr(thrown.what(), text) != nullptr); \
  }

int main(int, char **argv) {
  std::ifstream file(argv[2], std::ios::binary);
  std::vector<unsigned char> bytes{std::istreambuf_iterator<char>(file), {}};
  store::library server(argv[1]), newer(bytes.data(), bytes.size());
  sfi::module module(argv[3]);
  sfi::options options;
  options.links = {server.link_all(), sfi::target::constant(7).as("extra")};
  shop::library client(module, options);
  IS(client.check_all(), 0);
  IS(client.ask_extra(1), 7);

  client.rebind("version", newer.link("version"));
  IS(client.ask_version(), 2);
  client.rebind(shop::imports::extra([](sfi::tainted<long> value) { return value + 1; }));
  IS(client.ask_extra(1), 2);
  client.rebind("extra", server.link("deposit").with_constant(server.open_account(100)));
  IS(client.ask_extra(5), 105);
  THROWS(sfi::error, "variadic", server.link("print"));

  // What was replaced or unwrapped is destroyed.
  auto census = std::make_shared<long>(7);
  for (int round = 0; round < 10; round++) {
    newer.unwrap(newer.wrap([census](sfi::crossing &) {}));
    client.rebind(shop::imports::extra([census](sfi::tainted<long>) { return sfi::tainted<long>(*census); }));
    IS(client.ask_extra(1), 7);
    CHECK(census.use_count() == 2);
  }
  client.rebind("extra", server.link("deposit").with_constant(server.open_account(105)));
  CHECK(census.use_count() == 1);

  std::map<std::string, int> counts;
  auto doubler = client.wrap([](sfi::crossing &call) {
    call.set_argument(0, call.argument(0) * 2);
    call.answer(call.proceed() + 1000);
  }, SFI_IMPORTS, "extra");
  client.wrap([&](sfi::crossing &call) { counts[std::string(call.name())]++; });
  IS(client.ask_extra(5), 1115);
  client.unwrap(doubler);
  IS(client.ask_extra(5), 120);
  IS(client.process_id(), 2);
  CHECK(counts["extra"] == 2 && counts["getpid"] == 1);
  client.wrap([](sfi::crossing &call) { call.refuse(EPERM); }, SFI_SYSCALLS, "getpid");
  IS(client.process_id(), -EPERM);
  client.wrap([&](sfi::crossing &call) { call.redirect(server.link("version")); }, SFI_IMPORTS, "version");
  IS(client.ask_version(), 1);
  client.wrap([](sfi::crossing &) { throw std::domain_error("no"); }, SFI_IMPORTS, "extra");
  THROWS(std::domain_error, "no", client.ask_extra(0));
  client.reset();

  sfi::region region(8192);
  server.share(region, false);
  auto head = client.build_list(client.share(region, true), 100);
  region.write(8, std::vector<long>{11});
  IS(client.walk_there(head), 5060);
  IS(server.walk(region.pointer<store::item>(16)), 13);
  CHECK(region.read(24, 1).unsafe_unverified()[0] == 2);
  CHECK(region.locate(region.pointer<long>(16)) == 16);
  THROWS(sfi::error, "shared", region.locate(region.pointer<long>(16), 1023));
  region.view()[24] = 3;
  IS(client.walk_there(head), 5061);
  IS(client.call_pointer(client.add_callback<long(long)>(newer.link("version")), 0), 2);
  client.unshare(region);
  client.lend<long>(region, 0, 4096, false, [&](sfi::tainted<long *> lent) { IS(client.peek(lent + 1), 11); });
  THROWS(sfi::error, "wild access", client.peek(region.pointer<long>()));
  client.reset();

  // A callee's fault comes through a wrapper as it is.
  client.wrap([](sfi::crossing &call) { call.proceed(); }, SFI_IMPORTS, "crash");
  THROWS(sfi::error, "store.sfi: abort", client.misuse(9));
  server.reset();

  sfi::pool pool(1);
  sfi::module stores(argv[1]);
  sfi::tainted<store::account *> account;
  {
    store::library tenant(pool, stores, "a");
    account = tenant.open_account(40);
    THROWS(sfi::error, "in use", store::library(pool, stores, "b"));
  }
  IS(store::library(pool, stores, "a").deposit(account, 2), 42);
  IS(store::library(pool, stores, "b").version(), 1);
  CHECK(pool.size() == 1 && !pool.evict(stores, "a") && pool.evict(stores, "b"));
  sfi::pool exclusive = sfi::pool::exclusive(2);
  store::library first(exclusive, stores, "a"), second(exclusive, stores, "a");
  CHECK(first.domain() != second.domain() && exclusive.size() == 2);
  std::cout << "done\n";
}
