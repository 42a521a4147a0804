// Many threads in one domain, from C++. It is run as `crew_host MODULE`.
#include <iostream>
#include <thread>

#include "crew_stubs.hpp"

#define CHECK(condition) ((condition) ? (void)0 : (std::cerr << "line " << __LINE__ << "\n", exit(1)))
#define IS(value, expected) CHECK((value).unsafe_unverified() == (expected))

int main(int, char **argv) {
  crew::library crew(argv[1]);
  std::vector<std::thread> threads;
  for (int number = 0; number < 4; number++)
    threads.emplace_back([&, number] {
      IS(crew.meet(4), 4);
      for (int round = 1; round <= 500; round++) {
        auto job = crew.callback([=](sfi::tainted<long> value) { return value + number; });
        IS(crew.apply(job, round), round + number);
        IS(crew.sum(std::vector{round, number}, 2), round + number);
        IS(crew.my_calls(), round);
      }
    });
  for (auto &each : threads) each.join();

  auto failing = crew.callback([](sfi::tainted<long>) -> long { throw std::domain_error("on a worker"); });
  try {
    (void)crew.on_workers(failing, 3), CHECK(false);
  } catch (const std::domain_error &) {
    crew.reset();
  }
  for (int round = 0; round < 2000; round++) {
    std::string text = *crew.shifting_text().unsafe_unverified();
    CHECK(text == std::string(text.size(), 'x') && (text.size() == 1 || text.size() == 2000));
  }
  // The library goes on calling this after its handle is gone, and then as it is destroyed.
  crew.pester(crew.callback([](sfi::tainted<long> value) { return value; }).pointer());
  std::cout << "done\n";
}
