#include "worker/offload/host_expert_store.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>
#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

constexpr int kBands = 4;  // Of an expert's rows, so that few experts still occupy many threads.

// Calls visit(matrix, its offset in a slot) for each of the three.
template <typename Expert, typename Visit>
void ForEachPart(Expert& expert, const Experts& shape, const Visit& visit) {
  visit(expert.gate, shape.gate.offset_bytes);
  visit(expert.up, shape.up.offset_bytes);
  visit(expert.down, shape.down.offset_bytes);
}

// With the biases and scales where they lie in the file.
Experts ShapeOnHost(const ExpertShard& shard) {
  Experts shape = ShapeOfExperts(shard.slot, shard.activation);
  const auto add_tables = [](ExpertPart& part, const TensorView& biases, const TensorView& scales) {
    part.biases = reinterpret_cast<const float*>(biases.data);
    part.bias_stride = static_cast<int>(biases.row_stride_bytes / sizeof(float));
    part.scales = reinterpret_cast<const float*>(scales.data);
  };
  add_tables(shape.gate, shard.biases.gate, shard.scales.gate);
  add_tables(shape.up, shard.biases.up, shard.scales.up);
  add_tables(shape.down, shard.biases.down, shard.scales.down);
  return shape;
}

}  // namespace

void CountBytes(Tier tier, int64_t bytes, v1::ExpertTraffic& traffic) {
  switch (tier) {
    case Tier::kVram:
      return traffic.set_vram_bytes(traffic.vram_bytes() + bytes);
    case Tier::kHot:
      return traffic.set_hot_bytes(traffic.hot_bytes() + bytes);
    case Tier::kCold:
      return traffic.set_cold_bytes(traffic.cold_bytes() + bytes);
    case Tier::kFile:
      return traffic.set_file_bytes(traffic.file_bytes() + bytes);
  }
}

absl::StatusOr<HostExpertStore> HostExpertStore::Load(const OffloadSource& source,
                                                      std::shared_ptr<cpu::ThreadPool> threads) {
  HostExpertStore store(source, std::move(threads));
  store.Rank(source.popularity);
  store.Assign(source.rank.tiers());
  if (std::ranges::any_of(store.ranking_,
                          [&](int id) { return store.TierOf(id) == Tier::kFile; })) {
    ASSIGN_OR_RETURN(store.reader_, FileReader::Open(store.files_->mappings));
  }
  RETURN_IF_ERROR(store.FillPool(source, Tier::kHot, "hot", source.rank.numa_node()));
  RETURN_IF_ERROR(store.FillPool(source, Tier::kCold, "cold", source.rank.cold_node()));
  RETURN_IF_ERROR(store.status());
  return store;
}

HostExpertStore::HostExpertStore(const OffloadSource& source,
                                 std::shared_ptr<cpu::ThreadPool> threads)
    : files_(source.model.files),
      threads_(std::move(threads)),
      hidden_(source.model.hidden),
      layer_experts_(source.model.experts),
      popularity_(source.model.layers.size() * layer_experts_),
      tiers_(popularity_.size(), Tier::kFile),
      weights_(popularity_.size()),
      locked_(popularity_.size()) {
  for (const ExpertShard& shard : source.layout.weights.experts) {
    const int first_id = static_cast<int>(layers_.size()) * layer_experts_;
    layers_.push_back({shard.held, shard.shared, first_id, shard.slot.bytes, ShapeOnHost(shard)});
    const auto format_of = [](const Layer& layer) {
      const Experts& shape = layer.shape;
      return std::tuple(shape.gate.type, shape.up.type, shape.down.type, shape.width);
    };
    const auto alike = std::ranges::find(layers_, format_of(layers_.back()), format_of);
    layers_.back().format = static_cast<int>(alike - layers_.begin()) + 1;
    for (const Interval range : {shard.held, shard.shared}) {
      for (int expert = range.begin; expert < range.end; ++expert) {
        const auto [gate, up, down] = shard.all[expert].Cut(shard.columns);
        weights_[first_id + expert] = {ToHostMatrix(gate), ToHostMatrix(up), ToHostMatrix(down)};
      }
    }
  }
  in_file_ = weights_;
}

