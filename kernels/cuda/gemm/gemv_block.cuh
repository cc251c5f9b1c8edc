// A thread block of the GEMV, which multiplies some rows of a matrix by one vector.
//
// A decode step is a chain of small GEMVs, so latency counts as much as bandwidth. A block
// therefore requests all of its weights at once, and does whatever it can before it waits for the
// previous kernel. A row's sum has one order whatever the block's shape.
#pragma once

#include "kernels/cuda/gemm/staged_input.cuh"
#include "kernels/cuda/gemm/staged_rows.cuh"

namespace yoke::cuda {

class GemvBlock {
 public:
  // Spare threads get the branch after the last.
  static YOKE_DEVICE int BranchOf(const GemvShape& shape) {
    return threadIdx.x / shape.branch_threads;
  }

  // `weights` are those of the thread's branch. Ends with a barrier.
  YOKE_DEVICE GemvBlock(const GemvShape& shape, const GemvWeights& weights, int first_row)
      : shape_(shape),
        branch_(BranchOf(shape)),
        thread_(threadIdx.x - branch_ * shape.branch_threads),
        type_(weights.type),
        staged_(shape, weights, first_row, branch_, thread_),
        first_unit_(Unit::Number(thread_ / kTeamLanes, shape.spans)),
        unit_step_(Unit::Number(shape.branch_threads / kTeamLanes, shape.spans)) {
    for (int i = threadIdx.x; i < staged_.rows() * shape.row_partials / 4; i += kGemvThreads) {
      Shared<float4>(shape.partials)[i] = {};
    }
    __syncthreads();
  }

  YOKE_DEVICE int branch() const { return branch_; }
  // Thread i finishes the block's row i, if there is one.
  YOKE_DEVICE bool has_row() const { return threadIdx.x < staged_.rows(); }

  // A branch that does not call this gives zeros.
  YOKE_DEVICE void RequestWeights(const std::byte* slot = nullptr) {
    staged_.Request(slot);
    rows_ = staged_.rows();
  }

  // Multiplies the thread's branch by `factor` times vector number `vector` of the loaded `input`.
  YOKE_DEVICE void Multiply(const StagedInput& input, int vector = 0, float factor = 1) const {
    staged_.EndRequests();
    WithFormat(type_, [&]<typename Format>(Format) {
      MultiplyAs<Format>(input, vector * shape_.groups, factor);
    });
    input.FindScale();
    __syncthreads();
  }

