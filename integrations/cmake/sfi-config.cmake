# The loader as sfi::sfi and sfi::static, and sfi_add_sandbox(). The manual is docs/builds.md.

if(CMAKE_VERSION VERSION_LESS 3.21)
  set(sfi_FOUND FALSE)
  set(sfi_NOT_FOUND_MESSAGE "sfi needs CMake 3.21 or later")
  return()
endif()
cmake_policy(VERSION 3.21...3.31)

get_filename_component(SFI_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(SFI_PREFIX "${SFI_PREFIX}" CACHE INTERNAL "")

if(NOT TARGET sfi::sfi)
  add_library(sfi::sfi SHARED IMPORTED)
  set_target_properties(sfi::sfi PROPERTIES
    IMPORTED_LOCATION "${SFI_PREFIX}/lib/libsfi.so.0"
    IMPORTED_SONAME libsfi.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${SFI_PREFIX}/include")
  add_library(sfi::static STATIC IMPORTED)
  set_target_properties(sfi::static PROPERTIES
    IMPORTED_LOCATION "${SFI_PREFIX}/lib/libsfi.a"
    INTERFACE_INCLUDE_DIRECTORIES "${SFI_PREFIX}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()

# A module is an executable whose linker language is SFI, so CMake itself works out all that the library depends on.
# These are in the cache because a target may be made in any directory.
set(CMAKE_SFI_LINK_EXECUTABLE
  "\"${SFI_PREFIX}/bin/sfi-link\" -o <TARGET> <LINK_FLAGS> <OBJECTS> <LINK_LIBRARIES>" CACHE INTERNAL "")
set(CMAKE_SFI_LINKER_WRAPPER_FLAG "-Wl," CACHE INTERNAL "")
set(CMAKE_SFI_LINKER_WRAPPER_FLAG_SEP "," CACHE INTERNAL "")

function(sfi_add_sandbox target)
  cmake_parse_arguments(PARSE_ARGV 1 arg
    "EMBED;GLUE;INSTRUMENT;STATIC_LOADER;THREADS"
    "NAME;LANGUAGE;MARSHALLING;MODE;PROTECT"
    "LIBRARIES;HEADERS;EXPORTS;IMPORTS;PROFILE;LINK_OPTIONS;STUB_OPTIONS")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR
      "sfi_add_sandbox(${target}): cannot make sense of ${arg_UNPARSED_ARGUMENTS} ${arg_KEYWORDS_MISSING_VALUES}")
  endif()
  if(NOT DEFINED arg_LIBRARIES)
    message(FATAL_ERROR "sfi_add_sandbox(${target}): LIBRARIES must name what to sandbox")
  endif()
  if(arg_GLUE AND (DEFINED arg_EXPORTS OR NOT DEFINED arg_HEADERS OR NOT CMAKE_C_COMPILER_LOADED))
    message(FATAL_ERROR "sfi_add_sandbox(${target}): GLUE needs HEADERS and the C language, and excludes EXPORTS")
  endif()
  if(NOT DEFINED arg_NAME)
    list(GET arg_LIBRARIES 0 first)
    string(REGEX REPLACE ".*::" "" first "${first}")
    string(MAKE_C_IDENTIFIER "${first}" arg_NAME)
  endif()
  if(NOT DEFINED arg_LANGUAGE)
    set(arg_LANGUAGE C)
  endif()
  if(NOT arg_LANGUAGE MATCHES "^(C|CXX)$")
    message(FATAL_ERROR "sfi_add_sandbox(${target}): LANGUAGE is C or CXX, not ${arg_LANGUAGE}")
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.sandbox")
  get_property(has_configurations GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  if(has_configurations)
    string(APPEND folder "/$<CONFIG>")
  endif()
  set(module "${target}_module")
  _sfi_add_module("${module}" "${arg_NAME}")
  if(arg_INSTRUMENT)
    target_link_options("${module}" PRIVATE --instrument)
  endif()
  foreach(profile IN LISTS arg_PROFILE)
    cmake_path(ABSOLUTE_PATH profile)
    target_link_options("${module}" PRIVATE "--profile=${profile}")
    set_property(TARGET "${module}" APPEND PROPERTY LINK_DEPENDS "${profile}")
  endforeach()
  if(arg_GLUE)
    # Which macros can have glue depends on what the library defines, and only a link tells that.
    set(glue "${folder}/${arg_NAME}_glue.c")
    _sfi_add_module("${target}_unglued" "${arg_NAME}_unglued")
    _sfi_add_stubs("${glue}" "${target}_unglued" glue)
    target_sources("${module}" PRIVATE "${glue}")
    set_target_properties("${module}" PROPERTIES POSITION_INDEPENDENT_CODE ON)
  endif()
  if(arg_LANGUAGE STREQUAL "CXX")
    set(stubs "${folder}/${arg_NAME}_stubs.hpp")
    _sfi_add_stubs("${stubs}" "${module}" c++)
  else()
    set(stubs "${folder}/${arg_NAME}_stubs.h")
    _sfi_add_stubs("${stubs}" "${module}" c)
  endif()

  if(arg_EMBED)
    set(embedded "${folder}/${arg_NAME}_module.o" "${folder}/${arg_NAME}_module.h")
    add_custom_command(OUTPUT ${embedded}
      COMMAND "${SFI_PREFIX}/bin/sfi-embed" "$<TARGET_FILE:${module}>" --name "${arg_NAME}" -o "${folder}"
      DEPENDS "${module}"
      VERBATIM)
    add_library("${target}" STATIC "${stubs}" ${embedded})
    get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
    list(FILTER languages INCLUDE REGEX "^(C|CXX)$")
    list(GET languages 0 archiver)
    set_target_properties("${target}" PROPERTIES LINKER_LANGUAGE "${archiver}")
  else()
    add_library("${target}" INTERFACE "${stubs}")
  endif()
  add_dependencies("${target}" "${module}")
  target_include_directories("${target}" INTERFACE "$<BUILD_INTERFACE:${folder}>")
  target_link_libraries("${target}" INTERFACE "$<IF:$<BOOL:${arg_STATIC_LOADER}>,sfi::static,sfi::sfi>")
  if(arg_LANGUAGE STREQUAL "CXX")
    target_compile_features("${target}" INTERFACE cxx_std_17)
  endif()
endfunction()

# These two read the variables of sfi_add_sandbox.

function(_sfi_add_module module name)
  list(TRANSFORM arg_EXPORTS PREPEND "--export=")
  list(TRANSFORM arg_IMPORTS PREPEND "--import=")
  list(TRANSFORM arg_MODE PREPEND "--mode=")
  list(TRANSFORM arg_PROTECT PREPEND "--protect=")
  set(options ${arg_EXPORTS} ${arg_IMPORTS} ${arg_MODE} ${arg_PROTECT})
  if(arg_THREADS)
    list(APPEND options --threads)
  endif()
  if(DEFINED arg_LINK_OPTIONS)
    # As one group, or CMake would drop the second of two equal words.
    list(JOIN arg_LINK_OPTIONS "\" \"" quoted)
    list(APPEND options "SHELL:\"${quoted}\"")
  endif()

  # A target must have a source, though there is nothing to compile.
  add_executable("${module}" "${CMAKE_CURRENT_FUNCTION_LIST_FILE}")
  # Each of these replaces what the directory has set for its ordinary executables.
  set_target_properties("${module}" PROPERTIES
    LINKER_LANGUAGE SFI
    OUTPUT_NAME "${name}"
    SUFFIX .sfi
    RUNTIME_OUTPUT_DIRECTORY "${folder}"
    LINK_LIBRARIES ""
    LINK_OPTIONS "${options}"
    LINK_DEPENDS "${SFI_PREFIX}/bin/sfi-link"
    INTERPROCEDURAL_OPTIMIZATION OFF
    SKIP_BUILD_RPATH ON
    INSTALL_RPATH "")
  target_link_libraries("${module}" PRIVATE ${arg_LIBRARIES})
endfunction()

function(_sfi_add_stubs stubs module language)
  set(options --lang "${language}")
  foreach(header IN LISTS arg_HEADERS)
    if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${header}")
      set(header "${CMAKE_CURRENT_SOURCE_DIR}/${header}")
    endif()
    list(APPEND options --header "${header}")
  endforeach()
  if(DEFINED arg_MARSHALLING)
    cmake_path(ABSOLUTE_PATH arg_MARSHALLING)
    list(APPEND options --marshalling "${arg_MARSHALLING}")
  endif()
  # The headers are read as any user of the library would read them.
  set(folders "$<TARGET_PROPERTY:${module},INCLUDE_DIRECTORIES>")
  set(macros "$<TARGET_PROPERTY:${module},COMPILE_DEFINITIONS>")

  add_custom_command(OUTPUT "${stubs}"
    COMMAND "${SFI_PREFIX}/bin/sfi-stubs" "$<TARGET_FILE:${module}>" --name "${arg_NAME}" -o "${folder}"
      --depfile "${stubs}.d" ${options} ${arg_STUB_OPTIONS}
      "$<$<BOOL:${folders}>:-I$<JOIN:${folders},;-I>>" "$<$<BOOL:${macros}>:-D$<JOIN:${macros},;-D>>"
    DEPENDS "${module}" ${arg_MARSHALLING}
    DEPFILE "${stubs}.d"
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()
