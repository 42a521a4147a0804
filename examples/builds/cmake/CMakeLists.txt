# cmake -B build && cmake --build build && build/host aaaaaaaaaaaaaaaaaaaa
cmake_minimum_required(VERSION 3.21)
project(squeeze C CXX)

find_package(sfi REQUIRED)

add_library(squeeze STATIC squeeze.c)
target_link_libraries(squeeze PRIVATE z)

# The library and all that it links go into a module, and the module goes into the host.
sfi_add_sandbox(squeeze_sandbox LIBRARIES squeeze HEADERS squeeze.h LANGUAGE CXX EMBED)

add_executable(host host.cc)
target_link_libraries(host PRIVATE squeeze_sandbox)
