#include "coordinator/cluster/cluster_server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/api/grpc_connections.h"
#include "coordinator/cluster/fingerprint.h"
#include "coordinator/cluster/network.h"
#include "proto/cluster.grpc.pb.h"

namespace yoke {
namespace {

// Anybody can open a connection, so their number and their time to prove the key are limited.
constexpr size_t kMostConnections = 256;
constexpr int kHandshakeMilliseconds = 5000;
constexpr int kLongestPingMilliseconds = 1000;

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const ClusterKey& key) {
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = key.certificate;
  tls.pem_key_cert_pairs.push_back({key.private_key, key.certificate});
  return grpc::SslServerCredentials(tls);
}

absl::Status CheckVersion(const std::string& version) {
  if (version == ClusterVersion()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "it has Yoke version %s, but the coordinator has %s", version, ClusterVersion()));
}

class GrpcClusterServer final : public ClusterServer, private internal::Cluster::Service {
 public:
  explicit GrpcClusterServer(ClusterServerOptions options)
      : options_(std::move(options)),
        roster_(std::make_shared<Roster>(options_.hosts, options_.log)),
        refusals_(options_.log) {}

  ~GrpcClusterServer() override {
    roster_->Close();
    connections_.reset();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener,
                     Listener::Open(options_.address, "--cluster"));
    address_ = listener->address();
    grpc::ServerBuilder builder;
    builder.SetMaxReceiveMessageSize(-1);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
    // A host that is frozen or cut off keeps its connection open, so both ends ping.
    const auto silence = static_cast<int>(options_.silence_limit.count());
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS,
                               std::min(kLongestPingMilliseconds, silence));
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, silence);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.RegisterService(this);
    Listener::Taker take = TakeConnections(builder, CredentialsOf(options_.key));
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("cannot start the cluster's gRPC server");
    connections_ =
        std::make_unique<GrpcConnections>(std::move(listener), kMostConnections, std::move(take),
                                          refusals_, "on the port of --cluster");
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void SetModel(internal::ModelNames names, internal::ModelFingerprint fingerprint) override {
    const std::lock_guard lock(mutex_);
    names_ = std::move(names);
    fingerprint_ = std::move(fingerprint);
  }

  const std::shared_ptr<Roster>& roster() const override { return roster_; }

  absl::StatusOr<NetworkInterface> FindInterface(const std::string& peer_address) const override {
    ASSIGN_OR_RETURN(const HostAndPort own, SplitAddress(address_, "--cluster"));
    return InterfaceTowards(own.host == "0.0.0.0" || own.host == "::" ? peer_address : own.host);
  }

 private:
  using Stream = grpc::ServerReaderWriter<internal::HostCommand, internal::HostMessage>;

  grpc::Status GetModel(grpc::ServerContext* context, const internal::ModelQuery* query,
                        internal::ModelNames* names) override {
    const std::lock_guard lock(mutex_);
    *names = names_;
    return Answer(context->peer(), CheckCaller(query->version()));
  }

  grpc::Status Join(grpc::ServerContext* context, Stream* stream) override {
    internal::HostMessage message;
    if (!stream->Read(&message)) return grpc::Status::CANCELLED;
    internal::Offer& offer = *message.mutable_offer();
    const std::string label = HostLabel(offer.hostname(), offer.address());
    Roster::Outbox outbox;
    absl::Status admission = CheckOffer(offer);
    offer.clear_fingerprint();
    if (admission.ok()) admission = roster_->Add(std::move(offer), outbox);
    if (!admission.ok()) return Answer(label, admission);

    std::thread writer([&] {
      while (const auto command = outbox.Pop()) stream->Write(**command);
    });
    while (stream->Read(&message)) roster_->Receive(outbox, std::move(*message.mutable_relayed()));
    roster_->Remove(outbox);
    outbox.Close();
    context->TryCancel();  // Ends a write that waits.
    writer.join();
    return grpc::Status::CANCELLED;
  }

  // Needs the lock.
  absl::Status CheckCaller(const std::string& version) const {
    RETURN_IF_ERROR(CheckVersion(version));
    if (!names_.model().empty()) return absl::OkStatus();
    return absl::UnavailableError("the coordinator is still reading its model");
  }

  absl::Status CheckOffer(const internal::Offer& offer) const {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(CheckCaller(offer.version()));
    const auto difference = FindDifference(fingerprint_, offer.fingerprint());
    if (!difference) return absl::OkStatus();
    return absl::FailedPreconditionError("it has other weights than the coordinator: " +
                                         *difference);
  }

  grpc::Status Answer(const std::string& host, const absl::Status& status) const {
    if (absl::IsFailedPrecondition(status)) {
      options_.log(absl::StrCat("the host ", host, " is refused, since ", status.message()));
    }
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }

  const ClusterServerOptions options_;
  const std::shared_ptr<Roster> roster_;
  RefusalLog refusals_;
  std::string address_;

  mutable std::mutex mutex_;  // Guards the next two.
  internal::ModelNames names_;
  internal::ModelFingerprint fingerprint_;

  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<GrpcConnections> connections_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ClusterServer>> ClusterServer::Start(ClusterServerOptions options) {
  auto server = std::make_unique<GrpcClusterServer>(std::move(options));
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace yoke
