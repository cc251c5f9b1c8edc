// A thread block of the GEMV, which multiplies some rows of a matrix by one vector, or by a few.
//
// A decode step is a chain of small GEMVs, so latency counts as much as bandwidth. A block
// therefore requests all of its weights at once, and does whatever it can before it waits for the
// previous kernel. A row's sum has one order whatever the block's shape.
#pragma once

#include "kernels/cuda/gemm/staged_input.cuh"
#include "kernels/cuda/gemm/staged_rows.cuh"

namespace yoke::cuda {
//TRACE{
__device__ unsigned long long trace[64][2][8];
#ifdef TRACING
#define STAMP(id, i) if (id >= 0 && threadIdx.x == 0 && blockIdx.z == 0 && (blockIdx.x + blockIdx.y == 0 || (blockIdx.x == gridDim.x - 2 && blockIdx.y == gridDim.y - 1))) { unsigned long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); trace[id][blockIdx.x != 0][i] = t; }
#else
#define STAMP(id, i)
#endif
//TRACE}

// Keeps the compiler from putting off the arithmetic behind `address` until the block's last
// moment.
template <typename T>
YOKE_DEVICE T* ComputedNow(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// One element of a block's output: rows = (keep ? rows : 0) + value.
class SumElement {
 public:
  YOKE_DEVICE SumElement(Rows rows, int row, int column)
      : address_(ComputedNow(rows.data + int64_t{row} * rows.width + column)) {}

  // An element has one writer, so the atomic is deterministic. It only saves waiting for a load.
  YOKE_DEVICE void Add(float value, bool keep) const {
    if (keep) {
      atomicAdd(address_, value);
    } else {
      *address_ = value;
    }
  }

 private:
  float* address_;
};

// Look-ups at random are about twice as quick in shared memory as through the L1 cache.
template <typename Format>
YOKE_DEVICE uint32_t* SharedCodebook() {
  static_assert(sizeof(formats::kIq3Xxs) + sizeof(formats::kIq3S) == kCodebookBytes);
  return Shared<uint32_t>(Format::kType == WeightType::kIQ3_XXS ? 0 : sizeof(formats::kIq3Xxs));
}

template <bool kMany>
class GemvBlock {
 public:
  // A spare thread has the branch of its warp's first.
  static YOKE_DEVICE bool IsLastBranch(const GemvShape& shape) { return threadIdx.x >= shape.last_branch_thread; }

  // `weights` are those of the thread's branch. Ends with a barrier.
  YOKE_DEVICE GemvBlock(const GemvShape& shape, const GemvWeights& weights, int tile, int branches = 1)
      : shape_(shape),
        branch_(IsLastBranch(shape) ? branches - 1 : min(threadIdx.x / shape.branch_threads, branches - 2)),
        thread_(threadIdx.x - (IsLastBranch(shape) ? shape.last_branch_thread : branch_ * shape.branch_threads)),
        type_(weights.type),
        first_row_(tile * weights.block_rows),
        staged_(shape, weights, first_row_, branch_, thread_),
        first_unit_(Unit::Number(thread_ / kTeamLanes, shape.spans)),
        unit_step_(Unit::Number(shape.branch_threads / kTeamLanes, shape.spans)),
        own_input_(kMany ? threadIdx.x / staged_.rows() : 0) {
    const int quads = staged_.rows() * (kMany ? shape.inputs : 1) * shape.row_partials / 4;
#pragma unroll 1
    for (int i = threadIdx.x; i < quads; i += kGemvThreads) Shared<float4>(shape.partials)[i] = {};
    __syncthreads();
  }

  YOKE_DEVICE int branch() const { return branch_; }

  // Each of the first threads finishes one row's product with one input.
  YOKE_DEVICE bool has_result(const StagedInput<kMany>& input) const {
    return kMany ? own_input_ < input.vectors() : threadIdx.x < staged_.rows();
  }
  YOKE_DEVICE int own_input() const { return own_input_; }
  YOKE_DEVICE int own_row() const { return first_row_ + threadIdx.x - own_input_ * staged_.rows(); }

  // A branch whose weights are not `present` gives zeros.
  YOKE_DEVICE void RequestWeights(const std::byte* slot = nullptr, bool present = true) {
    if (present && thread_ < shape_.branch_threads) {
      staged_.Request(slot);
      rows_ = staged_.rows();
    }
    if (shape_.weights == 0) return;
    static_assert(formats::kIq3S.size() == kGemvThreads);
    const int index = threadIdx.x % formats::kIq3Xxs.size();
    const uint32_t entries[] = {formats::IQ3_XXS::Codebook()[index], formats::IQ3_S::Codebook()[threadIdx.x]};
    SharedCodebook<formats::IQ3_XXS>()[index] = entries[0];
    SharedCodebook<formats::IQ3_S>()[threadIdx.x] = entries[1];
  }

  // A barrier for the whole block, after the input's Load and before Multiply.
  YOKE_DEVICE void AwaitWeights() const { staged_.EndRequests(); }

  // Multiplies the thread's branch by `factor` times vector number `vector`, or if `kMany` by each.
  YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int vector = 0, float factor = 1) const {
    WithFormat(type_, [&]<typename Format>(Format) {
      MultiplyAs<Format>(input, vector * shape_.groups, factor);
    });
    input.FindScales();
    __syncthreads();
  }

  // After Multiply, the thread's result, summed over so many `branches` from `first` on.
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

  // A lane's group of each of a unit's rows. A set may reach past the block's rows, but not past
  // the room for them.
  template <typename Format>
  class LaneWeights {
   public:
    YOKE_DEVICE LaneWeights(Planes planes, uint32_t index, int row_groups) {
#pragma unroll
      for (formats::Tile& tile : tiles_) {
        const auto packed = PackedGroup<Format>::Load(planes, index);
        if constexpr (requires { Format::Codebook(); }) {
          tile = Format::Unpack(packed.bits, packed.head, threadIdx.x % kTeamLanes, SharedCodebook<Format>());
        } else {
          tile = packed.Unpack(threadIdx.x);
        }
        planes = planes.Skip(kPlaneWidths<Format>, row_groups);
      }
    }

    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group, float (&sums)[kUnitRows]) const {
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

    YOKE_DEVICE void Multiply(const StagedInput<kMany>& input, int group, float (&sums)[kUnitRows]) const {
#pragma unroll 2
      for (int i = 0; i < kGroupWeights / 4; ++i) {
        const uint32_t quad = (i + threadIdx.x) % 8;  // Lanes start in different banks.
        const float4 x = input.floats()[group * 8 + quad];
#pragma unroll
        for (int row = 0; row < kUnitRows; ++row) {
          sums[row] = AddDot(sums[row], LoadFloats<Format>(words_, first_quad_ + row * row_quads_ + quad), x);
        }
      }
    }

   private:
    const uint8_t* words_;
    uint32_t first_quad_, row_quads_;
  };

  // `result` counts the block's rows for each input in turn.
  YOKE_DEVICE float* Partials(int result, int branch) const {
    return Shared<float>(shape_.partials) + result * shape_.row_partials + branch * shape_.branch_partials;
  }

  // Each exchange halves the rows that a lane is left with, until the team's lanes share them out.
  static YOKE_DEVICE float SumTeam(const float (&sums)[kUnitRows]) {
    const auto exchange = [](float low, float high, int distance) {
      const bool upper = (threadIdx.x & distance) != 0;
      return __fadd_rn(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, distance));
    };
    if constexpr (kMany) {
      return SumLanes<4>(exchange(sums[0], sums[1], 4));
    } else {
      return SumLanes<2>(exchange(exchange(sums[0], sums[2], 4), exchange(sums[1], sums[3], 4), 2));
    }
  }

