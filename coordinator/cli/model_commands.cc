// The commands that open a model: serve, run and plan.
#include <chrono>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "coordinator/api/grpc_server.h"
#include "coordinator/api/http_routes.h"
#include "coordinator/api/http_server.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/loading.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/plan/describe.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kFailureCheckInterval(100);

// Returns the stop or the failure that ends the service.
absl::Status Watch(const Engine& engine) {
  while (true) {
    RETURN_IF_ERROR(CheckForStop(kFailureCheckInterval));
    RETURN_IF_ERROR(engine.status().failure);
  }
}

absl::StatusOr<std::unique_ptr<Generation>> StartReply(const Service& service,
                                                       v1::GenerateRequest request) {
  auto generation = service.Generate(request);
  if (!absl::IsFailedPrecondition(generation.status()) || request.messages_size() > 1) {
    return generation;
  }
  Log("the model has no usable chat template, so the prompt is continued as plain text");
  request.set_text(request.messages(0).content());
  request.clear_messages();
  return service.Generate(request);
}

absl::Status PrintReply(Generation& generation, ReplyPrinter& printer) {
  while (!generation.finished()) {
    RETURN_IF_ERROR(CheckForStop());
    ASSIGN_OR_RETURN(const auto response, generation.Next(kClientCheckInterval));
    if (response) RETURN_IF_ERROR(printer.Add(*response));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ServeCommand(const ModelOptions& options, const Addresses& addresses) {
  const auto start = std::chrono::steady_clock::now();
  Service service(ModelName(options.model));
  HttpRoutes routes(service);
  ASSIGN_OR_RETURN(const auto http, HttpServer::Start(addresses.http, routes));
  ASSIGN_OR_RETURN(const auto grpc, GrpcServer::Start(addresses.grpc, service));
  const std::string where =
      absl::StrFormat("http://%s and gRPC %s", http->address(), grpc->address());
  Log("listening on " + where);

  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(options, service));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  Log(absl::StrFormat("ready in %.1f s: %s on %s", elapsed.count(), service.model_name(), where));

  absl::Status end = Watch(*model.engine);
  absl::IsCancelled(end) ? service.SetStopping() : service.SetFailed(end);
  model.engine->Stop();  // Ends the open requests, which the servers wait for.
  return end;
}

absl::Status RunCommand(ModelOptions options, v1::GenerateRequest request) {
  if (!options.plan.parallel) options.plan.parallel = 1;
  if (!options.plan.conversation_cache_mib) options.plan.conversation_cache_mib = 0;
  options.logs_requests = false;  // The line would land within the reply.
  Service service(ModelName(options.model));
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(options, service));

  ReplyPrinter printer;
  ASSIGN_OR_RETURN(const auto generation, StartReply(service, std::move(request)));
  absl::Status outcome = PrintReply(*generation, printer);
  outcome.Update(printer.Finish());
  RETURN_IF_ERROR(outcome);
  if (const v1::StatusResponse status = service.Status(); status.has_experts()) {
    Log(DescribeTraffic(status.experts().traffic()));
  }
  Log(printer.Summary());
  return absl::OkStatus();
}

absl::Status PlanCommand(const ModelOptions& options, const MachineOptions& machine, bool json) {
  ASSIGN_OR_RETURN(const MachinePlan planned, PlanModel(options, machine));
  return json ? PrintJson(planned.plan) : Print(DrawPlan(planned.plan, planned.topology));
}

}  // namespace yoke
