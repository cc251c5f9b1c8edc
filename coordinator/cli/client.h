// Calls a running `yoke serve` over gRPC.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/status.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {

class Client {
 public:
  explicit Client(std::string address);

  absl::StatusOr<v1::StatusResponse> Status() const;

  // Passes each response to `receive`, and gives up if that fails. Another thread may cancel the
  // call through `context`.
  absl::Status Generate(
      grpc::ClientContext& context, const v1::GenerateRequest& request,
      const std::function<absl::Status(const v1::GenerateResponse&)>& receive) const;

 private:
  std::string address_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace yoke
