// Predicts speeds for the list of a repository's quantisations.
#pragma once

#include <optional>
#include <string>

#include "coordinator/cli/planning.h"

namespace yoke {

// The machine is measured once, with the first model that fits it.
class QuantSpeeds {
 public:
  QuantSpeeds(PlanOptions options, MachineOptions machine)
      : options_(std::move(options)), machine_(std::move(machine)) {}

  // One line about the model at `path`: its speeds, or why it cannot run. It needs only headers.
  std::string Describe(const std::string& path);

 private:
  absl::StatusOr<v1::Plan> Plan(const std::string& path);

  PlanOptions options_;
  MachineOptions machine_;
  std::optional<MachinePlan> first_;
};

}  // namespace yoke
