// Blocks describe themselves by emitting ops into a builder, and by asking it for their weights,
// caches, state and activations. All of a rank's sizes follow from those requests.
#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/base/arithmetic.h"
#include "common/program/packer.h"
#include "common/program/program.h"
#include "common/program/weights.h"

namespace yoke {

// Builds all of one rank's programs, one after another. They share its memory: the same weights,
// or the same name in the same layer, get the same place however often they are asked for.
class ProgramBuilder {
 public:
  // Frees, when it ends, the Rows that were taken since it began.
  class Scope {
   public:
    explicit Scope(ProgramBuilder& builder) : used_(builder.working_), before_(used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { used_ = before_; }

   private:
    int& used_;
    int before_;
  };

  explicit ProgramBuilder(KvType kv_type) : kv_type_(kv_type) {}

  // Frees all Rows.
  void BeginSegment(const char* name, int layer = -1);
  void Emit(Op op) { program_.ops.push_back(std::move(op)); }
  // Returns what was emitted since the last call.
  Program Finish();

  // Weights. An empty source gives an empty result.
  op::Matrix Matrix(WeightSource source);
  std::vector<op::Matrix> Matrices(std::initializer_list<WeightSource> sources);  // Less the empty.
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

  // Activations. Rows are padded so that each is aligned for wide loads, unless they must not be.
  op::Rows Rows(int width) { return UnpaddedRows(RoundUp(width, 4)); }
  op::Rows UnpaddedRows(int width);
  op::Rows LookedUp(int width);

  // Emits a NormGemm into new Rows, and returns those.
  op::Rows Project(const op::Normed& input, std::initializer_list<WeightSource> matrices,
                   op::Vector bias = {});

  int layer() const { return layer_; }
  int64_t page_bytes() const { return page_.bytes(); }    // For kPageTokens tokens.
  int64_t state_bytes() const { return state_.bytes(); }  // For one sequence.
  // Ends the builder's use.
  WeightsLayout TakeWeights();

 private:
  struct WeightKey {
    const std::byte* data;
    int rows, columns;
    WeightLoad::Form form;
    float scale;

    bool operator==(const WeightKey&) const = default;
    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const WeightKey& key) {
      return Hash::combine(std::move(hash), key.data);
    }
  };

  int64_t Place(WeightLoad load, int64_t bytes);
  int64_t Keep(std::string_view name, Packer& memory, int64_t bytes);

  KvType kv_type_;
  Program program_;
  int layer_ = -1;
  int working_ = 0;  // Floats in each row that are in use.

  WeightsLayout weights_;
  std::vector<std::span<const float>> constants_;
  Packer device_, host_, page_, state_;
  absl::flat_hash_map<WeightKey, int64_t> placed_;
  absl::flat_hash_map<std::pair<int, std::string_view>, int64_t> kept_;
};

}  // namespace yoke
