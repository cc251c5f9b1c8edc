#include "coordinator/cli/client.h"

#include <grpcpp/create_channel.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

constexpr std::chrono::seconds kStatusDeadline(5);

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace

Client::Client(std::string address) : address_(std::move(address)) {
  grpc::ChannelArguments arguments;
  // A proxy that the environment names for the web must not see the conversation.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  stub_ = v1::Inference::NewStub(
      grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments));
}

absl::StatusOr<v1::StatusResponse> Client::Status() const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kStatusDeadline);
  v1::StatusResponse response;
  if (stub_->Status(&context, {}, &response).ok()) return response;
  return absl::UnavailableError(absl::StrFormat(
      "no Yoke server answers gRPC at %s; start one with `yoke serve`, or give its address with "
      "--grpc",
      address_));
}

absl::Status Client::Generate(
    grpc::ClientContext& context, const v1::GenerateRequest& request,
    const std::function<absl::Status(const v1::GenerateResponse&)>& receive) const {
  const auto reader = stub_->Generate(&context, request);
  absl::Status outcome;
  for (v1::GenerateResponse response; outcome.ok() && reader->Read(&response);) {
    outcome = receive(response);
  }
  if (!outcome.ok()) context.TryCancel();
  outcome.Update(FromGrpc(reader->Finish()));
  return outcome;
}

}  // namespace yoke
