// Usage: customer CASE
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>

extern "C" {
#include "shop.h"
int old_edition(void);
}
__asm__(".symver old_edition, shop_edition@SHOP_1");

static int discount(void *by, const char *name, int price) { return printf("%s %d\n", name, price), price - *(int *)by; }
static int nest(void *other, const char *name, int price) { return basket_add((basket *)other, name, shop_price(price)); }
static int refuse(void *, const char *name, int price) { return price > 5 ? throw std::runtime_error(name) : price; }

static ucontext_t contexts[3];
static int take_turns(void *own, const char *name, int price) {
  long index = (ucontext_t *)own - contexts;
  return swapcontext(&contexts[index], &contexts[1 - index]), printf("%s\n", name), price;
}
static void shop_in_turn(int index) {
  basket *own = basket_new();
  basket_watch(own, take_turns, &contexts[index]);
  for (int i = 0; i < 3; i++) printf("%d\n", basket_add(own, index ? "second" : "first", index + 1));
}

static sigjmp_buf recovery;

int main(int, char **words) {
  std::string asked = words[1];
  basket *first = basket_new(), *second = basket_new();
  int one = 1, two = 2;
  if (asked == "values") {
    auto swapped = shop_swap({1.5, 2.5}, 2);
    auto counted = shop_count(1, 2, 3, 4, 5, 6, 7, 8);
    printf("%g %g %ld %ld %ld %d %d\n", swapped.a, swapped.b, counted.values[0], counted.values[3], counted.values[4], shop_primes[3], shop_edition());
    errno = EDOM, shop_fail(), shop_price(1), printf("%m\n");
  } else if (asked == "state") {
    shop_set_rate(3), shop_set_error(5);
    std::thread([] { printf("%d %d\n", shop_price(2), shop_error()), shop_set_error(6); }).join();
    fflush(stdout);
    if (!fork()) exit(printf("%d %d\n", shop_price(3), shop_error()) < 0);
    wait(nullptr);
  } else if (asked == "callbacks") {
    basket_watch(first, discount, &one), basket_watch(first, discount, &two), basket_watch(first, nest, second);
    basket_watch(second, discount, &two);
    printf("%d\n", basket_add(first, "tea", 20));
    printf("%d\n", basket_add_later(first, "jam", 30));
    char *receipt = basket_receipt(first);
    puts(receipt), free(receipt);
  } else if (asked == "kept result") {
    const int *totals[] = {basket_total(first), basket_total(second)};
    for (auto *each : {first, second, first}) basket_add(each, "", 3), printf("%d %d\n", *totals[0], *totals[1]);
  } else if (asked == "exceptions") {
    basket_watch(first, refuse, nullptr);
    for (int i = 0; i < 5000; i++) try {
        basket_add(first, "dear", i % 10);
      } catch (const std::runtime_error &error) {
        two += error.what()[0];
      }
    printf("%d %d\n", two, basket_add(first, "", 0));
  } else if (asked == "coroutines") {
    static char stacks[2][1 << 18];
    for (int i : {0, 1}) {
      getcontext(&contexts[i]), contexts[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, contexts[i].uc_link = &contexts[2];
      makecontext(&contexts[i], (void (*)())shop_in_turn, 1, i);
    }
    swapcontext(&contexts[2], &contexts[0]);
  } else if (asked == "faults") {
    printf("%lx\n", adler32(1, (const Bytef *)"abc", 3));
    signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
    if (!sigsetjmp(recovery, 1)) *(volatile int *)8 = 0;
    printf("%d ", shop_price(2));
    printf("%d ", shop_crash());
    printf("%d ", shop_price(2));
    printf("%lx\n", adler32(1, (const Bytef *)"abc", 3));
  } else if (asked == "files") {
    printf("%ld\n", shop_load(words[2], words[3]));
  } else if (asked == "greet") {
    printf("first "), shop_greet();
  } else if (asked == "sum") {
    printf("%ld\n", shop_sum(shop_primes, 4));
  } else if (asked == "old") {
    old_edition();
  }
  basket_free(first), basket_free(second);
}
