include(xgrammar.cmake)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

yoke_library(yoke_grammar FOLDERS . USES yoke_chat yoke_memory yoke_text absl::flat_hash_map PkgConfig::PCRE2)
target_link_libraries(yoke_grammar PRIVATE xgrammar)
