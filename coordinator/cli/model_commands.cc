// `yoke run` and `yoke plan`.
#include <memory>
#include <utility>

#include "common/files/small_file.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/loading.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/program_listing.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {
namespace {

absl::StatusOr<std::unique_ptr<Generation>> StartReply(const Service& service,
                                                       v1::GenerateRequest request) {
  auto generation = service.Generate(request);
  if (!absl::IsFailedPrecondition(generation.status()) || request.messages_size() > 1 ||
      !request.messages(0).images().empty()) {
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

absl::Status RunCommand(ModelOptions options, v1::GenerateRequest request,
                        const std::vector<std::string>& image_files) {
  for (const std::string& path : image_files) {
    v1::Image& image = *request.mutable_messages()->rbegin()->add_images();
    ASSIGN_OR_RETURN(*image.mutable_data(), ReadSmallFile(path, kMaxImageBytes));
  }
  if (image_files.empty() && options.mmproj == "auto") options.mmproj = "off";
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

absl::Status PlanCommand(const ModelOptions& options, const MachineOptions& machine, bool json,
                         bool lists_programs) {
  ASSIGN_OR_RETURN(const PlannedModel planned, PlanModel(options, machine));
  const MachinePlan& on = planned.machine;
  if (json) return PrintJson(on.plan);
  std::string text = DrawPlan(on.plan, on.topology);
  if (lists_programs) {
    text += ListPrograms({on.topology, planned.model, options.plan, on.rates}, on.plan);
  }
  return Print(text);
}

}  // namespace yoke
