// Forks while other threads make callbacks. Each child uses the library, and destroys it.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "kit_stubs.hpp"

static void use(kit::library &library) {
  try {
    auto first = library.callback([](sfi::tainted<int> a, sfi::tainted<int>) { return a; });
    library.apply(first, 1, 2);
  } catch (const sfi::error &error) {
    if (error.status != SFI_BUSY) throw;
  }
}

int main() {
  sfi::options options;
  options.links = {sfi::target::constant(1).as("host_scale")};
  auto library = std::make_unique<kit::library>("kit.sfi", options);
  std::atomic<bool> is_done{false};
  std::thread other([&] {
    while (!is_done) use(*library);
  });
  int status = 0;
  for (int child = 0; child < 300 && status == 0; child++) {
    if (fork() == 0) {
      alarm(60);
      use(*library);
      library.reset();
      _exit(0);
    }
    wait(&status);
  }
  is_done = true;
  other.join();
  return status != 0;
}
