yoke_library(yoke_worker_rpc FOLDERS . USES yoke_worker yoke_services)
add_executable(yoke-worker ../main.cc)
target_link_libraries(yoke-worker PRIVATE yoke_worker_rpc)