  template <typename Format>
  YOKE_DEVICE void MultiplyAs(const StagedInput<kMany>& input, int first_input_group, float factor) const {
    using Weights = std::conditional_t<IsFloat(Format::kType), LaneFloats<Format>, LaneWeights<Format>>;
    constexpr int kRowLanes = kTeamLanes / kUnitRows;
    const int lane = threadIdx.x % kTeamLanes;
    // Whole warps iterate together, so that their shuffles need no mask. A lane with nothing to do
    // multiplies the block's first weights.
#pragma unroll 1
    for (Unit unit = first_unit_; __any_sync(kAllLanes, unit.set * kUnitRows < rows_);
         unit.Advance(unit_step_, shape_.spans)) {
      const int first_row = unit.set * kUnitRows;
      const int group = unit.span * kTeamLanes + lane;
      const bool is_busy = first_row < rows_ && group < shape_.groups;
      if (is_busy) staged_.AwaitQuad(first_row / kTeamRows);
      const Weights weights(staged_.planes(), is_busy ? first_row * shape_.groups + group : 0, shape_.quad_row_groups);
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
        if (lane % kRowLanes == 0 && row < rows_) *partial = sum * factor;
        input_group += shape_.groups;
        partial += rows_ * shape_.row_partials;
      }
    }
  }

  const GemvShape& shape_;
  const int branch_;
  const int thread_;  // Within the branch.
  const WeightType type_;
  const int first_row_;
  StagedRows staged_;
  const Unit first_unit_, unit_step_;
  const int own_input_;
  int rows_ = 0;  // That the thread's branch multiplies.
};

}  // namespace yoke::cuda
