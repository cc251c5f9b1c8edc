#include <string_view>

#include "worker/models/model.h"

namespace yoke {
namespace {

struct Entry {
  std::string_view architecture;
  std::unique_ptr<Model> (*load)(const ModelSource&);
};

// Architectures that differ only in what ModelSpec says share their wiring.
constexpr Entry kRegistry[] = {
    {"llama", LoadLlama},
    {"qwen3", LoadLlama},
    {"qwen3moe", LoadQwen3Moe},
    {"granitemoe", LoadQwen3Moe},
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const ModelSpec& spec, const WeightsLayout& layout,
                                                 WeightLoader& loader) {
  for (const Entry& entry : kRegistry) {
    if (entry.architecture != spec.architecture) continue;
    return entry.load(
        {spec, layout, loader,
         loader.Store<float>(spec.rope_frequencies, layout.frequencies_offset_bytes)});
  }
  return absl::UnimplementedError("the worker has no model for the architecture " +
                                  spec.architecture);
}

}  // namespace yoke
