#include "coordinator/engine/open_disk_cache.h"

#include <vector>

#include "common/model/portable_layout.h"
#include "coordinator/prefix_cache/disk/disk_cache.h"
#include "coordinator/prefix_cache/disk/file_hash.h"
#include "coordinator/scheduler/limits.h"

namespace yoke {
namespace {

// Of the model, its MTP head and its vision encoder, as far as the plan uses them.
std::vector<std::filesystem::path> FilesOf(const ModelSpec& model, const v1::Plan& plan) {
  std::vector<std::filesystem::path> paths;
  const auto add = [&](const ModelFiles& files) {
    for (const MappedFile& file : files.mappings) paths.push_back(file.path());
    paths.insert(paths.end(), files.settings_paths.begin(), files.settings_paths.end());
  };
  add(*model.files);
  if (!plan.draft_head().empty() && model.draft_head->files != model.files) {
    add(*model.draft_head->files);
  }
  if (model.vision) add(*model.vision->files);
  return paths;
}

absl::StatusOr<ContentHash> HashFiles(const std::vector<std::filesystem::path>& paths,
                                      const DiskOptions& options) {
  std::vector<int64_t> starts = {0};
  for (const std::filesystem::path& path : paths) {
    std::error_code ignored;  // HashFile reports it.
    starts.push_back(starts.back() + static_cast<int64_t>(file_size(path, ignored)));
  }
  ContentHash all;
  for (size_t i = 0; i < paths.size(); ++i) {
    ASSIGN_OR_RETURN(const ContentHash hash, HashFile(paths[i], options.folder, [&](int64_t bytes) {
                       return options.on_hashing(starts[i] + bytes, starts.back());
                     }));
    all = all.Then(hash);
  }
  return all;
}

// All else that decides a node's bytes.
ContentHash HashSettings(const v1::Plan& plan, const PortableLayout& layout) {
  // The CPU back end stores keys transposed, and so cannot share pages with the CUDA back end.
  std::vector<int64_t> numbers = {kNodeFileVersion, plan.kv_int8(), plan.ranks(0).gpu() >= 0};
  for (const PortableBlock* block : {&layout.page, &layout.state}) {
    numbers.push_back(std::ssize(block->tensor_bytes));
    numbers.insert(numbers.end(), block->tensor_bytes.begin(), block->tensor_bytes.end());
  }
  ContentHash hash = ContentHash::Of(std::as_bytes(std::span(numbers)));
  if (!plan.exact()) return hash;
  // Another split rounds differently, and under --exact no reply may depend on what is cached.
  for (const v1::RankPlan& rank : plan.ranks()) {
    for (const v1::LayerShare& share : rank.layers()) {
      hash = hash.Then(ContentHash::Of(share.SerializeAsString()));
    }
  }
  return hash;
}

}  // namespace

absl::StatusOr<std::shared_ptr<DiskCache>> OpenDiskCache(const DiskOptions& options,
                                                         const ModelSpec& model,
                                                         const v1::Plan& plan) {
  const SchedulerLimits limits = SchedulerLimits::For(plan);
  if (!limits.reuses_prefixes || (limits.has_state && limits.checkpoints == 0)) {
    options.warn(limits.reuses_prefixes
                     ? "--conversation-dir is not used, since this model resumes only at "
                       "checkpoints, and --conversation-cache-mib has no room for one"
                     : "--conversation-dir is not used, since --exact reuses no prompt here");
    return nullptr;
  }
  ASSIGN_OR_RETURN(std::unique_ptr<NodeFolder> folder,
                   NodeFolder::Open(options.folder, options.budget_bytes, options.warn));
  ASSIGN_OR_RETURN(const PortableLayout layout, LayOutPortably(model, plan));
  ASSIGN_OR_RETURN(const ContentHash weights, HashFiles(FilesOf(model, plan), options));
  return DiskCache::Start(std::move(folder), weights.Then(HashSettings(plan, layout)),
                          layout.buffers());
}

}  // namespace yoke
