#include <iostream>

#include "squeeze_module.h"
#include "squeeze_stubs.hpp"

int main(int count, char **words) try {
  squeeze::library library(squeeze_module_bytes, squeeze_module_size);
  for (int index = 1; index < count; index++) {
    const char *text = words[index];
    std::cout << library.squeeze_size(text).check([](std::size_t size) { return size > 0; }) << " bytes\n";
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