  // After Multiply, the sum of the thread's row over so many `branches` from `first` on.
  YOKE_DEVICE float RowSum(int first, int branches = 1) const {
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
  // What a team does at a time: one span of a quad of rows.
  struct Unit {
    int quad, span;

    static YOKE_DEVICE Unit Number(int number, int spans) {
      return {number / spans, number % spans};
    }
    YOKE_DEVICE void Advance(Unit step, int spans) {
      const bool wraps = span + step.span >= spans;
      quad += step.quad + wraps;
      span += step.span - (wraps ? spans : 0);
    }
  };

  YOKE_DEVICE float* Partials(int row, int branch) const {
    return Shared<float>(shape_.partials) + row * shape_.row_partials +
           branch * shape_.branch_partials;
  }

  // A quad may reach past the block's rows, but not past the room for them.
  template <typename Format>
  YOKE_DEVICE Planes NextRow(const Planes& planes) const {
    return planes.Skip(kPlaneWidths<Format>, shape_.quad_row_groups);
  }

  template <typename Format>
  YOKE_DEVICE void DotQuantised(const StagedInput& input, int input_group, uint32_t index,
                                float (&sums)[kTeamRows]) const {
    const int4 x[2] = {input.codes(0)[input_group], input.codes(1)[input_group]};
    const float4 factors = input.factors()[input_group];
    const auto dot = [](const uint32_t* codes, int4 x, int sum) {
      sum = __dp4a(static_cast<int>(codes[0]), x.x, sum);
      sum = __dp4a(static_cast<int>(codes[1]), x.y, sum);
      sum = __dp4a(static_cast<int>(codes[2]), x.z, sum);
      return __dp4a(static_cast<int>(codes[3]), x.w, sum);
    };
    Planes planes = staged_.planes();
#pragma unroll
    for (float& sum : sums) {
      const formats::Tile tile = PackedGroup<Format>::Load(planes, index).Unpack(thread_);
      planes = NextRow<Format>(planes);
      const int first = dot(tile.codes, x[0], 0);
      if constexpr (Format::kForm.split_scale) {
        const float second = tile.scale[1] * static_cast<float>(dot(tile.codes + 4, x[1], 0));
        sum = fmaf(tile.scale[0], static_cast<float>(first), second) * factors.x;
        if constexpr (Format::kForm.has_offset) {
          sum = fmaf(tile.offset[1], factors.z, fmaf(tile.offset[0], factors.y, sum));
        }
      } else {
        sum = tile.scale[0] * factors.x * static_cast<float>(dot(tile.codes + 4, x[1], first));
        if constexpr (Format::kForm.has_offset) sum = fmaf(tile.offset[0], factors.w, sum);
      }
    }
  }

  template <typename Format>
  YOKE_DEVICE void DotFloats(const StagedInput& input, int input_group, uint32_t index,
                             float (&sums)[kTeamRows]) const {
#pragma unroll 2
    for (int i = 0; i < kGroupWeights / 4; ++i) {
      const uint32_t quad = (i + threadIdx.x) % 8;  // Lanes start in different banks.
      const float4 x = input.floats()[input_group * 8 + quad];
      Planes planes = staged_.planes();
#pragma unroll
      for (float& sum : sums) {
        sum = AddDot(sum, LoadFloats<Format>(planes.words, index * 8 + quad), x);
        planes = NextRow<Format>(planes);
      }
    }
  }

  template <typename Format>
  YOKE_DEVICE void MultiplyAs(const StagedInput& input, int first_input_group, float factor) const {
    const int lane = threadIdx.x % kTeamLanes;
    // Whole warps iterate together, so that their shuffles need no mask.
#pragma unroll 1
    for (Unit unit = first_unit_; __any_sync(kAllLanes, unit.quad * kTeamRows < rows_);
         unit.Advance(unit_step_, shape_.spans)) {
      const int first_row = unit.quad * kTeamRows;
      const int group = unit.span * kTeamLanes + lane;
      float sums[kTeamRows] = {};
      if (first_row < rows_ && group < shape_.groups) {
        staged_.AwaitQuad(unit.quad);
        const uint32_t index = first_row * shape_.groups + group;
        if constexpr (IsFloat(Format::kType)) {
          DotFloats<Format>(input, first_input_group + group, index, sums);
        } else {
          DotQuantised<Format>(input, first_input_group + group, index, sums);
        }
      }
      // Each exchange halves the rows that a lane is left with, until lanes 2r and 2r + 1 have r.
      const auto exchange = [=](float low, float high, int distance) {
        const bool upper = (lane & distance) != 0;
        return __fadd_rn(upper ? high : low,
                         __shfl_xor_sync(kAllLanes, upper ? low : high, distance));
      };
      const float sum =
          SumLanes<2>(exchange(exchange(sums[0], sums[2], 4), exchange(sums[1], sums[3], 4), 2));
      const int row = first_row + lane / 2;
      if (lane % 2 == 0 && row < rows_) Partials(row, branch_)[unit.span] = sum * factor;
    }
  }

  const GemvShape& shape_;
  const int branch_;
  const int thread_;  // Within the branch.
  const WeightType type_;
  StagedRows staged_;
  const Unit first_unit_, unit_step_;
  int rows_ = 0;  // That the thread's branch multiplies.
};

}  // namespace yoke::cuda
