// A thread block of the GEMV, which multiplies some rows of a matrix by one vector, or by a few.
//
// A decode step is a chain of small GEMVs, so latency counts as much as bandwidth. A block
// therefore requests its first weights, and does whatever else it can, before it waits for the
// previous kernel. A row's sum has one order whatever the block's shape.
#pragma once

#include "kernels/cuda/gemm/block_rows.cuh"
#include "kernels/cuda/gemm/shared_codebook.cuh"
#include "kernels/cuda/gemm/staged_input.cuh"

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

// See GemvShape::is_staged. With `kMany`, it multiplies by several inputs.
template <bool kStaged, bool kMany>
class GemvBlock {
 public:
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
        rows_(shape, weights, block, branch_, thread_),
        first_unit_(Unit::Number(thread_ / kTeamLanes, shape.spans)),
        own_input_(kMany ? threadIdx.x / weights.block_rows : 0) {
    const int quads = weights.block_rows * (kMany ? shape.inputs : 1) * shape.row_partials / 4;
#pragma unroll 1
    for (int i = threadIdx.x; i < quads; i += blockDim.x) Shared<float4>(shape.partials)[i] = {};
    __syncthreads();
  }

  YOKE_DEVICE int branch() const { return branch_; }

  // Each of the first threads finishes the products of one input.
  YOKE_DEVICE int own_input() const { return own_input_; }
  YOKE_DEVICE int own_row() const {
    return rows_.first() + threadIdx.x - own_input_ * weights_.block_rows;
  }
  YOKE_DEVICE bool has_result(const StagedInput<kMany>& input) const {
    return own_row() - rows_.first() < rows_.count() && (!kMany || own_input_ < input.vectors());
  }

  // See BlockRows::Request. A branch whose weights are not `present` gives zeros.
  YOKE_DEVICE void RequestWeights(int64_t offset_bytes = 0, bool present = true) {
    rows_.Request(offset_bytes, present);
  }

  // Comes before Run. It waits for loads, which is slow while weights fill the bus.
  YOKE_DEVICE void StageCodebooks() const {
    SharedCodebook<formats::IQ3_XXS>::Stage(shape_);
    SharedCodebook<formats::IQ3_S>::Stage(shape_);
  }

  // Follows the input's Load. Multiplies the thread's branch by `factor` times vector number
  // `vector`, or if `kMany` by each, and calls finish(row) if the thread has the Result of a row.
  // All threads call read_ahead() once they have no more to request.
  template <typename ReadAhead, typename Finish>
  YOKE_DEVICE void Run(const StagedInput<kMany>& input, int vector, float factor,
                       ReadAhead read_ahead, Finish finish) {
    rows_.Begin();
    if (kStaged) read_ahead();
    const Planes planes = rows_.planes();
    WithFormat(weights_.type, [&]<typename Format>(Format) {
      MultiplyAs<Format>(planes, input, vector * shape_.groups, factor);
    });
    if (!kStaged) read_ahead();
    input.FindScales();
    rows_.End();
    if (has_result(input)) finish(own_row());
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

  // A span of each of a unit's rows, in groups from the block's first. Those past the block's last
  // are read in its place.
  struct Spans {
    uint32_t first, stride, last;
    int groups;  // That count, of each.

    YOKE_DEVICE uint32_t At(int row, int group) const {
      return min(first + group + row * stride, last);
    }
  };

  static YOKE_DEVICE int TeamLane() { return threadIdx.x % kTeamLanes; }

  // A lane takes one group of each row.
  template <typename Format>
  class LaneWeights {
   public:
    YOKE_DEVICE LaneWeights(const GemvShape& shape, const Planes& planes, const Spans& spans)
        : counts_(TeamLane() < spans.groups) {
      PackedGroup<Format> packed[kUnitRows];
#pragma unroll
      for (int i = 0; i < kUnitRows; ++i) {
        packed[i] = PackedGroup<Format>::template Load<!kStaged>(planes, spans.At(i, TeamLane()));
      }
      // Or ptxas would save registers by waiting for one row before it requests the next.
      if constexpr (!kStaged) __syncwarp();
#pragma unroll
      for (int i = 0; i < kUnitRows; ++i) {
        if constexpr (requires { Format::Codebook(); }) {
          tiles_[i] = packed[i].Unpack(threadIdx.x, SharedCodebook<Format>(shape));
        } else {
          tiles_[i] = packed[i].Unpack(threadIdx.x);
        }
      }
    }

    // `group` is the span's first in the input.
    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group,
                              float (&sums)[kUnitRows]) const {
      const StagedGroup x = input.groups()[counts_ ? group + TeamLane() : 0];
#pragma unroll
      for (int i = 0; i < kUnitRows; ++i) {
        const float sum = Dot<Format::kForm.split_scale, Format::kForm.has_offset>(tiles_[i], x);
        sums[i] = counts_ ? sum : 0;
      }
    }

   private:
    const bool counts_;
    formats::Tile tiles_[kUnitRows];
  };

