// A thread block of the GEMV, which multiplies some rows of a matrix by one vector, or by a few.
//
// A decode step is a chain of small GEMVs, so latency counts as much as bandwidth. A block
// therefore requests all the weights that it has room for, and does whatever else it can, before it
// waits for the previous kernel. A row's sum has one order whatever the block's shape.
#pragma once

#include "kernels/cuda/gemm/staged_input.cuh"
#include "kernels/cuda/gemm/staged_rows.cuh"

namespace yoke::cuda {

// Leaves a sum, or else only `value`. An element has one writer, so the atomic is deterministic. It
// only saves waiting for a load.
YOKE_DEVICE void Accumulate(float* sum, float value, bool keep) {
  __builtin_assume(__isGlobal(sum));
  if (keep) {
    atomicAdd(sum, value);
  } else {
    *sum = value;
  }
}

// Look-ups at random are about twice as quick in shared memory as through the L1 cache.
template <typename Format>
YOKE_DEVICE uint32_t* SharedCodebook() {
  static_assert(sizeof(formats::kIq3Xxs) + sizeof(formats::kIq3S) == kCodebookBytes);
  return Shared<uint32_t>(Format::kType == WeightType::kIQ3_XXS ? 0 : sizeof(formats::kIq3Xxs));
}

template <GemvForm kForm>
class GemvBlock {
 public:
  static constexpr bool kMany = kForm == GemvForm::kManyInputs;
  // On a multiprocessor. Tiles take all of its shared memory, and so may have all of its registers.
  static constexpr int kResident = kForm == GemvForm::kTiles ? 1 : 2;

  // A spare thread has the branch of its warp's first.
  static YOKE_DEVICE bool IsLastBranch(const GemvShape& shape) {
    return threadIdx.x >= shape.last_branch_thread;
  }

  // `weights` are those of the thread's branch. Ends with a barrier.
  YOKE_DEVICE GemvBlock(const GemvShape& shape, const GemvWeights& weights, int block,
                        int branches = 1)
      : shape_(shape),
        weights_(weights),
        branch_(IsLastBranch(shape) ? branches - 1
                                    : min(threadIdx.x / shape.branch_threads, branches - 2)),
        thread_(threadIdx.x -
                (IsLastBranch(shape) ? shape.last_branch_thread : branch_ * shape.branch_threads)),
        staged_(shape, weights, block, branch_, thread_),
        first_unit_(Unit::Number(thread_ / kTeamLanes, shape.spans)),
        own_input_(kMany ? threadIdx.x / weights.tile_rows : 0) {
    const int quads = weights.tile_rows * (kMany ? shape.inputs : 1) * shape.row_partials / 4;
#pragma unroll 1
    for (int i = threadIdx.x; i < quads; i += kGemvThreads) Shared<float4>(shape.partials)[i] = {};
    __syncthreads();
  }

  YOKE_DEVICE int branch() const { return branch_; }

  // Each of the first threads finishes the products of one input.
  YOKE_DEVICE int own_input() const { return own_input_; }

  // See StagedRows::Start. A branch whose weights are not `present` gives zeros.
  YOKE_DEVICE void RequestWeights(int64_t offset_bytes = 0, bool present = true) {
    staged_.Start(offset_bytes, present);
  }

  // Comes before Run. It waits for loads, which is slow while weights fill the bus.
  YOKE_DEVICE void StageCodebooks() const {
    if (shape_.weights == 0) return;
    static_assert(formats::kIq3S.size() == kGemvThreads);
    const int index = threadIdx.x % formats::kIq3Xxs.size();
    const uint32_t entries[] = {formats::IQ3_XXS::Codebook()[index],
                                formats::IQ3_S::Codebook()[threadIdx.x]};
    SharedCodebook<formats::IQ3_XXS>()[index] = entries[0];
    SharedCodebook<formats::IQ3_S>()[threadIdx.x] = entries[1];
  }

  // Follows the input's Load. Multiplies the thread's branch by `factor` times vector number
  // `vector`, or if `kMany` by each, and calls finish(row) for each row of which the thread has a
  // Result. All threads call read_ahead() once the block has no more to request.
  template <typename ReadAhead, typename Finish>
  YOKE_DEVICE void Run(const StagedInput<kMany>& input, int vector, float factor,
                       ReadAhead read_ahead, Finish finish) {
#pragma unroll 1
    for (;;) {
      staged_.Await();
      if (staged_.ends_requests()) read_ahead();
      const Planes planes = staged_.planes();
      WithFormat(weights_.type, [&]<typename Format>(Format) {
        MultiplyAs<Format>(planes, input, vector * shape_.groups, factor);
      });
      if (staged_.is_first()) input.FindScales();
      __syncthreads();
      const int own_row = threadIdx.x - own_input_ * weights_.tile_rows;
      const bool has_result = own_row < staged_.rows() && (!kMany || own_input_ < input.vectors());
      const int row = staged_.first_row() + own_row;
      const bool has_more = staged_.Advance();
      if (has_result) finish(row);
      if (!has_more) return;
    }
  }

  // The thread's result, summed over so many `branches` from `first` on.
  YOKE_DEVICE float Result(int first, int branches = 1) const {
    const auto* partials = reinterpret_cast<const float4*>(Partials(threadIdx.x, first));
    const int quads = branches * shape_.branch_partials / 4;
    float4 sums = {};
#pragma unroll 1
    for (int i = 0; i < quads; i += 4) {
      const auto at = [&](int j) { return j < quads ? partials[j] : float4{}; };
      sums = sums + (at(i) + at(i + 1) + (at(i + 2) + at(i + 3)));
    }
    return sums.x + sums.y + (sums.z + sums.w);
  }

