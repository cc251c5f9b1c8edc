#include "coordinator/cli/quant_speeds.h"

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "coordinator/plan/planner.h"

namespace yoke {

absl::StatusOr<v1::Plan> QuantSpeeds::Plan(const std::string& path) {
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(path));
  if (first_) return MakePlan(first_->topology, model, options_, first_->rates);
  ASSIGN_OR_RETURN(first_, PlanToShow(model, options_, machine_));
  return first_->plan;
}

std::string QuantSpeeds::Describe(const std::string& path) {
  const absl::StatusOr<v1::Plan> plan = Plan(path);
  if (absl::IsResourceExhausted(plan.status())) return "does not fit";
  if (!plan.ok()) return std::string(absl::StripPrefix(plan.status().message(), path + ": "));
  const v1::Prediction& prediction = plan->prediction();
  return absl::StrFormat("predicted to decode at %.0f tokens/s, and to read prompts at %.0f",
                         1 / prediction.decode_steps(0).seconds(),
                         prediction.prompt_tokens() / prediction.prompt_seconds());
}

}  // namespace yoke