  // A lane takes four weights of each group.
  template <typename Format>
  class LaneFloats {
   public:
    YOKE_DEVICE LaneFloats(const GemvShape& /*shape*/, const Planes& planes, const Spans& spans)
        : groups_(spans.groups) {
#pragma unroll
      for (int row = 0; row < kUnitRows; ++row) {
        const uint32_t first = min(spans.At(row, 0), spans.last + 1 - groups_);
        quads_[row] = planes.words + (first * kTeamLanes + TeamLane()) * kQuadBytes;
      }
    }

    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group,
                              float (&sums)[kUnitRows]) const {
      static_assert(kTeamLanes * 4 == kGroupWeights);
#pragma unroll(32 / kQuadBytes)
      for (int i = 0; i < groups_; ++i) {
        const float4 x = input.floats()[(group + i) * kTeamLanes + TeamLane()];
#pragma unroll
        for (int row = 0; row < kUnitRows; ++row) {
          sums[row] = AddDot(sums[row], LoadFloats<Format>(quads_[row] + i * kGroupBytes, 0), x);
        }
      }
    }

   private:
    static constexpr int kGroupBytes = kPlaneWidths<Format>.word_bytes;
    static constexpr int kQuadBytes = kGroupBytes / kTeamLanes;

    const int groups_;
    const uint8_t* quads_[kUnitRows];  // The lane's first.
  };

  // `result` counts the block's rows for each input in turn.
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
    const int rows = rows_.is_present() ? rows_.count() : 0;
    const Unit step = {shape_.step_sets, shape_.step_spans};
    // Whole warps iterate together, so that their shuffles need no mask.
#pragma unroll 1
    for (Unit unit = first_unit_; __any_sync(kAllLanes, unit.set * kUnitRows < rows);
         unit.Advance(step, shape_.spans)) {
      const int first_row = unit.set * kUnitRows;
      const int group = unit.span * kTeamLanes;
      const bool is_busy = first_row < rows;
      rows_.AwaitQuad(is_busy ? first_row / kTeamRows : 0);
      const Weights weights(shape_, planes,
                            {static_cast<uint32_t>(first_row * shape_.groups + group),
                             static_cast<uint32_t>(shape_.groups), rows_.last_group(),
                             is_busy ? min(shape_.groups - group, kTeamLanes) : 0});
      const int row = first_row + TeamLane() / kRowLanes;
      int input_group = first_input_group + group;
      float* partial = Partials(row, branch_) + unit.span;
#pragma unroll 1
      for (int left = kMany ? input.vectors() : 1; left > 0; --left) {
        float sums[kUnitRows] = {};
        weights.Multiply(input, input_group, sums);
        const float sum = SumTeam(sums);
        if (TeamLane() % kRowLanes == 0 && row < rows) *partial = sum * factor;
        input_group += shape_.groups;
        partial += weights_.block_rows * shape_.row_partials;
      }
    }
  }

  const GemvShape& shape_;
  const GemvWeights& weights_;
  const int branch_;
  const int thread_;  // Within the branch.
  BlockRows<kStaged> rows_;
  const Unit first_unit_;
  const int own_input_;
};

}  // namespace yoke::cuda
