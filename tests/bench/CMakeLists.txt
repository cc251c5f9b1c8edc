if(YOKE_CUDA)
  find_package(benchmark REQUIRED)
  add_executable(gpu_bench gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE yoke_cuda_kernels yoke_kernel_reference
                                          yoke_stand_in_card benchmark::benchmark)
endif()

add_executable(share_bench share_bench.cc)
target_link_libraries(share_bench PRIVATE yoke_worker yoke_plan)

add_executable(window_bench window_bench.cc)
target_link_libraries(window_bench PRIVATE yoke_worker yoke_scheduler)
