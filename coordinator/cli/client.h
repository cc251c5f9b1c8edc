// Calls a running `yoke serve` over gRPC.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "coordinator/cli/commands.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {

class Client {
 public:
  explicit Client(std::string address) : Client(std::move(address), "", std::nullopt) {}
  // Fails only if a file of `options` is unusable.
  static absl::StatusOr<Client> Make(std::string address, const ClientOptions& options);

  absl::StatusOr<v1::StatusResponse> Status() const;

  // Passes each response to `receive`, and gives up if that fails. Another thread may cancel the
  // call through `context`.
  absl::Status Generate(
      grpc::ClientContext& context, const v1::GenerateRequest& request,
      const std::function<absl::Status(const v1::GenerateResponse&)>& receive) const;

 private:
  Client(std::string address, std::string key, const std::optional<std::string>& trusted_pem);
  void Authorize(grpc::ClientContext& context) const;

  std::string address_;
  std::string key_;  // May be empty.
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace yoke
