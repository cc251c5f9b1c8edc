pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc)
yoke_library(yoke_topology FOLDERS . USES yoke_base yoke_messages PkgConfig::hwloc ${CMAKE_DL_LIBS})
target_compile_definitions(yoke_topology PRIVATE YOKE_BUILT_WITH_CUDA=$<BOOL:${YOKE_CUDA}>)
