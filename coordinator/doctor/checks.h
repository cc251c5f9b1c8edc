// What can be said about a machine without running anything on it.
#pragma once

#include <filesystem>
#include <string>

#include "proto/machine_report.pb.h"

namespace yoke {

void AddCheck(v1::MachineReport& report, v1::Verdict verdict, const std::string& subject,
              const std::string& finding, const std::string& remedy = "");

// Each of these judges the report's topology. `root` holds proc/ and dev/.
void CheckGpus(v1::MachineReport& report);
void CheckNuma(const std::filesystem::path& root, v1::MachineReport& report);
void CheckLimits(const std::filesystem::path& root, v1::MachineReport& report);

}  // namespace yoke
