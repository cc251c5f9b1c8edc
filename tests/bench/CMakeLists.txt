if(YOKE_CUDA)
  find_package(benchmark REQUIRED)
  add_executable(gpu_bench gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE yoke_cuda_kernels yoke_kernel_reference
                                          benchmark::benchmark)
endif()
