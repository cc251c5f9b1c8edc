# Debian does not package XGrammar, so it is built from its makers' source archive.
set(version 0.2.8)
set(sha256 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80)
set(YOKE_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "A copy of xgrammar-${version}.tar.gz, to build offline")
set(archive ${YOKE_XGRAMMAR_ARCHIVE})
if(NOT archive)
  set(archive ${CMAKE_CURRENT_BINARY_DIR}/xgrammar-${version}.tar.gz)
  if(NOT EXISTS ${archive})
    execute_process(COMMAND ${PROJECT_SOURCE_DIR}/deploy/fetch_xgrammar.sh ${version} ${sha256}
                            ${CMAKE_CURRENT_BINARY_DIR} COMMAND_ERROR_IS_FATAL ANY)
  endif()
endif()

include(FetchContent)
# One edit keeps valid tokens from being masked, and two bound what a large grammar costs.
# - The sorted vocabulary's subtrees take in a token that contains the one before it anywhere, and
#   not only at its start, so "ather<ar" is rejected along with "ar".
# - The parser allocates a table of all the grammar's states for each rule that it visits, which can
#   take hundreds of MiB for a sample. No two rules share a state, so one table serves all.
# - The compiler gives a rule that is used once a lookahead of whatever follows it, and matches
#   every token against that, which takes minutes before a wide union. Only stated ones are kept.
set(edit sed -i -e "s/token.find(prefix_stack.top().first)/token.rfind(prefix_stack.top().first, 0)/"
                -e "s/fsm_state_flags_cache_.rule_id./fsm_state_flags_cache_[0]/"
                -e "s/= DetectLookaheadAssertion.i./= -1/"
                cpp/tokenizer_info.cc cpp/earley_parser.h cpp/earley_parser.cc cpp/grammar_functor.cc)
# SOURCE_SUBDIR names a folder with no CMakeLists.txt, since XGrammar's own sets global flags.
FetchContent_Declare(xgrammar URL ${archive} SOURCE_SUBDIR include
                     URL_HASH SHA256=${sha256}
                     PATCH_COMMAND ${edit})
FetchContent_MakeAvailable(xgrammar)

set(cpp ${xgrammar_SOURCE_DIR}/cpp)
file(GLOB sources ${cpp}/*.cc ${cpp}/converter_ext/*.cc ${cpp}/support/*.cc)
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD OFF)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_SOURCE_DIR}/include ${xgrammar_SOURCE_DIR}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_SOURCE_DIR}/3rdparty/picojson)
# token_masks.cc supplies the log functions.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)

# These front ends must be linked but are never called. At -O0, though, the linker could give the rest
# their copies of the standard library's templates.
list(FILTER sources INCLUDE REGEX "(converter|converter_ext/[a-z0-9_]+|structural_tag|testing)\\.cc$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)
