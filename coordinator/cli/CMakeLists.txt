find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)

yoke_library(yoke_commands FOLDERS . USES yoke_api yoke_cluster yoke_doctor yoke_hub PkgConfig::SYSTEMD)
target_include_directories(yoke_commands SYSTEM PUBLIC ${CLI11_INCLUDE_DIR})
# Parsing runs once, and CLI11 is slow to optimise. At -O0, though, the linker would give the whole
# program these files' copies of the standard library's templates.
set_source_files_properties(main.cc option_groups.cc PROPERTIES COMPILE_OPTIONS -O1
                            SKIP_PRECOMPILE_HEADERS ON)

add_executable(yoke main.cc)
target_link_libraries(yoke PRIVATE yoke_commands)
if(TARGET yoke-worker)
  add_dependencies(yoke yoke-worker)
endif()
