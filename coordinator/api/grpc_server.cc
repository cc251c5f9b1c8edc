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
#include "coordinator/api/grpc_connections.h"
#include "coordinator/api/open_call.h"
#include "coordinator/api/socket.h"
#include "coordinator/api/stall_watch.h"
#include "coordinator/text/utf8.h"
#include "proto/health.grpc.pb.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {
namespace {

namespace health = grpc::health::v1;

constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr std::chrono::milliseconds kWatchInterval(100);
constexpr int kSpare = 64;  // Threads and connections, for health checks and refusals.
constexpr size_t kMostBufferBytes = size_t{1} << 30;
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

// The handlers read the request themselves, so that the key and the limits apply before it arrives.
class InferenceHandlers final : public v1::Inference::StreamedService {
 public:
  template <typename Request, typename Response>
  using Unary = grpc::ServerUnaryStreamer<Request, Response>;
  using GenerateCall = grpc::ServerSplitStreamer<v1::GenerateRequest, v1::GenerateResponse>;

  InferenceHandlers(const yoke::Service& service, ServerOptions options,
                    std::atomic<int>& open_calls)
      : service_(service), options_(std::move(options)), open_calls_(open_calls) {}

  grpc::Status StreamedGenerate(grpc::ServerContext* context, GenerateCall* call) override {
    return Answer(*context, *call, [&](const v1::GenerateRequest& request) -> absl::Status {
      ASSIGN_OR_RETURN(const std::unique_ptr<Generation> generation, service_.Generate(request));
      while (!generation->finished()) {
        ASSIGN_OR_RETURN(const auto response, generation->Next(kClientCheckInterval));
        if (response) {
          RETURN_IF_ERROR(Write(*context, *call, *response));
        } else if (context->IsCancelled()) {
          return absl::CancelledError(kClientLeft);
        }
      }
      return absl::OkStatus();
    });
  }

  grpc::Status StreamedTokenize(grpc::ServerContext* context,
                                Unary<v1::TokenizeRequest, v1::TokenizeResponse>* call) override {
    return Answer(*context, *call, [&](const v1::TokenizeRequest& request) -> absl::Status {
      ASSIGN_OR_RETURN(const v1::TokenizeResponse response, service_.Tokenize(request));
      return Write(*context, *call, response);
    });
  }

  grpc::Status StreamedStatus(grpc::ServerContext* context,
                              Unary<v1::StatusRequest, v1::StatusResponse>* call) override {
    return Answer(*context, *call, [&](const v1::StatusRequest& /*request*/) {
      return Write(*context, *call, service_.StatusWithPools());
    });
  }

 private:
  static constexpr char kClientLeft[] = "the client cancelled the call";

  template <typename Request, typename Response, typename Work>
  grpc::Status Answer(grpc::ServerContext& context,
                      grpc::ServerReaderWriterInterface<Response, Request>& call,
                      const Work& work) {
    const OpenCall count(open_calls_);
    try {
      const absl::Status admission = Admit(context, count);
      if (!admission.ok()) return ToGrpc(admission);
      Request request;
      if (!stalls_.Run([&] { return call.Read(&request); }, [&] { context.TryCancel(); })) {
        return {grpc::StatusCode::INTERNAL, "the request is missing, or is not of its type"};
      }
      return ToGrpc(work(request));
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

  template <typename Call, typename Response>
  absl::Status Write(grpc::ServerContext& context, Call& call, const Response& response) {
    const bool sent =
        stalls_.Run([&] { return call.Write(response); }, [&] { context.TryCancel(); });
    return sent ? absl::OkStatus() : absl::CancelledError(kClientLeft);
  }

  const yoke::Service& service_;
  const ServerOptions options_;
  std::atomic<int>& open_calls_;
  StallWatch stalls_{options_.client_time};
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

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

// As in other gRPC servers, 0.0.0.0 also takes IPv6 where the machine has it.
absl::StatusOr<std::unique_ptr<Listener>> WithIpv6(std::unique_ptr<Listener> listener) {
  const std::string address = listener->address();
  if (HostOf(address) != "0.0.0.0") return listener;
  listener.reset();
  auto both = Listener::Open("[::]" + address.substr(address.rfind(':')), "--grpc");
  return both.ok() ? std::move(both) : Listener::Open(address, "--grpc");
}

// Only a server with a port of its own tells whether gRPC accepts the credentials.
bool CanListenWith(const std::shared_ptr<grpc::ServerCredentials>& credentials,
                   const std::string& host) {
  health::Health::Service unimplemented;
  grpc::ServerBuilder builder;
  builder.RegisterService(&unimplemented).AddListeningPort(host + ":0", credentials);
  return builder.BuildAndStart() != nullptr;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(
    const std::optional<TlsFiles>& tls, const std::string& host) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  auto& pair = options.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.cert_chain, ReadSmallFile(tls->certificates, kMostPemBytes));
  ASSIGN_OR_RETURN(pair.private_key, ReadSmallFile(tls->key, kMostPemBytes));
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::SslServerCredentials(options);
  if (CanListenWith(credentials, host)) return credentials;
  return absl::InvalidArgumentError(
      absl::StrCat("--tls-cert ", tls->certificates, " and --tls-key ", tls->key,
                   " are not a certificate and its unencrypted key in PEM form"));
}

int Milliseconds(std::chrono::milliseconds time) { return static_cast<int>(time.count()); }

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& address,
                                                              const Service& service,
                                                              const ServerOptions& options,
                                                              const std::optional<TlsFiles>& tls) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, "--grpc"));
  RETURN_IF_ERROR(options.access.CheckListener(listener->address(), "--grpc"));
  std::unique_ptr<GrpcServer> server(new GrpcServer);
  server->address_ = listener->address();
  ASSIGN_OR_RETURN(listener, WithIpv6(std::move(listener)));
  ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(tls, HostOf(server->address_)));
  server->inference_ = std::make_unique<InferenceHandlers>(service, options, server->open_calls_);
  server->health_ = std::make_unique<HealthHandlers>(service);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const int most_calls = 2 * options.max_connections + kSpare;  // Each takes a thread.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, most_calls);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                             Milliseconds(options.header_time));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, Milliseconds(kIdleConnectionTime));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(most_calls).Resize(kMostBufferBytes));
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> limits;
  limits.push_back(std::make_unique<PublicStreamLimit>(options.max_connections));
  builder.experimental().SetInterceptorCreators(std::move(limits));
  builder.RegisterService(server->inference_.get());
  builder.RegisterService(server->health_.get());
  const std::shared_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor =
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return absl::InternalError("cannot start the gRPC server");
  server->connections_ = std::make_unique<GrpcConnections>(
      std::move(listener), options.max_connections + kSpare, [acceptor](int socket) {
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
        connection.fd = socket;
        acceptor->HandleNewConnection(&connection);
      });
  return server;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  connections_.reset();
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace yoke
