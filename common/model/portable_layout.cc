#include "common/model/portable_layout.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <tuple>

#include "common/model/rank_layout.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

// One rank's part of a tensor. A tensor that is not sharded is a single unit.
struct Part {
  int rank = 0;
  int64_t offset_bytes = 0;
  std::vector<Interval> units;
  int repeats = 1;
  int64_t unit_bytes = 0;
};

Part PartOf(int rank, const KeptTensor& tensor) {
  Part part = {rank, tensor.offset_bytes, tensor.shard.units, tensor.shard.repeats};
  if (part.units.empty()) part.units = {{0, 1}};
  int64_t count = 0;
  for (const Interval units : part.units) count += int64_t{part.repeats} * units.size();
  YOKE_CHECK(tensor.bytes % count == 0);
  part.unit_bytes = tensor.bytes / count;
  return part;
}

void Append(PortableRange range, std::vector<PortableRange>& ranges) {
  if (!ranges.empty()) {
    PortableRange& last = ranges.back();
    if (last.own_offset + last.bytes == range.own_offset &&
        last.portable_offset + last.bytes == range.portable_offset) {
      last.bytes += range.bytes;
      return;
    }
  }
  ranges.push_back(range);
}

void AddTensor(const std::vector<Part>& parts, PortableBlock& block) {
  const int64_t unit_bytes = parts.front().unit_bytes;
  int whole = 0;
  for (const Part& part : parts) {
    for (const Interval units : part.units) whole = std::max(whole, units.end);
  }
  std::vector<bool> is_exported(size_t{1} * parts.front().repeats * whole);
  for (const Part& part : parts) {
    YOKE_CHECK(part.unit_bytes == unit_bytes && part.repeats == parts.front().repeats);
    PortableShard& shard = block.ranks[part.rank];
    int64_t own_offset = part.offset_bytes;
    const auto add_unit = [&](int64_t index) {
      const PortableRange range = {own_offset, block.bytes + index * unit_bytes, unit_bytes};
      Append(range, shard.imports);
      if (!is_exported[index]) Append(range, shard.exports);
      is_exported[index] = true;
      own_offset += unit_bytes;
    };
    for (int64_t repeat = 0; repeat < part.repeats; ++repeat) {
      for (const Interval units : part.units) {
        for (int unit = units.begin; unit < units.end; ++unit) add_unit(repeat * whole + unit);
      }
    }
  }
  block.bytes += block.tensor_bytes.emplace_back(std::ssize(is_exported) * unit_bytes);
}

}  // namespace

absl::StatusOr<PortableLayout> LayOutPortably(const ModelSpec& model, const v1::Plan& plan) {
  // A layer's sharded tensors come first, as in a rank's pages, so one rank's page is one copy.
  std::map<std::tuple<bool, int, bool, std::string_view>, std::vector<Part>> tensors;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    ASSIGN_OR_RETURN(const RankLayout layout, LayOutRank(model, plan, rank));
    for (const KeptTensor& tensor : layout.kept) {
      // Without checkpoints, a slot's state is only the draft head's scratch.
      if (!tensor.is_paged && !model.has_state) continue;
      tensors[{tensor.is_paged, tensor.layer, tensor.shard.units.empty(), tensor.name}].push_back(
          PartOf(rank, tensor));
    }
  }
  PortableLayout layout;
  for (PortableBlock* block : {&layout.page, &layout.state}) block->ranks.resize(plan.ranks_size());
  for (const auto& [key, parts] : tensors) {
    AddTensor(parts, std::get<0>(key) ? layout.page : layout.state);
  }
  return layout;
}

}  // namespace yoke
