add_library(stand_in_nvml MODULE stand_in/nvml.cc)
yoke_test(topology_test USES yoke_topology)
add_dependencies(topology_test stand_in_nvml)
target_compile_definitions(topology_test PRIVATE STAND_IN_NVML="$<TARGET_FILE:stand_in_nvml>")
