pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET GLOBAL protobuf)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET GLOBAL grpc++)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# Files import each other by bare name, so that a client can generate code from this folder alone.
# C++ includes them as "proto/NAME.pb.h".
file(GLOB protos CONFIGURE_DEPENDS *.proto)
set(out ${PROJECT_BINARY_DIR}/generated/proto)
file(MAKE_DIRECTORY ${out})
foreach(proto ${protos})
  get_filename_component(name ${proto} NAME_WE)
  add_custom_command(
    OUTPUT ${out}/${name}.pb.cc ${out}/${name}.pb.h ${out}/${name}.grpc.pb.cc ${out}/${name}.grpc.pb.h
    COMMAND ${PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=${GRPC_PLUGIN} ${proto}
    DEPENDS ${protos})
  list(APPEND messages ${out}/${name}.pb.cc)
  file(STRINGS ${proto} declares_service REGEX "^service ")
  if(declares_service)
    list(APPEND services ${out}/${name}.grpc.pb.cc)
  endif()
endforeach()

add_library(yoke_messages STATIC ${messages})
target_include_directories(yoke_messages SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated ${out})
target_link_libraries(yoke_messages PUBLIC PkgConfig::protobuf)

add_library(yoke_services STATIC ${services})
target_link_libraries(yoke_services PUBLIC yoke_messages PkgConfig::grpc)
