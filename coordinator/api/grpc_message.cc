#include "coordinator/api/grpc_message.h"

#include <google/protobuf/io/gzip_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "coordinator/api/server_options.h"

namespace yoke {
namespace {

using google::protobuf::io::ZeroCopyInputStream;

// The first bytes of gzip's and zlib's formats are the tag of no field in any request.
bool IsCompressed(ZeroCopyInputStream& input) {
  const void* data = nullptr;
  int size = 0;
  while (size == 0) {
    if (!input.Next(&data, &size)) return false;
  }
  input.BackUp(size);
  const char first = *static_cast<const char*>(data);
  return first == 0x1F || first == 0x78;
}

}  // namespace

absl::Status ParseGrpcRequest(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& request) {
  const auto outcome = [](bool is_parsed) {
    return is_parsed ? absl::OkStatus() : absl::InternalError(kBadGrpcRequest);
  };
  grpc::ProtoBufferReader reader(&bytes);
  if (!IsCompressed(reader)) return outcome(request.ParseFromZeroCopyStream(&reader));

  google::protobuf::io::GzipInputStream inflater(&reader);
  std::string plain;
  const void* data = nullptr;
  for (int size = 0; inflater.Next(&data, &size);) {
    if (plain.size() + size > kMaxRequestBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the request inflates to more than ", kMaxRequestBytes, " bytes"));
    }
    plain.append(static_cast<const char*>(data), size);
  }
  return outcome(inflater.ZlibErrorCode() == Z_STREAM_END && request.ParseFromString(plain));
}

}  // namespace yoke
