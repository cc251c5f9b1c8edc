#include <string_view>

#include "worker/models/model.h"

namespace yoke {
namespace {

struct Entry {
  std::string_view architecture;
  LoadedModel (*load)(const ModelSource&);
};

// Architectures that differ only in what ModelSpec says share their wiring.
constexpr Entry kRegistry[] = {
    {"llama", LoadLlama},         {"qwen3", LoadLlama},         {"qwen3moe", LoadQwen3Moe},
    {"granitemoe", LoadQwen3Moe}, {"qwen35moe", LoadQwen35Moe}, {"qwen4exp", LoadQwen4Exp},
    {"deepseek4", LoadDeepSeek4}, {"granite", LoadLlama},
};

}  // namespace

ModelSource MakeSource(const ModelSpec& spec, const WeightsLayout& layout, WeightLoader& loader,
                       const std::vector<int>& cpus) {
  const auto store = [&](const RopeSpec& rope, int64_t offset_bytes) {
    return rowwise::Rope{
        .frequencies = loader.Store<float>(rope.frequencies, offset_bytes),
        .count = rope.turned_values() / 2,
        .pairs = spec.rope_adjacent_pairs ? RopePairs::kAdjacent : RopePairs::kHalves,
        .magnitude = rope.magnitude,
        .row_pairs = spec.vision ? spec.vision->row_pairs : 0,
        .column_pairs = spec.vision ? spec.vision->column_pairs : 0};
  };
  return {spec,
          layout,
          loader,
          cpus,
          store(spec.rope, layout.frequencies_offset_bytes),
          store(spec.compressed.rope, layout.compressed_frequencies_offset_bytes)};
}

LoadedModel LoadModel(const ModelSource& source) {
  for (const Entry& entry : kRegistry) {
    if (entry.architecture == source.spec.architecture) return entry.load(source);
  }
  return absl::UnimplementedError("the worker has no model for the architecture " +
                                  source.spec.architecture);
}

}  // namespace yoke
