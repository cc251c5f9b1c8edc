find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# Tests spend their time in the libraries, so optimising them would only slow the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O0")
yoke_precompile(yoke_test_headers <gmock/gmock.h>)
target_link_libraries(yoke_test_headers PRIVATE GTest::gmock)

yoke_library(yoke_test_support FOLDERS support USES yoke_base GTest::gmock)

if(YOKE_CUDA)
  yoke_library(yoke_stand_in_card FOLDERS stand_in_card USES cuda_runtime GTest::gmock)
  # CUDA 12 has the second name for the first.
  foreach(call cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudaHostRegister
               cudaHostGetDevicePointer cudaHostUnregister cudaStreamCreateWithFlags)
    target_link_options(yoke_stand_in_card INTERFACE LINKER:--wrap=${call})
  endforeach()
  target_link_options(yoke_stand_in_card INTERFACE LINKER:--undefined=__wrap_cudaHostRegister)
endif()

# yoke_test(NAME [FOLDERS folder...] USES library...) builds one GoogleTest program, which runs in
# the repository's root and so finds its files under tests/data.
function(yoke_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;USES")
  yoke_sources(sources . ${arg_FOLDERS})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${arg_USES} yoke_test_support GTest::gmock_main)
  yoke_use_precompiled(${name})
  gtest_discover_tests(${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST
                       NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt coordinator/*/CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
