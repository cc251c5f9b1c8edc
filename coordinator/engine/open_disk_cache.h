// Sets up the conversation folder for one model and plan.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "proto/plan.pb.h"

namespace yoke {

class DiskCache;

struct DiskOptions {
  std::filesystem::path folder;
  int64_t budget_bytes = 0;
  std::function<void(const std::string&)> warn;  // Called from any thread.
  // Gets the bytes that have been hashed, and those of all files. Its failure is passed on.
  std::function<absl::Status(int64_t, int64_t)> on_hashing;
};

// For EngineOptions::disk. The first time that it meets a model's files, it reads all of them.
// Gives null, with a warning, if the plan rules out reusing prompts.
absl::StatusOr<std::shared_ptr<DiskCache>> OpenDiskCache(const DiskOptions& options,
                                                         const ModelSpec& model,
                                                         const v1::Plan& plan);

}  // namespace yoke
