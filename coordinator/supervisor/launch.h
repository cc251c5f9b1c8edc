// How each rank's worker is started.
#pragma once

#include <string>

#include "common/base/status.h"
#include "coordinator/supervisor/child_process.h"
#include "proto/plan.pb.h"

namespace yoke {

// yoke-worker, beside the running executable.
absl::StatusOr<std::string> FindWorkerProgram();

// The arguments and environment of one rank, which connects to the gRPC `address`.
Launch WorkerLaunch(const std::string& program, const std::string& address, const v1::Plan& plan,
                    int rank);

// While it lives, keeps this process's threads off the ranks' cores, if enough others are free.
class CoreCourtesy {
 public:
  explicit CoreCourtesy(const v1::Plan& plan);
  CoreCourtesy(const CoreCourtesy&) = delete;
  CoreCourtesy& operator=(const CoreCourtesy&) = delete;
  ~CoreCourtesy();

 private:
  std::vector<int> cpus_before_;  // Empty if nothing was changed.
};

}  // namespace yoke
