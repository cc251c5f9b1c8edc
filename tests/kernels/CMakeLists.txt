# Makes weights and computes the expected results, which is most of the suite's work.
yoke_library(yoke_kernel_reference FOLDERS reference USES yoke_cpu_kernels)
target_compile_options(yoke_kernel_reference PRIVATE -O2)
set_target_properties(yoke_kernel_reference PROPERTIES DISABLE_PRECOMPILE_HEADERS ON UNITY_BUILD OFF)

yoke_test(kernels_test USES yoke_kernel_reference nlohmann_json::nlohmann_json)
if(TARGET yoke_cuda_kernels)
  target_link_libraries(kernels_test PRIVATE yoke_cuda_kernels yoke_stand_in_card)
  target_compile_definitions(kernels_test PRIVATE YOKE_CUDA)
endif()

find_package(benchmark REQUIRED)
add_executable(cpu_bench bench/cpu_bench.cc)
target_link_libraries(cpu_bench PRIVATE yoke_kernel_reference benchmark::benchmark)
yoke_compile_apart(.)
