// Written for the first release's stubs. It is run as `host MODULE`.
#include <iostream>

#include "tiny_stubs.hpp"

int main(int, char **words) {
  tiny::library tiny(words[1]);
  sfi::tainted<tiny::box> box{};
  box->width().set(6);
  box->height().set(7);
  auto twice = tiny.callback([](sfi::tainted<long> value) { return 2 * value.unsafe_unverified(); });
  sfi::tainted<std::vector<unsigned char>> filled(std::vector<unsigned char>(3));
  tiny.fill(filled, 3);
  auto bytes = filled.unsafe_unverified();
  std::cout << tiny.area(box).unsafe_unverified() << ' ' << tiny.apply(twice, 4).unsafe_unverified() << ' '
            << tiny.total(std::vector<int>{1, 2, 3}, 3).unsafe_unverified() << ' '
            << std::string(bytes.begin(), bytes.end()) << ' ' << *tiny.name().unsafe_unverified() << '\n';
}
