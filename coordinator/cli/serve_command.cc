#include <sys/resource.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "coordinator/api/grpc_server.h"
#include "coordinator/api/http_routes.h"
#include "coordinator/api/http_server.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/loading.h"
#include "coordinator/cli/service_manager.h"
#include "coordinator/cli/stop_signals.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kCheckInterval(100);

std::optional<std::string> KeyCredential() {
  const char* folder = std::getenv("CREDENTIALS_DIRECTORY");
  if (folder == nullptr) return std::nullopt;
  std::string path = std::filesystem::path(folder) / "api-key";
  std::error_code error;
  if (!std::filesystem::exists(path, error) && !error) return std::nullopt;
  return path;
}

absl::StatusOr<Access> ChooseAccess(const ServeOptions& options) {
  const std::optional<std::string> path =
      options.api_key_file ? options.api_key_file : KeyCredential();
  if (!path) return options.no_auth ? Access::WithoutAuth() : Access();
  if (options.no_auth) {
    return absl::InvalidArgumentError("--no-auth is given, but so is an API key, in " + *path);
  }
  ASSIGN_OR_RETURN(std::string key, ReadKeyFile(*path));
  Log("both APIs need the key in " + *path);
  return Access::WithKey(std::move(key));
}

absl::StatusOr<std::optional<TlsFiles>> ChooseTls(const ServeOptions& options) {
  if (options.tls_cert && options.tls_key) return TlsFiles{*options.tls_cert, *options.tls_key};
  if (!options.tls_cert && !options.tls_key) return std::nullopt;
  return absl::InvalidArgumentError("--tls-cert and --tls-key need each other");
}

// The usual soft limit of 1,024 is too low for the connections of both APIs.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A loaded model, from when it is ready until it stops.
class Watch {
 public:
  Watch(LoadedModel& model, Service& service, ServiceManager& manager)
      : model_(model), service_(service), manager_(manager) {}

  // Returns the stop or the failure that ends the service.
  absl::Status Serve(const std::string& status) {
    manager_.NoteReady(status);
    while (true) {
      RETURN_IF_ERROR(CheckForStop(kCheckInterval));
      RETURN_IF_ERROR(Look(status));
    }
  }

  void Drain(std::chrono::milliseconds limit, const std::function<int()>& open_calls) {
    const Clock::time_point deadline = Clock::now() + limit;
    service_.SetStopping();
    manager_.NoteStopping(limit);
    if (open_calls() == 0 || IsStopUrgent()) return;
    Log(absl::StrFormat("stopping within %g s, when the open requests have ended",
                        std::chrono::duration<double>(limit).count()));
    while (open_calls() > 0 && Clock::now() < deadline && !IsStopUrgent(kCheckInterval) &&
           Look("finishing the open requests").ok()) {
    }
  }

 private:
  absl::Status Look(const std::string& usual_status) {
    const EngineStatus engine = model_.engine->status();
    RETURN_IF_ERROR(engine.failure);
    manager_.NotePulses(engine.pulses);
    manager_.SetStatus(engine.state == EngineState::kRecovering
                           ? "restarting the ranks, since " + std::string(engine.fault.message())
                           : usual_status);
    model_.ram.Refresh(engine.ranks);
    return absl::OkStatus();
  }

  LoadedModel& model_;
  Service& service_;
  ServiceManager& manager_;
};

}  // namespace

absl::Status ServeCommand(const ModelOptions& options, const Addresses& addresses,
                          const ServeOptions& serve) {
  const Clock::time_point start = Clock::now();
  RaiseDescriptorLimit();
  ServerOptions servers{.max_connections = serve.max_connections,
                        .header_time = FromSeconds(serve.header_timeout_seconds),
                        .client_time = FromSeconds(serve.client_timeout_seconds)};
  ASSIGN_OR_RETURN(servers.access, ChooseAccess(serve));
  for (const std::string& origin : serve.cors_origins) {
    RETURN_IF_ERROR(servers.access.AllowOrigin(std::string(absl::StripAsciiWhitespace(origin))));
  }
  ASSIGN_OR_RETURN(const std::optional<TlsFiles> tls, ChooseTls(serve));
  Service service(serve.alias.value_or(ModelName(options.model)));
  RefusalLog refusals(Log);
  HttpRoutes routes(service, refusals, servers.access);
  ASSIGN_OR_RETURN(const auto http, HttpServer::Start(addresses.http, routes, servers));
  ASSIGN_OR_RETURN(const auto grpc,
                   GrpcServer::Start(addresses.grpc, service, refusals, servers, tls));
  const std::string where =
      absl::StrFormat("http://%s and gRPC %s", http->address(), grpc->address());
  Log("listening on " + where);

  ServiceManager manager;
  ASSIGN_OR_RETURN(
      LoadedModel model,
      LoadModel(options, service, std::bind_front(&ServiceManager::NoteLoading, &manager)));
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  Log(absl::StrFormat("ready in %.1f s: %s on %s", elapsed.count(), service.model_name(), where));

  Watch watch(model, service, manager);
  absl::Status end = watch.Serve(absl::StrFormat("serving %s on %s", service.model_name(), where));
  if (absl::IsCancelled(end)) {
    watch.Drain(FromSeconds(serve.drain_timeout_seconds),
                [&] { return http->open_calls() + grpc->open_calls(); });
  } else {
    service.SetFailed(end);
  }
  model.engine->Stop();  // Ends the open requests, which the servers wait for.
  return end;
}

}  // namespace yoke
