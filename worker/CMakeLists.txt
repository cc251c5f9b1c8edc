pkg_check_modules(numa REQUIRED IMPORTED_TARGET GLOBAL numa)
find_library(GLOO gloo REQUIRED)
set(folders . cache collectives offload runner)
set(libraries yoke_model yoke_cpu_kernels PkgConfig::numa ${GLOO})
if(YOKE_CUDA)
  list(APPEND folders collectives/direct collectives/nccl)
  list(APPEND libraries yoke_cuda_kernels nccl)
endif()
yoke_library(yoke_worker FOLDERS ${folders} USES ${libraries})
# At -O2 the compiler leaves the loops that sum the ranks, read RAM and age scores scalar.
set_source_files_properties(collectives/gloo_collectives.cc collectives/shared_memory.cc rates.cc
                            offload/expert_cache.cc
                            PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(rpc)
