// Blocks describe themselves by emitting ops into a builder, and by asking it for their weights,
// caches, state and activations. All of a rank's sizes follow from those requests.
#pragma once

#include <initializer_list>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "common/base/arithmetic.h"
#include "common/program/packer.h"
#include "common/program/program.h"
#include "common/program/weights.h"

namespace yoke {

// Which part of a cache or state a rank holds: its memory is `repeats` times these units of the
// whole, end to end. Without units, every rank that has it has all of it.
struct CacheShard {
  std::vector<Interval> units;
  int repeats = 1;
};

// A part of each KV page, or of each sequence's recurrent state.
struct KeptTensor {
  int layer;
  std::string_view name;
  bool is_paged;
  int64_t offset_bytes, bytes;
  CacheShard shard;
  int writer = layer;  // Another layer in a rank's copy of a shared cache.
};

// Builds all of one rank's programs, one after another. They share its memory: the same weights,
// or the same name in the same layer, get the same place however often they are asked for.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(KvType kv_type) : kv_type_(kv_type) {}

  // Frees all Rows.
  void BeginSegment(const char* name, int layer = -1);
  void Emit(Op op) { program_.ops.push_back(std::move(op)); }
  // Returns what was emitted since the last call.
  Program Finish() { return std::exchange(program_, {}); }

  // Weights. An empty source gives an empty result.
  op::Matrix Matrix(WeightSource source);
  // Some of the matrices, each of so many `rows`, that lie one below the other in `stack`.
  std::vector<op::Matrix> Stack(const TensorView& stack, Interval matrices, int rows);
  op::Vector Vector(WeightSource source, float scale = 1);
  op::Vector Integers(const TensorView& table);
  // Computed values, which must outlive the layout's loading. Equal ones are stored once.
  op::Vector Constants(std::span<const float> values);
  // A step reads only a few rows of it, so it may lie on the host, unless the device has it anyway.
  op::Matrix EmbeddingTable(const TensorView& table, bool prefers_host);
  // Completes `shard` with its slots, for the present layer.
  const ExpertShard& Experts(ExpertShard shard, bool is_offloaded);

  // What a sequence keeps, in the present layer.
  op::PagedCache PagedCache(std::string_view name, int tables, int width, int ratio = 1);
  op::State State(std::string_view name, int64_t floats);
  op::History History(std::string_view name, op::Rows rows, int width, int length);
  // What a PagedCache would hold, in the same number format, for the last `length` tokens only.
  op::History SlidingWindow(std::string_view name, int tables, int width, int length);
  // A cache that a run of layers reads, from `source` on. Each rank has a copy, which the first of
  // its layers to ask for it must write.
  struct SharedCache {
    op::PagedCache cache;
    bool is_written_here;
  };
  SharedCache ShareCache(int source, std::string_view name, int width, int ratio);
  // Says that the rank has only a part of one of the above.
  void NoteShard(std::string_view name, CacheShard shard) { Kept(name)->shard = std::move(shard); }

  // Activations. Rows are padded so that each is aligned for wide loads, unless they must not be.
  op::Rows Rows(int width) { return UnpaddedRows(RoundUp(width, 4)); }
  op::Rows UnpaddedRows(int width);
  op::Rows LookedUp(int width) { return {op::Buffer::kLookedUp, program_.looked_up_width = width}; }
  // Frees the Rows that `emit` takes, when it returns.
  void Scoped(absl::FunctionRef<void()> emit);

  // Emits a NormGemm of the matrices that are not empty into new Rows, and returns those.
  op::Rows Project(const op::Normed& input, std::initializer_list<WeightSource> matrices,
                   op::Vector bias = {});

  int layer() const { return layer_; }
  int64_t page_bytes() const { return page_.bytes(); }    // For kPageTokens tokens.
  int64_t state_bytes() const { return state_.bytes(); }  // For one sequence.
  const std::vector<KeptTensor>& kept() const { return kept_; }
  // Ends the builder's use.
  WeightsLayout TakeWeights();

 private:
  // The first weight's address, rows, columns, form and scale.
  using WeightKey = std::tuple<const std::byte*, int, int, WeightLoad::Form, float>;

  int64_t Place(WeightLoad load, int64_t bytes);
  int64_t Keep(std::string_view name, bool is_paged, int64_t bytes);
  std::vector<KeptTensor>::iterator Kept(std::string_view name);

  KvType kv_type_;
  Program program_;
  int layer_ = -1;
  int working_ = 0;  // Floats in each row that are in use.

  WeightsLayout weights_;
  std::vector<std::span<const float>> constants_;
  Packer device_, host_, page_, state_;
  absl::flat_hash_map<WeightKey, int64_t> placed_;
  std::vector<KeptTensor> kept_;
};

}  // namespace yoke