 private:
  // With several inputs, unpacked rows stay in registers.
  static constexpr int kUnitRows = kMany ? kTeamRows / 2 : kTeamRows;

  // What a team does at a time: one span of a set of rows.
  struct Unit {
    int set, span;

    static YOKE_DEVICE Unit Number(int number, int spans) {
      return {number / spans, number % spans};
    }
    YOKE_DEVICE void Advance(Unit step, int spans) {
      const bool wraps = span + step.span >= spans;
      set += step.set + wraps;
      span += step.span - (wraps ? spans : 0);
    }
  };

  // A lane's group of each of a unit's rows. A set may reach past the tile's rows, but not past
  // the room for them.
  template <typename Format>
  class LaneWeights {
   public:
    YOKE_DEVICE LaneWeights(Planes planes, uint32_t index, int row_groups) {
#pragma unroll
      for (formats::Tile& tile : tiles_) {
        const auto packed = PackedGroup<Format>::Load(planes, index);
        if constexpr (requires { Format::Codebook(); }) {
          tile = packed.Unpack(threadIdx.x, SharedCodebook<Format>());
        } else {
          tile = packed.Unpack(threadIdx.x);
        }
        planes = planes.Skip(kPlaneWidths<Format>, row_groups);
      }
    }

    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group,
                              float (&sums)[kUnitRows]) const {
      const StagedGroup x = input.groups()[group];
#pragma unroll
      for (int i = 0; i < kUnitRows; ++i) {
        sums[i] = Dot<Format::kForm.split_scale, Format::kForm.has_offset>(tiles_[i], x);
      }
    }

   private:
    formats::Tile tiles_[kUnitRows];
  };

  template <typename Format>
  class LaneFloats {
   public:
    YOKE_DEVICE LaneFloats(Planes planes, uint32_t index, int row_groups)
        : words_(planes.words), first_quad_(8 * index), row_quads_(8 * row_groups) {}

    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group,
                              float (&sums)[kUnitRows]) const {
#pragma unroll 2
      for (int i = 0; i < kGroupWeights / 4; ++i) {
        const uint32_t quad = (i + threadIdx.x) % 8;  // Lanes start in different banks.
        const float4 x = input.floats()[group * 8 + quad];
#pragma unroll
        for (int row = 0; row < kUnitRows; ++row) {
          sums[row] = AddDot(sums[row],
                             LoadFloats<Format>(words_, first_quad_ + row * row_quads_ + quad), x);
        }
      }
    }

   private:
    const uint8_t* words_;
    uint32_t first_quad_, row_quads_;
  };

  // `result` counts the tile's rows for each input in turn.
  YOKE_DEVICE float* Partials(int result, int branch) const {
    return Shared<float>(shape_.partials) + result * shape_.row_partials +
           branch * shape_.branch_partials;
  }

  // Each exchange halves the rows that a lane is left with, until the team's lanes share them out.
  static YOKE_DEVICE float SumTeam(const float (&sums)[kUnitRows]) {
    const auto exchange = [](float low, float high, int distance) {
      const bool upper = (threadIdx.x & distance) != 0;
      return __fadd_rn(upper ? high : low,
                       __shfl_xor_sync(kAllLanes, upper ? low : high, distance));
    };
    if constexpr (kMany) {
      return SumLanes<4>(exchange(sums[0], sums[1], 4));
    } else {
      return SumLanes<2>(exchange(exchange(sums[0], sums[2], 4), exchange(sums[1], sums[3], 4), 2));
    }
  }

  template <typename Format>
  YOKE_DEVICE void MultiplyAs(Planes planes, const StagedInput<kMany>& input, int first_input_group,
                              float factor) const {
    using Weights =
        std::conditional_t<IsFloat(Format::kType), LaneFloats<Format>, LaneWeights<Format>>;
    constexpr int kRowLanes = kTeamLanes / kUnitRows;
    const int lane = threadIdx.x % kTeamLanes;
    // Whole warps iterate together, so that their shuffles need no mask. A lane with nothing to do
    // multiplies the tile's first weights.
    const int rows = staged_.is_present() ? staged_.rows() : 0;
    const Unit step = {shape_.step_sets, shape_.step_spans};
#pragma unroll 1
    for (Unit unit = first_unit_; __any_sync(kAllLanes, unit.set * kUnitRows < rows);
         unit.Advance(step, shape_.spans)) {
      const int first_row = unit.set * kUnitRows;
      const int group = unit.span * kTeamLanes + lane;
      const bool is_busy = first_row < rows && group < shape_.groups;
      staged_.AwaitQuad(is_busy ? first_row / kTeamRows : 0);
      const Weights weights(planes, is_busy ? first_row * shape_.groups + group : 0,
                            shape_.quad_row_groups);
      const int row = first_row + lane / kRowLanes;
      int input_group = is_busy ? first_input_group + group : 0;
      float* partial = Partials(row, branch_) + unit.span;
#pragma unroll 1
      for (int left = kMany ? input.vectors() : 1; left > 0; --left) {
        float sums[kUnitRows] = {};
        weights.Multiply(input, input_group, sums);
#pragma unroll
        for (float& sum : sums) sum = is_busy ? sum : 0;
        const float sum = SumTeam(sums);
        if (lane % kRowLanes == 0 && row < rows) *partial = sum * factor;
        input_group += shape_.groups;
        partial += weights_.tile_rows * shape_.row_partials;
      }
    }
  }

  const GemvShape& shape_;
  const GemvWeights& weights_;
  const int branch_;
  const int thread_;  // Within the branch.
  StagedRows<kForm != GemvForm::kOneTile> staged_;
  const Unit first_unit_;
  const int own_input_;
};

}  // namespace yoke::cuda
