yoke_library(fuzz_targets FOLDERS . USES yoke_chat yoke_grammar yoke_images yoke_topology)
set_target_properties(fuzz_targets PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)

add_executable(fuzz_replay replay_main.cc)
target_link_libraries(fuzz_replay PRIVATE fuzz_targets)

# The preset `fuzz` sets this, with the flags that instrument the libraries.
if(YOKE_FUZZ)
  add_custom_target(fuzzers)
  foreach(name gguf safetensors template tokenizer tool_call schema topology image)
    add_executable(fuzz_${name} main.cc)
    target_compile_definitions(fuzz_${name} PRIVATE FUZZ_TARGET="${name}")
    target_link_libraries(fuzz_${name} PRIVATE fuzz_targets -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endforeach()
endif()