// Equally popular experts take turns by layer, so that every layer gets its part of each tier.
void HostExpertStore::Rank(std::span<const int64_t> uses) {
  for (const Layer& layer : layers_) {
    for (int expert = layer.held.begin; expert < layer.held.end; ++expert) {
      ranking_.push_back(layer.first_id + expert);
    }
    if (uses.size() != popularity_.size()) continue;
    const std::span<const int64_t> own = uses.subspan(layer.first_id, layer_experts_);
    const auto all = static_cast<float>(std::max<int64_t>(std::reduce(own.begin(), own.end()), 1));
    std::ranges::transform(own, popularity_.begin() + layer.first_id,
                           [=](int64_t rows) { return static_cast<float>(rows) / all; });
  }
  std::ranges::sort(ranking_, {}, [&](int id) {
    return std::tuple(-popularity_[id], id % layer_experts_ - LayerOf(id).held.begin, id);
  });
}

void HostExpertStore::Assign(const v1::ExpertTiers& sizes) {
  std::array room = {sizes.cache().resident_bytes(), sizes.hot_bytes(), sizes.cold_bytes()};
  for (const int id : ranking_) {
    const int64_t bytes = LayerOf(id).slot_bytes;
    auto* tier = std::ranges::find_if(room, [=](int64_t left) { return left >= bytes; });
    tiers_[id] = static_cast<Tier>(tier - room.begin());
    if (tier != room.end()) *tier -= bytes;
  }
}

// Each layer's experts are page-locked separately.
absl::Status HostExpertStore::FillPool(const OffloadSource& source, Tier tier,
                                       const std::string& name, int node) {
  std::vector<std::vector<int>> members(layers_.size());
  for (int id = 0; id < ids(); ++id) {
    if (tiers_[id] == tier) members[id / layer_experts_].push_back(id);
  }
  const auto bytes_of = [&](const std::vector<int>& ids) {
    return ids.empty()
               ? 0
               : RoundUp(std::ssize(ids) * LayerOf(ids[0]).slot_bytes, HostPools::kPageBytes);
  };
  const int64_t bytes =
      std::transform_reduce(members.begin(), members.end(), int64_t{0}, std::plus(), bytes_of);
  ASSIGN_OR_RETURN(const HostPools::Pool pool, source.pools.Map(name, bytes, node));
  if (tier == Tier::kCold && !pool.is_bound) {  // It would crowd the rank's own node.
    std::ranges::replace(tiers_, Tier::kCold, Tier::kFile);
    return absl::OkStatus();
  }

  std::byte* piece = pool.data;
  for (const std::vector<int>& ids : members) {
    if (ids.empty()) continue;
    const Layer& layer = LayerOf(ids[0]);
    std::vector<std::byte*> slots(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) slots[i] = piece + i * layer.slot_bytes;
    Copy(ids, slots);
    source.loader.NoteLoaded(bytes_of(ids));
    const std::byte* locked = source.pools.Lock(piece, bytes_of(ids));
    for (size_t i = 0; i < ids.size(); ++i) {
      PutInSlot(ids[i], slots[i], locked != nullptr ? locked + i * layer.slot_bytes : nullptr);
    }
    piece += bytes_of(ids);
  }
  return absl::OkStatus();
}

void HostExpertStore::PutInSlot(int id, const std::byte* slot, const std::byte* locked) {
  ForEachPart(weights_[id], LayerOf(id).shape, [&](HostMatrix& matrix, int64_t offset_bytes) {
    matrix.data = slot + offset_bytes;
    matrix.row_stride_bytes = RowBytes(matrix);
  });
  locked_[id] = locked;
}

