// Parses a gRPC request whose bytes may still be compressed.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"

namespace yoke {

inline constexpr char kBadGrpcRequest[] = "the request is missing, or is not of its type";

// gRPC would inflate a whole message, to a thousand times its size, before it applies its limit.
// This stops at kMaxRequestBytes, and fails with ResourceExhausted.
absl::Status ParseGrpcRequest(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& request);

}  // namespace yoke
