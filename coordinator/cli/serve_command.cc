#include <sys/resource.h>

#include <chrono>
#include <functional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "coordinator/api/grpc_server.h"
#include "coordinator/api/http_routes.h"
#include "coordinator/api/http_server.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/hosts.h"
#include "coordinator/cli/model_host.h"
#include "coordinator/cli/service_manager.h"
#include "coordinator/cli/stop_signals.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kCheckInterval(100);

absl::StatusOr<Access> ChooseAccess(const ServeOptions& options) {
  const std::optional<std::string> path =
      options.api_key_file ? options.api_key_file : FindCredential("api-key");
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

// --mmproj or --mtp is for the first model, unless it is "off". Another has its own, or looks.
std::string CompanionOf(const std::string& model, const std::vector<NamedFile>& added,
                        const std::string& of_first) {
  const auto own = std::ranges::find(added, model, &NamedFile::name);
  if (own != added.end()) return own->file;
  return of_first == "off" ? "off" : "auto";
}

std::vector<ModelOptions> ListModels(const ModelOptions& first, const ServeOptions& serve) {
  std::vector<ModelOptions> models = {first};
  for (const auto& [name, file] : serve.added_models) {
    ModelOptions& options = models.emplace_back(first);
    options.model = file;
    options.mmproj = CompanionOf(name, serve.added_mmprojs, first.mmproj);
    options.mtp = CompanionOf(name, serve.added_mtps, first.mtp);
  }
  std::vector<std::string> named;
  for (const ModelOptions& model : models) named.insert(named.end(), {model.mmproj, model.mtp});
  for (ModelOptions& model : models) model.named_files = named;
  return models;
}

// The server, from when it is ready until it stops.
class Watch {
 public:
  Watch(ModelHost& host, Service& service, ServiceManager& manager, std::string addresses)
      : host_(host), service_(service), manager_(manager), addresses_(std::move(addresses)) {}

  // Returns the stop or the failure that ends the service.
  absl::Status Serve() {
    manager_.NoteReady(Summarise(service_.Status()));
    while (true) {
      RETURN_IF_ERROR(CheckForStop(kCheckInterval));
      RETURN_IF_ERROR(Look());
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
           Look().ok()) {
    }
  }

 private:
  absl::Status Look() {
    RETURN_IF_ERROR(host_.Poll());
    const v1::StatusResponse status = service_.Status();
    if (host_.is_changing()) {
      v1::Progress progress = status.progress();
      if (progress.activity().empty()) progress.set_activity("changing the model");
      manager_.NoteSwapping(progress);
      return absl::OkStatus();
    }
    const std::optional<EngineStatus>& engine = host_.engine_status();
    engine ? manager_.NotePulses(engine->pulses) : manager_.NoteUnloaded();
    manager_.SetStatus(Summarise(status));
    return absl::OkStatus();
  }

  std::string Summarise(const v1::StatusResponse& status) const {
    switch (status.state()) {
      case v1::STATE_STOPPING:
        return "finishing the open requests";
      case v1::STATE_RECOVERING:
        return "restarting the ranks: " + status.error();
      case v1::STATE_UNLOADED:
        return "no model is loaded; listening on " + addresses_;
      default:
        return absl::StrFormat("serving %s on %s", status.model(), addresses_);
    }
  }

  ModelHost& host_;
  Service& service_;
  ServiceManager& manager_;
  const std::string addresses_;
};

}  // namespace

std::vector<std::string> ServedNames(const ModelOptions& first, const ServeOptions& serve) {
  std::vector<std::string> names = {serve.alias.value_or(ModelName(first.model))};
  for (const NamedFile& added : serve.added_models) names.push_back(added.name);
  return names;
}

absl::Status ServeCommand(ModelOptions options, const Addresses& addresses,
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
  ASSIGN_OR_RETURN(options.cluster, OpenCluster(options, serve));
  Service service(ServedNames(options, serve),
                  {{serve.sampling, serve.chat_template_kwargs}, options.max_queue});
  RefusalLog refusals(Log);
  HttpRoutes routes(service, refusals, servers.access);
  ASSIGN_OR_RETURN(const auto http, HttpServer::Start(addresses.http, routes, servers));
  ASSIGN_OR_RETURN(const auto grpc,
                   GrpcServer::Start(addresses.grpc, service, refusals, servers, tls));
  const std::string where =
      absl::StrFormat("http://%s and gRPC %s", http->address(), grpc->address());
  Log("listening on " + where);

  ServiceManager manager;
  std::optional<std::chrono::milliseconds> idle_limit;
  if (serve.idle_unload_seconds) idle_limit = FromSeconds(*serve.idle_unload_seconds);
  // It goes before the servers do, and so ends the open requests that they wait for.
  ModelHost host(ListModels(options, serve), idle_limit, service);
  RETURN_IF_ERROR(host.Start(std::bind_front(&ServiceManager::NoteLoading, &manager)));
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  Log(absl::StrFormat("ready in %.1f s: %s on %s", elapsed.count(),
                      absl::StrJoin(service.names(), ", "), where));

  Watch watch(host, service, manager, where);
  absl::Status end = watch.Serve();
  if (absl::IsCancelled(end)) {
    watch.Drain(FromSeconds(serve.drain_timeout_seconds),
                [&] { return http->open_calls() + grpc->open_calls(); });
  } else {
    service.SetFailed(end);
  }
  return end;
}

}  // namespace yoke
