yoke_library(engine_rig FOLDERS rig USES yoke_engine yoke_plan GTest::gmock)
target_compile_definitions(engine_rig PUBLIC YOKE_WORKER="$<TARGET_FILE:yoke-worker>")
add_executable(doomed_coordinator rig/doomed_main.cc)
target_link_libraries(doomed_coordinator PRIVATE engine_rig)
add_executable(faulty_link_worker rig/faulty_link_main.cc)
target_link_libraries(faulty_link_worker PRIVATE yoke_worker_rpc)

yoke_test(engine_test USES engine_rig yoke_worker_rpc)
add_dependencies(engine_test yoke-worker doomed_coordinator faulty_link_worker)
target_compile_definitions(engine_test
                           PRIVATE DOOMED_COORDINATOR="$<TARGET_FILE:doomed_coordinator>"
                                   FAULTY_LINK_WORKER="$<TARGET_FILE:faulty_link_worker>")
