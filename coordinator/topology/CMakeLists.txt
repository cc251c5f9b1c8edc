pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc)
yoke_library(yoke_topology FOLDERS . USES yoke_base yoke_messages PkgConfig::hwloc ${CMAKE_DL_LIBS})

if(YOKE_CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," cuda_architectures)
endif()
set_source_files_properties(discover.cc PROPERTIES
                            COMPILE_DEFINITIONS YOKE_CUDA_ARCHITECTURES="${cuda_architectures}")
