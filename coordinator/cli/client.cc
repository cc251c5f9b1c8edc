#include "coordinator/cli/client.h"

#include <grpcpp/create_channel.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/files/small_file.h"
#include "coordinator/api/access.h"

namespace yoke {
namespace {

constexpr std::chrono::seconds kStatusDeadline(5);

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace

absl::StatusOr<Client> Client::Make(std::string address, const ClientOptions& options) {
  std::string key;
  if (options.api_key_file) {
    ASSIGN_OR_RETURN(key, ReadKeyFile(*options.api_key_file));
  }
  std::optional<std::string> trusted_pem;
  if (options.tls_ca) {
    ASSIGN_OR_RETURN(trusted_pem, ReadSmallFile(*options.tls_ca, kMib));
  }
  return Client(std::move(address), std::move(key), trusted_pem);
}

Client::Client(std::string address, std::string key, const std::optional<std::string>& trusted_pem)
    : address_(std::move(address)), key_(std::move(key)) {
  grpc::ChannelArguments arguments;
  // A proxy that the environment names for the web must not see the conversation.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto credentials = trusted_pem ? grpc::SslCredentials({.pem_root_certs = *trusted_pem})
                                       : grpc::InsecureChannelCredentials();
  stub_ = v1::Inference::NewStub(grpc::CreateCustomChannel(address_, credentials, arguments));
}

void Client::Authorize(grpc::ClientContext& context) const {
  if (!key_.empty()) context.AddMetadata("authorization", "Bearer " + key_);
}

absl::StatusOr<v1::StatusResponse> Client::Status() const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kStatusDeadline);
  v1::StatusResponse response;
  Authorize(context);
  absl::Status status = FromGrpc(stub_->Status(&context, {}, &response));
  if (status.ok()) return response;
  if (absl::IsResourceExhausted(status)) return status;
  if (absl::IsUnauthenticated(status)) {
    return absl::UnauthenticatedError("the server needs its API key; give it with --api-key-file");
  }
  return absl::UnavailableError(absl::StrFormat(
      "no Yoke server answers gRPC at %s; start one with `yoke serve`, or give its address with "
      "--grpc, and --tls-ca if it uses TLS",
      address_));
}

absl::Status Client::Generate(
    grpc::ClientContext& context, const v1::GenerateRequest& request,
    const std::function<absl::Status(const v1::GenerateResponse&)>& receive) const {
  Authorize(context);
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
