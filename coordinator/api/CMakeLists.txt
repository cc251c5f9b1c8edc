find_path(BEAST_INCLUDE_DIR boost/beast/http.hpp REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

yoke_library(yoke_api FOLDERS . USES yoke_service yoke_services ${GRPC_REFLECTION})
target_include_directories(yoke_api SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})
