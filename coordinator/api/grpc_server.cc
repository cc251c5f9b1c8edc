#include "coordinator/api/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/server_interceptor.h>

#include <chrono>
#include <functional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/files/small_file.h"
#include "coordinator/api/grpc_connections.h"
#include "coordinator/api/grpc_message.h"
#include "coordinator/api/open_call.h"
#include "coordinator/api/stall_watch.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/service/states.h"
#include "coordinator/text/utf8.h"
#include "proto/health.grpc.pb.h"
#include "proto/inference.grpc.pb.h"

namespace yoke {
namespace {

namespace health = grpc::health::v1;
using google::protobuf::Message;

constexpr std::chrono::milliseconds kShutdownGrace(500);
constexpr std::chrono::milliseconds kWatchInterval(100);
constexpr int kSpare = 64;  // Threads and connections, for health checks and refusals.
constexpr size_t kMostBufferBytes = size_t{1} << 30;
constexpr int64_t kMostPemBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = 2000;  // Clients refuse a status that fills their header limit.

constexpr char kClientLeft[] = "the client cancelled the call";
constexpr char kStalled[] = "the request took too long to arrive (--client-timeout)";
constexpr char kTooLarge[] = "the request is too large, or was cancelled before it arrived";

grpc::Status ToGrpc(const absl::Status& status) {
  const std::string message(status.message().substr(0, kMaxMessageBytes));
  return {static_cast<grpc::StatusCode>(status.code()), ToValidUtf8(message)};
}

std::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto entry = context.client_metadata().find(key);
  if (entry == context.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

// One call's messages. They cross gRPC as bytes and are converted here, since gRPC's core is not
// exception safe, and a small message can take a hundred times its size once it is parsed.
class RpcCall {
 public:
  using Stream = grpc::ServerSplitStreamer<grpc::ByteBuffer, grpc::ByteBuffer>;

  RpcCall(grpc::ServerContext& context, Stream& stream, StallWatch& stalls)
      : context_(context), stream_(stream), stalls_(stalls) {}

  absl::Status Read(Message& request) {
    grpc::ByteBuffer bytes;
    if (Transfer([&] { return stream_.Read(&bytes); })) return ParseGrpcRequest(bytes, request);
    if (has_stalled_) return absl::CancelledError(kStalled);
    // gRPC cancels a call whose message is too large, which shows a moment after the read fails.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
    while (!WasCancelled() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (WasCancelled()) return absl::ResourceExhaustedError(kTooLarge);
    return absl::InternalError(kBadGrpcRequest);
  }

  absl::Status Write(const Message& response) {
    if (!HasSpareMemory(static_cast<int64_t>(response.ByteSizeLong()))) {
      return absl::UnavailableError(kOutOfMemory);
    }
    const bool sent = Transfer([&] {
      grpc::ByteBuffer bytes;
      bool is_owned = false;
      return Serializer::Serialize(response, &bytes, &is_owned).ok() && stream_.Write(bytes);
    });
    return sent ? absl::OkStatus() : absl::CancelledError(kClientLeft);
  }

  bool WasCancelled() const {
    const Unguarded unguarded;
    return context_.IsCancelled();
  }

 private:
  using Serializer = grpc::SerializationTraits<Message>;

  bool Transfer(const std::function<bool()>& transfer) {
    const Unguarded unguarded;
    return stalls_.Run(transfer, [this] {
      has_stalled_ = true;
      context_.TryCancel();
    });
  }

  grpc::ServerContext& context_;
  Stream& stream_;
  StallWatch& stalls_;
  std::atomic<bool> has_stalled_ = false;
};

absl::Status Generate(const Service& service, RpcCall& call) {
  v1::GenerateRequest request;
  RETURN_IF_ERROR(call.Read(request));
  ASSIGN_OR_RETURN(const std::unique_ptr<Generation> generation,
                   service.Generate(request, [&] { return call.WasCancelled(); }));
  request = v1::GenerateRequest();  // Frees it.
  while (!generation->finished()) {
    ASSIGN_OR_RETURN(const auto response, generation->Next(kClientCheckInterval));
    if (response) {
      RETURN_IF_ERROR(call.Write(*response));
    } else if (call.WasCancelled()) {
      return absl::CancelledError(kClientLeft);
    }
  }
  return absl::OkStatus();
}

absl::Status Tokenize(const Service& service, RpcCall& call) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(call.Read(request));
  ASSIGN_OR_RETURN(const v1::TokenizeResponse response, service.Tokenize(request));
  return call.Write(response);
}

absl::Status Status(const Service& service, RpcCall& call) {
  v1::StatusRequest request;
  RETURN_IF_ERROR(call.Read(request));
  return call.Write(service.StatusWithPools());
}

// The methods read the request themselves, so that the key and the limits apply before it arrives.
class InferenceHandlers final : public v1::Inference::Service {
 public:
  InferenceHandlers(const yoke::Service& service, RefusalLog& log, ServerOptions options,
                    std::atomic<int>& open_calls)
      : service_(service), log_(log), options_(std::move(options)), open_calls_(open_calls) {
    Handle("Generate", yoke::Generate);
    Handle("Tokenize", yoke::Tokenize);
    Handle("Status", yoke::Status);
  }

 private:
  using Method = absl::Status (*)(const yoke::Service& service, RpcCall& call);

  // As the generated code does for a streamed method, but with bytes for the messages' types.
  void Handle(const std::string& name, Method method) {
    const auto* service = v1::GenerateRequest::descriptor()->file()->FindServiceByName("Inference");
    MarkMethodStreamed(
        service->FindMethodByName(name)->index(),
        new grpc::internal::SplitServerStreamingHandler<grpc::ByteBuffer, grpc::ByteBuffer>(
            [this, name, method](grpc::ServerContext* context, RpcCall::Stream* stream) {
              return ToGrpc(Answer(name, method, *context, *stream));
            }));
  }

  absl::Status Answer(const std::string& name, Method method, grpc::ServerContext& context,
                      RpcCall::Stream& stream) {
    const OpenCall count(open_calls_);
    const auto log = [&](const absl::Status& error, std::string_view cause) {
      log_.Note("gRPC " + name, absl::StatusCodeToString(error.code()), cause);
    };
    if (absl::Status refusal = Admit(context, count); !refusal.ok()) {
      log(refusal, std::string(refusal.message()));
      return refusal;
    }
    RpcCall call(context, stream, stalls_);
    absl::Status status = Guarded([&] { return method(service_, call); });
    if (status.message() == kStalled || status.message() == kTooLarge) {
      log(status, std::string(status.message()));
    } else if (!status.ok() && !absl::IsCancelled(status)) {
      log(status, LoggableCause(status));
    }
    return status;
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

  const yoke::Service& service_;
  RefusalLog& log_;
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
    return IsHealthy(service_.Status().state()) ? Response::SERVING : Response::NOT_SERVING;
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
                                                              RefusalLog& log,
                                                              const ServerOptions& options,
                                                              const std::optional<TlsFiles>& tls) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, "--grpc"));
  RETURN_IF_ERROR(options.access.CheckListener(listener->address(), "--grpc"));
  std::unique_ptr<GrpcServer> server(new GrpcServer);
  server->address_ = listener->address();
  ASSIGN_OR_RETURN(listener, WithIpv6(std::move(listener)));
  ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(tls, HostOf(server->address_)));
  server->inference_ =
      std::make_unique<InferenceHandlers>(service, log, options, server->open_calls_);
  server->health_ = std::make_unique<HealthHandlers>(service);

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const int most_calls = 2 * options.max_connections + kSpare;  // Each takes a thread.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, most_calls);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
                             Milliseconds(options.header_time));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, Milliseconds(kIdleConnectionTime));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See grpc_message.h.
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(most_calls).Resize(kMostBufferBytes));
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> limits;
  limits.push_back(std::make_unique<PublicStreamLimit>(options.max_connections));
  builder.experimental().SetInterceptorCreators(std::move(limits));
  builder.RegisterService(server->inference_.get());
  builder.RegisterService(server->health_.get());
  Listener::Taker take = TakeConnections(builder, credentials);
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return absl::InternalError("cannot start the gRPC server");
  server->connections_ =
      std::make_unique<GrpcConnections>(std::move(listener), options.max_connections + kSpare,
                                        std::move(take), log, "--max-connections");
  return server;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  connections_.reset();
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace yoke
