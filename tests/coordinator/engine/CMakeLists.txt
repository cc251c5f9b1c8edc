yoke_library(engine_rig FOLDERS rig USES yoke_engine yoke_plan)
target_compile_definitions(engine_rig PUBLIC YOKE_WORKER="$<TARGET_FILE:yoke-worker>")
add_executable(doomed_coordinator rig/doomed_main.cc)
target_link_libraries(doomed_coordinator PRIVATE engine_rig)

yoke_test(engine_test USES engine_rig yoke_worker_rpc)
add_dependencies(engine_test yoke-worker doomed_coordinator)
target_compile_definitions(engine_test
                           PRIVATE DOOMED_COORDINATOR="$<TARGET_FILE:doomed_coordinator>")
