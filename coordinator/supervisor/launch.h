// How each rank's worker is started.
#pragma once

#include <string>

#include "common/base/status.h"
#include "coordinator/supervisor/child_process.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"

namespace yoke {

// yoke-worker, beside the running executable.
absl::StatusOr<std::string> FindWorkerProgram();

// The arguments and environment of one rank, which connects to the gRPC `address`. `network` is
// set if the plan has several hosts.
Launch WorkerLaunch(const std::string& program, const std::string& address, const v1::Plan& plan,
                    int rank, const NetworkInterface& network = {});

// The hardware threads that this process may use, and no rank of `plan` does.
std::vector<int> CpusWithoutRanks(const v1::Plan& plan);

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
