#include <cassert>
#include <climits>

#include "kit_stubs.hpp"

using sfi::tainted;

#define IS(value, expected) assert((value).unsafe_unverified() == (expected))
#define THROWS(type, expression) \
  try {                          \
    (void)(expression);          \
    assert(!#expression);        \
  } catch (const type &) {       \
  }
#define SAYS(type, expression, start)                         \
  try {                                                       \
    (void)(expression);                                       \
    assert(!#expression);                                     \
  } catch (const type &failure) {                             \
    assert(std::string(failure.what()).rfind(start, 0) == 0); \
  }

#ifdef NATIVE
extern "C" double host_scale(double value, const char *) { return value * 10; }
#endif

static void taint(kit::library &kit) {
  tainted<int> five = kit.add_ten(-5);
  static_assert(std::is_same_v<decltype(five * 2L), tainted<long>> && std::is_same_v<decltype(five < 2), tainted<bool>>);
  assert((five * 2 + 1).in_range(0, 11) == 11 && five.verify([](int value) { return value == 5; }));
  IS(kit.subtract_from(five, INT_MIN + 5) - 1, INT_MAX);
  IS(-five >> 1, -3);
  tainted<short> sum = 1;
  IS((sum += five) <<= 1, 12);
  IS(kit.greeting_length(), 5u);
  IS(kit.is_odd(3), true);
  IS(kit.ask_host(), 15);
  THROWS(sfi::invalid, five.in_range(0, 4))
  THROWS(sfi::invalid, 1 / (five - 5))
  THROWS(sfi::invalid, INT_MIN % (five - 6))
  THROWS(sfi::invalid, 1 << five * 7)
  assert(kit::ANSWER == 42 && kit::GREETING == std::string("hi\n\"there\" */ \xff"));
}

static void copies(kit::library &kit) {
  std::vector<int> values{1, 2, 3};
  IS(kit.sum(values, 3), 6);
  IS(kit.total(std::array{1.5, 2.0}, 2), 3.5);
  SAYS(sfi::error, kit.sum(values, 4), "sum: values: its length is 16 bytes, and its buffer has 12")
  THROWS(sfi::error, kit.sum(values, SIZE_MAX / 4 + 2))
  tainted<std::vector<int>> changed(values);
  kit.negate(changed, 2);
  IS(changed, std::vector({-1, -2, 3}));
  tainted<std::vector<char>> text(std::vector<char>(16));
  tainted<unsigned long> size = 16;
  kit.fill(text, size);
  assert(size.in_range(0, 16) == 3 && text.unsafe_unverified().data() == std::string("abc"));
  kit.format(text, 16, "%d %.1f %s", short(-1), 2.5f, kit.copy_in(std::string("x")));
  assert(text.unsafe_unverified().data() == std::string("-1 2.5 x"));
  IS(kit.find("a-b", '-'), "-b");
  IS(kit.find(std::string("ab"), '-'), std::nullopt);
  IS(kit.shout("hey"), "HEY");
  IS(kit.released(), 1);
  IS(kit.text_length(nullptr), 99u);
  SAYS(sfi::invalid, kit.text_length(std::string("a\0b", 3)), "text_length: text: a C string")
  SAYS(sfi::error, kit.overlong(size), "overlong: its result: ")
}

static void pointers(kit::library &kit) {
  auto head = kit.list();
  auto second = kit.read(head->next());
  IS(kit.read_string(kit.read(second->name())), "second");
  IS(kit.read(second->cells().at(2)), 6);
  IS(kit.read(second->high()), -3);
  IS(kit.read(second->flag()), true);
  IS(kit.read(head->right()), 2);
  IS(kit.read(kit.primes().at(3)), 7);
  IS(kit.read_array(kit.primes().at(2) + -1L, 2), std::vector({3, 5}));
  THROWS(sfi::invalid, second->cells().at(3))
  THROWS(sfi::error, kit.read(kit.read(second->next())->class_()))
  THROWS(sfi::error, kit.read_string(kit.read(second->name()), 3))

  // A copy does not follow later changes.
  auto copy = kit.read(head);
  kit.write(head->value(), 10);
  IS(copy->value().get(), 1);

  auto made = kit.allocate<kit::node>();
  kit.write(made->next(), head);
  kit.write(made->high(), -16);
  IS(kit.walk(made), 10 + 2 - 3 - 16);
#ifndef NATIVE
  THROWS(sfi::error, kit.read(kit.wild()))
  THROWS(sfi::error, kit.endless())
#endif
}

static void callbacks(kit::library &kit) {
  IS(kit.call(kit.adder(), 20, 1), 21);
  struct stop {};
  int calls = 0;
  auto multiply = kit.callback([&](tainted<int> a, tainted<int> b) {
    if (++calls == 2) throw stop();
    return kit.add(a * b, 0);
  });
  IS(kit.apply(multiply, 6, 7), 42);
  THROWS(stop, kit.apply(multiply, 6, 7))
  THROWS(sfi::error, kit.add(1, 1))
  kit.reset();
  THROWS(sfi::invalid, kit.apply(multiply, 6, 7))

  multiply = kit.callback([](tainted<int> a, tainted<int> b) { return a * b; });
  kit.keep_operation(multiply);
  IS(kit.use_operation(), 12);
  multiply = {};
  THROWS(sfi::error, kit.use_operation())
  kit.reset();
#ifndef NATIVE
  try {
    kit.crash();
    assert(false);
  } catch (const sfi::error &crash) {
    THROWS(sfi::error, kit.add(1, 2))
    assert(std::string(crash.fault()->kind) == "abort");
  }
#endif
}

int main() {
  sfi::options options;
  options.imports = {kit::imports::host_scale([](tainted<double> value, tainted<const char *>) { return value * 10; })};
  kit::library kit("kit.sfi", options);
  taint(kit);
  copies(kit);
  pointers(kit);
  callbacks(kit);
}
