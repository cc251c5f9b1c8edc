#include "coordinator/api/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/http_server.h"
#include "coordinator/api/socket.h"
#include "coordinator/text/utf8.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kShutdownGrace(250);
constexpr int kMaxThreads = 512;           // One for each open call.
constexpr size_t kMaxMessageBytes = 2000;  // Clients refuse a status that fills their header limit.

grpc::Status ToGrpc(const absl::Status& status) {
  const std::string message(status.message().substr(0, kMaxMessageBytes));
  return {static_cast<grpc::StatusCode>(status.code()), ToValidUtf8(message)};
}

class Handlers final : public v1::Inference::Service {
 public:
  explicit Handlers(const yoke::Service& service) : service_(service) {}

  grpc::Status Generate(grpc::ServerContext* context, const v1::GenerateRequest* request,
                        grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    return ToGrpc(Stream(*context, *request, *writer));
  }

  grpc::Status Tokenize(grpc::ServerContext* /*context*/, const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    absl::StatusOr<v1::TokenizeResponse> result = service_.Tokenize(*request);
    if (result.ok()) *response = *std::move(result);
    return ToGrpc(result.status());
  }

  grpc::Status Status(grpc::ServerContext* /*context*/, const v1::StatusRequest* /*request*/,
                      v1::StatusResponse* response) override {
    *response = service_.Status();
    return grpc::Status::OK;
  }

 private:
  absl::Status Stream(const grpc::ServerContext& context, const v1::GenerateRequest& request,
                      grpc::ServerWriter<v1::GenerateResponse>& writer) const {
    ASSIGN_OR_RETURN(const std::unique_ptr<Generation> generation, service_.Generate(request));
    while (!generation->finished()) {
      ASSIGN_OR_RETURN(const auto response, generation->Next(kClientCheckInterval));
      if (response ? !writer.Write(*response) : context.IsCancelled()) {
        return absl::CancelledError("the client cancelled the call");
      }
    }
    return absl::OkStatus();
  }

  const yoke::Service& service_;
};

// gRPC only logs why it cannot listen, so try the address first. Returns its host in numbers.
absl::StatusOr<std::string> UsableHost(const std::string& address) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> trial, Listener::Open(address, "--grpc"));
  return trial->address().substr(0, trial->address().rfind(':'));
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& address,
                                                              const Service& service) {
  ASSIGN_OR_RETURN(const std::string host, UsableHost(address));
  std::unique_ptr<GrpcServer> server(new GrpcServer);
  server->handlers_ = std::make_unique<Handlers>(service);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Otherwise a second server would share the port, and get some of this one's calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  builder.RegisterService(server->handlers_.get());
  int port = 0;
  builder.AddListeningPort(host + address.substr(address.rfind(':')),
                           grpc::InsecureServerCredentials(), &port);
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address, "; choose another address with --grpc"));
  }
  server->SetServing(false);
  server->address_ = absl::StrCat(host, ":", port);
  return server;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

void GrpcServer::SetServing(bool serving) {
  for (const char* name : {"", v1::Inference::service_full_name()}) {
    server_->GetHealthCheckService()->SetServingStatus(name, serving);
  }
}

}  // namespace yoke
