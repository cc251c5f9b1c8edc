find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)

yoke_library(yoke_commands FOLDERS . USES yoke_api yoke_doctor yoke_hub)

add_executable(yoke main.cc)
target_include_directories(yoke SYSTEM PRIVATE ${CLI11_INCLUDE_DIR})
target_link_libraries(yoke PRIVATE yoke_commands)
# Parsing runs once, and optimising CLI11 would double the time to compile it.
target_compile_options(yoke PRIVATE -O0)
if(TARGET yoke-worker)
  add_dependencies(yoke yoke-worker)
endif()
