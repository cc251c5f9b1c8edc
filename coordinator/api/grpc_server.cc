#include "coordinator/api/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/http_server.h"
#include "coordinator/api/socket.h"
#include "coordinator/text/utf8.h"
#include "proto/health.grpc.pb.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {
namespace {

namespace health = grpc::health::v1;

constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr std::chrono::milliseconds kWatchInterval(100);
constexpr int kMaxThreads = 512;           // One for each open call.
constexpr size_t kMaxMessageBytes = 2000;  // Clients refuse a status that fills their header limit.

grpc::Status ToGrpc(const absl::Status& status) {
  const std::string message(status.message().substr(0, kMaxMessageBytes));
  return {static_cast<grpc::StatusCode>(status.code()), ToValidUtf8(message)};
}

class InferenceHandlers final : public v1::Inference::Service {
 public:
  explicit InferenceHandlers(const yoke::Service& service) : service_(service) {}

  grpc::Status Generate(grpc::ServerContext* context, const v1::GenerateRequest* request,
                        grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    return ToGrpc(Stream(*context, *request, *writer));
  }

  grpc::Status Tokenize(grpc::ServerContext* /*context*/, const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    absl::StatusOr<v1::TokenizeResponse> result = service_.Tokenize(*request);
    if (!result.ok()) return ToGrpc(result.status());
    *response = *std::move(result);
    return grpc::Status::OK;
  }

  grpc::Status Status(grpc::ServerContext* /*context*/, const v1::StatusRequest* /*request*/,
                      v1::StatusResponse* response) override {
    *response = service_.StatusWithPools();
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

class HealthHandlers final : public health::Health::Service {
 public:
  using Response = health::HealthCheckResponse;

  explicit HealthHandlers(const yoke::Service& service) : service_(service) {}

  grpc::Status Check(grpc::ServerContext* /*context*/, const health::HealthCheckRequest* request,
                     Response* response) override {
    response->set_status(StatusOf(request->service()));
    if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
    return {grpc::StatusCode::NOT_FOUND, "the only service is yoke.v1.Inference"};
  }

  grpc::Status Watch(grpc::ServerContext* context, const health::HealthCheckRequest* request,
                     grpc::ServerWriter<Response>* writer) override {
    for (Response sent; !context->IsCancelled(); std::this_thread::sleep_for(kWatchInterval)) {
      const Response::ServingStatus status = StatusOf(request->service());
      if (status == sent.status()) continue;
      sent.set_status(status);
      writer->Write(sent);
    }
    return grpc::Status::CANCELLED;
  }

 private:
  Response::ServingStatus StatusOf(const std::string& name) const {
    if (!name.empty() && name != v1::Inference::service_full_name()) {
      return Response::SERVICE_UNKNOWN;
    }
    return service_.Status().state() == v1::STATE_READY ? Response::SERVING : Response::NOT_SERVING;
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
  server->inference_ = std::make_unique<InferenceHandlers>(service);
  server->health_ = std::make_unique<HealthHandlers>(service);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Otherwise a second server would share the port, and get some of this one's calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  builder.RegisterService(server->inference_.get());
  builder.RegisterService(server->health_.get());
  int port = 0;
  builder.AddListeningPort(host + address.substr(address.rfind(':')),
                           grpc::InsecureServerCredentials(), &port);
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address, "; choose another address with --grpc"));
  }
  server->address_ = absl::StrCat(host, ":", port);
  return server;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace yoke
