cmake_minimum_required(VERSION 3.25)
project(yoke VERSION 0.1.0 LANGUAGES CXX)

set(YOKE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO (where nvcc is found)")
option(YOKE_TESTS "Build the tests and benchmarks" ON)
option(YOKE_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE)
  # Without these settings it keeps nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

if(YOKE_CUDA STREQUAL "AUTO")
  find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(NVCC OR CMAKE_CUDA_COMPILER)
    set(YOKE_CUDA ON)
  else()
    set(YOKE_CUDA OFF)
  endif()
endif()
if(YOKE_CUDA)
  include(kernels/cuda/toolkit.cmake)
endif()
message(STATUS "CUDA back end: ${YOKE_CUDA}")

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl REQUIRED)
find_package(nlohmann_json REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(YOKE_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

# Sets `variable` to the sources in `folders`, less the programs' main files.
function(yoke_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cc" OUTPUT_VARIABLE cc_patterns)
  list(TRANSFORM ARGN APPEND "/*.cu" OUTPUT_VARIABLE cu_patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${cc_patterns} ${cu_patterns})
  list(FILTER sources EXCLUDE REGEX "main\\.(cc|cu)$")
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# Precompiles the headers that most files include, and any further ones, for the libraries and
# tests that follow in this folder and below. A file with options of its own must skip them, or GCC
# may crash.
function(yoke_precompile name)
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE absl::strings nlohmann_json::nlohmann_json PkgConfig::protobuf)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <chrono> <cmath> <filesystem> <fstream> <functional> <map> <random> <set> <thread>
    <absl/status/statusor.h> <absl/strings/str_format.h> <absl/strings/str_join.h>
    <absl/strings/str_split.h> <google/protobuf/map_field_inl.h> <nlohmann/json.hpp> ${ARGN})
  set(precompiled ${name} PARENT_SCOPE)
endfunction()

# Compiles a folder's files one by one, so that they may use the same local names.
function(yoke_compile_apart folder)
  yoke_sources(sources ${folder})
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

function(yoke_use_precompiled name)
  if(precompiled)
    target_precompile_headers(${name} REUSE_FROM ${precompiled})
  endif()
endfunction()

# yoke_library(NAME FOLDERS folder... USES library...)
function(yoke_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;USES")
  yoke_sources(sources ${arg_FOLDERS})
  if(sources)
    add_library(${name} STATIC ${sources})
    target_link_libraries(${name} PUBLIC ${arg_USES})
    yoke_use_precompiled(${name})
  else()
    add_library(${name} INTERFACE)
    target_link_libraries(${name} INTERFACE ${arg_USES})
  endif()
endfunction()

add_subdirectory(proto)
add_subdirectory(kernels)
yoke_precompile(yoke_headers)
# Most of a file's time goes into the libraries' templates, so a target is compiled as one unit. Its
# files' local names must then differ.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# GCC takes such a file for a header, and warns of its local types.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
add_subdirectory(common)
add_subdirectory(worker)
add_subdirectory(coordinator)
add_subdirectory(deploy)
if(YOKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
