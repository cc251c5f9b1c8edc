if(YOKE_CUDA)
  find_package(benchmark REQUIRED)
  add_executable(gpu_bench gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE yoke_cuda_kernels yoke_kernel_reference
                                          yoke_stand_in_card benchmark::benchmark)
endif()

add_executable(shard_bench shard_bench.cc)
target_link_libraries(shard_bench PRIVATE yoke_worker yoke_plan)

add_executable(verify_bench verify_bench.cc)
target_link_libraries(verify_bench PRIVATE yoke_worker yoke_scheduler)
