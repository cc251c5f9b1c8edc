#include "coordinator/api/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/server_interceptor.h>

#include <chrono>
#include <new>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/files/small_file.h"
#include "coordinator/api/open_call.h"
#include "coordinator/api/socket.h"
#include "coordinator/api/write_watch.h"
#include "coordinator/text/utf8.h"
#include "proto/health.grpc.pb.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {
namespace {

namespace health = grpc::health::v1;

constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr std::chrono::milliseconds kWatchInterval(100);
constexpr int kSpareThreads = 64;  // For health checks and refusals. Each call takes one.
constexpr int64_t kMostPemBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = 2000;  // Clients refuse a status that fills their header limit.

grpc::Status ToGrpc(const absl::Status& status) {
  const std::string message(status.message().substr(0, kMaxMessageBytes));
  return {static_cast<grpc::StatusCode>(status.code()), ToValidUtf8(message)};
}

std::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto entry = context.client_metadata().find(key);
  if (entry == context.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

class InferenceHandlers final : public v1::Inference::Service {
 public:
  InferenceHandlers(const yoke::Service& service, ServerOptions options,
                    std::atomic<int>& open_calls)
      : service_(service), options_(std::move(options)), open_calls_(open_calls) {}

  grpc::Status Generate(grpc::ServerContext* context, const v1::GenerateRequest* request,
                        grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    return Answer(*context, [&] { return Stream(*context, *request, *writer); });
  }

  grpc::Status Tokenize(grpc::ServerContext* context, const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    return Answer(*context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*response, service_.Tokenize(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Status(grpc::ServerContext* context, const v1::StatusRequest* /*request*/,
                      v1::StatusResponse* response) override {
    return Answer(*context, [&] {
      *response = service_.StatusWithPools();
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Answer(const grpc::ServerContext& context,
                      const std::function<absl::Status()>& work) {
    const OpenCall call(open_calls_);
    try {
      const absl::Status admission = Admit(context, call);
      return ToGrpc(admission.ok() ? work() : admission);
    } catch (const std::bad_alloc&) {
      return {grpc::StatusCode::UNAVAILABLE, kOutOfMemory};
    }
  }

  absl::Status Admit(const grpc::ServerContext& context, const OpenCall& call) const {
    const Access& access = options_.access;
    RETURN_IF_ERROR(access.CheckProvenance({.origin = Metadata(context, "origin")}));
    RETURN_IF_ERROR(
        access.CheckKey(Metadata(context, "authorization"), Metadata(context, "x-api-key")));
    if (call.others() < options_.max_connections) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrCat(options_.max_connections, " calls are open already (--max-connections)"));
  }

  absl::Status Stream(grpc::ServerContext& context, const v1::GenerateRequest& request,
                      grpc::ServerWriter<v1::GenerateResponse>& writer) {
    const auto write = [&](const v1::GenerateResponse& response) {
      return writes_.Run([&] { return writer.Write(response); }, [&] { context.TryCancel(); });
    };
    ASSIGN_OR_RETURN(const std::unique_ptr<Generation> generation, service_.Generate(request));
    while (!generation->finished()) {
      ASSIGN_OR_RETURN(const auto response, generation->Next(kClientCheckInterval));
      if (response ? !write(*response) : context.IsCancelled()) {
        return absl::CancelledError("the client cancelled the call");
      }
    }
    return absl::OkStatus();
  }

  const yoke::Service& service_;
  const ServerOptions options_;
  std::atomic<int>& open_calls_;
  WriteWatch writes_{options_.client_time};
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

// Watches of the health and streams of reflection need no key, and hold a thread for as long as
// they like. Those beyond `most` are cancelled, so that they cannot take the API's threads.
class PublicStreamLimit final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  using Call = grpc::experimental::ServerRpcInfo;

  explicit PublicStreamLimit(int most) : most_(most) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(Call* call) override {
    const bool is_public = std::string_view(call->method()).starts_with("/grpc.");
    return is_public && call->type() != Call::Type::UNARY ? new Stream(*this, *call) : nullptr;
  }

 private:
  class Stream final : public grpc::experimental::Interceptor {
   public:
    Stream(PublicStreamLimit& limit, Call& call)
        : context_(*call.server_context()),
          count_(limit.open_),
          is_too_many_(count_.others() >= limit.most_) {}

    void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
      using Hook = grpc::experimental::InterceptionHookPoints;
      if (is_too_many_ && batch->QueryInterceptionHookPoint(Hook::POST_RECV_INITIAL_METADATA)) {
        context_.TryCancel();
      }
      batch->Proceed();
    }

   private:
    grpc::ServerContextBase& context_;
    const OpenCall count_;
    const bool is_too_many_;
  };

  const int most_;
  std::atomic<int> open_ = 0;
};

// gRPC only logs why it cannot listen, so try the address first. Returns its host in numbers.
absl::StatusOr<std::string> UsableHost(const std::string& address, const Access& access) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> trial, Listener::Open(address, "--grpc"));
  RETURN_IF_ERROR(access.CheckListener(trial->address(), "--grpc"));
  return trial->address().substr(0, trial->address().rfind(':'));
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(
    const std::optional<TlsFiles>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  auto& pair = options.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.cert_chain, ReadSmallFile(tls->certificates, kMostPemBytes));
  ASSIGN_OR_RETURN(pair.private_key, ReadSmallFile(tls->key, kMostPemBytes));
  return grpc::SslServerCredentials(options);
}

int Milliseconds(std::chrono::milliseconds time) { return static_cast<int>(time.count()); }

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& address,
                                                              const Service& service,
                                                              const ServerOptions& options,
                                                              const std::optional<TlsFiles>& tls) {
  ASSIGN_OR_RETURN(const std::string host, UsableHost(address, options.access));
  ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(tls));
  std::unique_ptr<GrpcServer> server(new GrpcServer);
  server->inference_ = std::make_unique<InferenceHandlers>(service, options, server->open_calls_);
  server->health_ = std::make_unique<HealthHandlers>(service);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Otherwise a second server would share the port, and get some of this one's calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                             Milliseconds(options.header_time));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, Milliseconds(kIdleConnectionTime));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(2 * options.max_connections + kSpareThreads));
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> limits;
  limits.push_back(std::make_unique<PublicStreamLimit>(options.max_connections));
  builder.experimental().SetInterceptorCreators(std::move(limits));
  builder.RegisterService(server->inference_.get());
  builder.RegisterService(server->health_.get());
  int port = 0;
  builder.AddListeningPort(host + address.substr(address.rfind(':')), credentials, &port);
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr && tls) {
    return absl::InvalidArgumentError(
        absl::StrCat("--tls-cert ", tls->certificates, " and --tls-key ", tls->key,
                     " are not a certificate and its unencrypted key in PEM form"));
  }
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