void HostExpertStore::Replace(std::span<const int> victims, std::span<const int> ids) {
  std::vector<std::byte*> slots;
  for (const int victim : victims) {
    slots.push_back(const_cast<std::byte*>(weights_[victim].gate.data));
    weights_[victim] = in_file_[victim];
  }
  Copy(ids, slots);
  for (size_t i = 0; i < ids.size(); ++i) {
    PutInSlot(ids[i], slots[i], std::exchange(locked_[victims[i]], nullptr));
    std::swap(tiers_[ids[i]], tiers_[victims[i]]);
  }
}

Experts HostExpertStore::Hosted(const Layer& layer) const {
  Experts experts = layer.shape;
  experts.hosted = &weights_[layer.first_id];
  return experts;
}

void HostExpertStore::Copy(std::span<const int> ids, std::span<std::byte* const> slots) const {
  int pieces = 0;
  for (const int id : ids) pieces = std::max(pieces, Pieces(id));
  threads_->Run(pieces * static_cast<int>(ids.size()), [&](int task, int /*thread*/) {
    const int id = ids[task / pieces];
    if (task % pieces < Pieces(id)) CopyPiece(id, slots[task / pieces], task % pieces);
  });
}

void HostExpertStore::CopyAlone(int id, std::byte* slot) const {
  for (int piece = 0; piece < Pieces(id); ++piece) CopyPiece(id, slot, piece);
}

bool HostExpertStore::UsesReader(int id) const {
  return lacks_ram() && weights_[id].gate.data == in_file_[id].gate.data;
}

int HostExpertStore::Pieces(int id) const {
  if (!UsesReader(id)) return kBands;
  const auto& [gate, up, down] = in_file_[id];
  return FileReader::Pieces(gate) + FileReader::Pieces(up) + FileReader::Pieces(down);
}

void HostExpertStore::CopyPiece(int id, std::byte* slot, int piece) const {
  ForEachPart(weights_[id], LayerOf(id).shape, [&](const HostMatrix& matrix, int64_t offset) {
    if (UsesReader(id)) {
      const int pieces = FileReader::Pieces(matrix);
      if (piece >= 0 && piece < pieces) reader_->Read(matrix, piece, slot + offset);
      piece -= pieces;
      return;
    }
    const int64_t row_bytes = RowBytes(matrix);
    const int end = matrix.rows * (piece + 1) / kBands;
    const int step = row_bytes == matrix.row_stride_bytes ? end : 1;
    for (int row = matrix.rows * piece / kBands; row < end; row += step) {
      std::copy_n(matrix.data + row * matrix.row_stride_bytes,
                  std::min(step, end - row) * row_bytes, slot + offset + row * row_bytes);
    }
  });
}

void HostExpertStore::LoadSlot(Backend& backend, int id, std::byte* slot) const {
  ForEachPart(weights_[id], LayerOf(id).shape, [&](const HostMatrix& matrix, int64_t offset) {
    backend.LoadMatrix(matrix, slot + offset);
  });
}

void HostExpertStore::ReadAheadAfter(const Layer& layer, int choices) const {
  const size_t next = layer.first_id / layer_experts_ + 1;
  if (!UsesMost(choices) || next == layers_.size()) return;
  ReadAhead(layers_[next], layers_[next].held);
}

void HostExpertStore::ReadAhead(const Layer& layer, Interval range) const {
  for (int id = layer.first_id + range.begin; id < layer.first_id + range.end; ++id) {
    if (tiers_[id] != Tier::kFile) continue;
    ForEachPart(weights_[id], layer.shape, [](const HostMatrix& matrix, int64_t /*offset*/) {
      const size_t skew = reinterpret_cast<uintptr_t>(matrix.data) % HostPools::kPageBytes;
      madvise(const_cast<std::byte*>(matrix.data) - skew,
              skew + (matrix.rows - 1) * matrix.row_stride_bytes + RowBytes(matrix), MADV_WILLNEED);
    });
  }
}

}  // namespace yoke
