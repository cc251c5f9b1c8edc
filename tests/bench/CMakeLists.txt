add_library(yoke_timed_steps STATIC timed_steps.cc)
target_link_libraries(yoke_timed_steps PUBLIC yoke_worker yoke_plan)

if(YOKE_CUDA)
  find_package(benchmark REQUIRED)
  add_executable(gpu_bench gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE yoke_cuda_kernels yoke_kernel_reference
                                          yoke_stand_in_card benchmark::benchmark)

  add_executable(pair_bench pair_bench.cc)
  target_link_libraries(pair_bench PRIVATE yoke_timed_steps yoke_card_pair)

  find_library(CUPTI_LIBRARY cupti HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  if(CUPTI_LIBRARY)
    add_library(kernel_times MODULE kernel_times.cc)
    target_include_directories(kernel_times SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    target_link_libraries(kernel_times PRIVATE ${CUPTI_LIBRARY} absl::str_format absl::strings)
  endif()
endif()

add_executable(shard_bench shard_bench.cc)
target_link_libraries(shard_bench PRIVATE yoke_timed_steps)

add_executable(verify_bench verify_bench.cc)
target_link_libraries(verify_bench PRIVATE yoke_worker yoke_scheduler)
