pkg_check_modules(highway REQUIRED IMPORTED_TARGET GLOBAL libhwy)
yoke_library(yoke_cpu_kernels FOLDERS cpu formats USES yoke_base PkgConfig::highway)

if(YOKE_CUDA)
  yoke_library(yoke_cuda_kernels FOLDERS cuda USES yoke_base cuda_runtime)
endif()
