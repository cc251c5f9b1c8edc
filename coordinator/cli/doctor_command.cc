#include <algorithm>
#include <cerrno>
#include <fstream>

#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/doctor/doctor.h"
#include "coordinator/topology/discover.h"

namespace yoke {
namespace {

absl::Status Dump(const v1::MachineReport& report, const std::string& path) {
  ASSIGN_OR_RETURN(const std::string json, ToJson(report));
  std::ofstream file(path);
  file << json << std::flush;
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path);
}

}  // namespace

absl::Status DoctorCommand(const DoctorOptions& options, bool json) {
  ASSIGN_OR_RETURN(const v1::Topology topology, DiscoverTopology());
  ASSIGN_OR_RETURN(const v1::MachineReport report,
                   ExamineMachine(topology, options.devices, {}, WasStopped));
  if (options.dump) RETURN_IF_ERROR(Dump(report, *options.dump));
  RETURN_IF_ERROR(json ? PrintJson(report) : Print(DescribeReport(report)));
  const auto failed = std::ranges::find(report.checks(), v1::VERDICT_FAILED, &v1::Check::verdict);
  if (failed == report.checks().end()) return absl::OkStatus();
  return absl::FailedPreconditionError("a check failed: " + failed->subject());
}

}  // namespace yoke
