add_executable(page_nodes page_nodes.cc)
target_link_libraries(page_nodes PRIVATE PkgConfig::numa)
