# Finds nvcc and NCCL, and chooses the architectures: this machine's cards, or else Ampere with
# PTX that later cards compile on first use.
find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NVCC AND NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${NVCC})
endif()

# The kernels need Volta's tensor cores, and CUDA 13 no longer compiles for Volta.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
if(nvcc_version MATCHES "release 12\\.")
  set(unsupported "^[1-6][0-9](-|$)")
else()
  set(unsupported "^([1-6][0-9]|7[0-4])(-|$)")
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(TRANSFORM cards REPLACE "\\." "")
  list(REMOVE_DUPLICATES cards)
  set(usable ${cards})
  list(FILTER usable EXCLUDE REGEX "${unsupported}")
  if(NOT cards)
    set(usable 86)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${usable})
endif()
set(too_old ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER too_old INCLUDE REGEX "${unsupported}")
if(too_old OR NOT CMAKE_CUDA_ARCHITECTURES)
  message(FATAL_ERROR "Yoke's CUDA kernels need compute capability 7.5 (Turing) or later, or 7.0 "
                      "(Volta) with CUDA 12. To use only the CPU, give -DYOKE_CUDA=OFF.")
endif()
set(blackwell ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER blackwell INCLUDE REGEX "^1[0-9][0-9]")
if(blackwell AND nvcc_version MATCHES "release (12\\.[0-7]),")
  message(FATAL_ERROR "Blackwell cards need CUDA 12.8 or later, and ${CMAKE_CUDA_COMPILER} is "
                      "${CMAKE_MATCH_1}. deploy/quickstart.sh installs a toolkit that suits.")
endif()

# Hopper's own tensor-core instructions need the target 90a.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" "90a-real")

enable_language(CUDA)
# CMake 3.25 does not know C++20 for nvcc, and would take it from CMAKE_CXX_STANDARD.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Wno-deprecated-gpu-targets>")

get_filename_component(cuda_root ${CMAKE_CUDA_COMPILER} DIRECTORY)
get_filename_component(cuda_root ${cuda_root} DIRECTORY)
# The runtime must be the compiler's, even if NCCL lies in another toolkit.
find_library(CUDART_LIBRARY cudart_static HINTS ${cuda_root} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             PATH_SUFFIXES lib64 lib REQUIRED)
set(nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${cuda_root})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints} PATH_SUFFIXES include REQUIRED)
# NVIDIA's PyPI package has only the versioned name, and must still win over a system copy.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${nccl_hints}
             PATH_SUFFIXES lib64 lib REQUIRED)

# These two would build, and then fail at the first exchange.
set(nccl_remedy "Set NCCL_ROOT to another in a new build folder, or run deploy/quickstart.sh.")
file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_version REGEX "^#define NCCL_VERSION_CODE ")
if(blackwell AND nccl_version MATCHES "[0-9]+$" AND CMAKE_MATCH_0 LESS 22700)
  message(FATAL_ERROR "Blackwell cards need NCCL 2.27 or later, and ${NCCL_INCLUDE_DIR}/nccl.h is "
                      "older. ${nccl_remedy}")
endif()
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)7[0-4]")
  file(STRINGS ${NCCL_LIBRARY} nccl_build REGEX "NCCL version [0-9.]+\\+cuda" LIMIT_COUNT 1)
  if(nccl_build MATCHES "cuda1[3-9]")
    message(FATAL_ERROR "Volta cards need an NCCL that was built with CUDA 12, and ${NCCL_LIBRARY} "
                        "was not. ${nccl_remedy}")
  endif()
endif()

# The static runtime opens the driver on first use, so the programs start without one.
add_library(cuda_runtime INTERFACE)
target_include_directories(cuda_runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(cuda_runtime INTERFACE ${CUDART_LIBRARY} ${CMAKE_DL_LIBS} rt)
target_compile_definitions(cuda_runtime INTERFACE YOKE_CUDA)

add_library(nccl INTERFACE)
target_include_directories(nccl SYSTEM INTERFACE ${NCCL_INCLUDE_DIR})
target_link_libraries(nccl INTERFACE ${NCCL_LIBRARY} cuda_runtime)
