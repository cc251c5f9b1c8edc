add_library(refused_thread MODULE refused_thread.cc)
set_target_properties(refused_thread PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(refused_thread PRIVATE ${CMAKE_DL_LIBS})
