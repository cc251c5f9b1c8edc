find_path(BEAST_INCLUDE_DIR boost/beast/http.hpp REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

yoke_library(yoke_api FOLDERS . responses USES yoke_service yoke_services absl::time ${GRPC_REFLECTION} PkgConfig::CRYPTO)
target_include_directories(yoke_api SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

# The page is one string in the program, with its style and its scripts inside.
foreach(part page.html page.css page.js markdown.js chat.js)
  string(MAKE_C_IDENTIFIER ${part} variable)
  file(READ page/${part} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${part})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
configure_file(page/page.cc.in page.cc @ONLY)
target_sources(yoke_api PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page.cc)
