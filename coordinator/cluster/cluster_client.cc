#include "coordinator/cluster/cluster_client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/blocking_queue.h"
#include "coordinator/cluster/fingerprint.h"
#include "coordinator/cluster/network.h"
#include "proto/cluster.grpc.pb.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kTimeToAnswer{3};
constexpr std::chrono::milliseconds kPollInterval{50};
constexpr int kPingMilliseconds = 1000;
constexpr int kSilenceMilliseconds = 15000;

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& target, const ClusterKey& key) {
  grpc::ChannelArguments arguments;
  arguments.SetSslTargetNameOverride(kClusterTlsName);
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // No backoff from earlier attempts.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kSilenceMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  const grpc::SslCredentialsOptions tls = {key.certificate, key.private_key, key.certificate};
  return grpc::CreateCustomChannel(target, grpc::SslCredentials(tls), arguments);
}

// gRPC has one code for all failures to connect, and passes on OpenSSL's words.
absl::Status Explain(const grpc::Status& status) {
  const std::string& message = status.error_message();
  if (absl::StrContains(message, "certificate verify failed")) {
    return absl::UnauthenticatedError("the coordinator has another cluster key");
  }
  if (absl::StrContains(message, "wrong version number")) {
    return absl::InvalidArgumentError("what listens there is not the port of --cluster");
  }
  if (status.error_code() == grpc::StatusCode::FAILED_PRECONDITION) {
    return absl::FailedPreconditionError("this host is refused, since " + message);
  }
  const size_t last_part = message.rfind(": ");
  return absl::UnavailableError(last_part == std::string::npos ? message
                                                               : message.substr(last_part + 2));
}

class GrpcClusterClient final : public ClusterClient {
 public:
  GrpcClusterClient(const std::string& target, const ClusterKey& key, NetworkInterface network)
      : stub_(MakeChannel(target, key)), network_(std::move(network)) {}

  absl::StatusOr<internal::ModelNames> GetModel() override {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kTimeToAnswer);
    internal::ModelQuery query;
    query.set_version(ClusterVersion());
    internal::ModelNames names;
    const grpc::Status status = stub_.GetModel(&context, query, &names);
    if (!status.ok()) return Explain(status);
    return names;
  }

  absl::Status Join(const Host& host) override {
    grpc::ClientContext context;
    const auto stream = stub_.Join(&context);
    std::mutex writing;
    const auto send = [&](const internal::HostMessage& message) {
      const std::lock_guard lock(writing);
      stream->Write(message);
    };
    send(OfferOf(host));

    // gRPC answers pings only while a thread is in it, so one reads while this one ends workers.
    BlockingQueue<std::optional<internal::HostCommand>> commands;
    std::thread reader([&] {
      for (internal::HostCommand command; stream->Read(&command);) {
        commands.Push(std::exchange(command, {}));
      }
      commands.Push(std::nullopt);
    });
    absl::Status left;
    {
      Relay relay(host.model, network_, send, host.log);
      left = RunRelay(host, commands, relay);
      // First, so that the coordinator learns of a lost host, and not of workers that fail.
      if (!left.ok()) context.TryCancel();
    }
    reader.join();
    const grpc::Status end = stream->Finish();
    return left.ok() ? Explain(end) : left;
  }

 private:
  internal::HostMessage OfferOf(const Host& host) const {
    internal::HostMessage message;
    internal::Offer& offer = *message.mutable_offer();
    offer.set_version(ClusterVersion());
    offer.set_hostname(OwnHostname());
    offer.set_address(network_.address);
    *offer.mutable_topology() = host.topology;
    offer.set_devices(host.devices);
    *offer.mutable_fingerprint() = host.model.fingerprint;
    return message;
  }

  // Returns OK when the stream has ended, or else why this host leaves.
  absl::Status RunRelay(const Host& host,
                        BlockingQueue<std::optional<internal::HostCommand>>& commands,
                        Relay& relay) const {
    const auto unless_changed = [](const absl::Status& files) {
      return files.ok() ? files : absl::UnavailableError(files.message());
    };
    for (Clock::time_point next_poll = Clock::now();;) {
      if (auto next = commands.PopWithin(kPollInterval)) {
        std::optional<internal::HostCommand>& command = *next;
        if (!command) return absl::OkStatus();
        if (command->has_dismissal()) {
          const internal::Failure& why = command->dismissal();
          return Explain({static_cast<grpc::StatusCode>(why.code()), why.message()});
        }
        if (command->has_welcome()) {
          host.log(absl::StrCat("joined, from ", network_.address, " on ", network_.name));
        }
        RETURN_IF_ERROR(unless_changed(relay.Obey(*std::move(command))));
      }
      if (Clock::now() < next_poll) continue;
      next_poll = Clock::now() + kPollInterval;
      RETURN_IF_ERROR(host.check_for_stop());
      RETURN_IF_ERROR(unless_changed(relay.Poll()));
    }
  }

  internal::Cluster::Stub stub_;
  const NetworkInterface network_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ClusterClient>> ClusterClient::Make(const HostAndPort& coordinator,
                                                                   const ClusterKey& key) {
  ASSIGN_OR_RETURN(const std::string address, ResolveHost(coordinator.host));
  ASSIGN_OR_RETURN(NetworkInterface network, InterfaceTowards(address));
  const std::string host = network.is_ipv6() ? "ipv6:[" + address + "]" : "ipv4:" + address;
  return std::make_unique<GrpcClusterClient>(absl::StrCat(host, ":", coordinator.port), key,
                                             std::move(network));
}

}  // namespace yoke
