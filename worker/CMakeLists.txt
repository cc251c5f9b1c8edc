set(folders . collectives layers models)
set(libraries yoke_architectures yoke_cpu_kernels)
if(YOKE_CUDA)
  list(APPEND folders collectives/nccl)
  list(APPEND libraries yoke_cuda_kernels nccl)
endif()
yoke_library(yoke_worker FOLDERS ${folders} USES ${libraries})
# At -O2 the compiler leaves the loops that sum the ranks and read RAM scalar.
set_source_files_properties(collectives/shared_memory.cc rates.cc PROPERTIES COMPILE_OPTIONS -O3)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/rpc/CMakeLists.txt)
  add_subdirectory(rpc)
endif()
