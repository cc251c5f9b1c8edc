pkg_check_modules(highway REQUIRED IMPORTED_TARGET GLOBAL libhwy)
yoke_library(yoke_cpu_kernels FOLDERS formats cpu cpu/attention cpu/gemm cpu/moe cpu/sampling
             USES yoke_program PkgConfig::highway)
# If the compiler chose where to fuse, two loops with the same arithmetic could round differently.
target_compile_options(yoke_cpu_kernels PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O3>)

if(YOKE_CUDA)
  yoke_library(yoke_cuda_kernels FOLDERS cuda cuda/attention cuda/exchange cuda/gemm cuda/moe
               cuda/recurrence cuda/residual cuda/sampling USES yoke_program cuda_runtime)
endif()
