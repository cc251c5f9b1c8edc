// A warp keeps a few values' rows of one head's state in registers, and takes the tokens in turn.
#include <algorithm>

#include "kernels/cuda/attention_heads.cuh"
#include "kernels/cuda/delta_window.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kValueLanes = 8;
constexpr int kBlockValues = kThreads / kValueLanes;

struct WindowArgs {
  DeltaRule rule;
  Run run;
  int slots[kMostWindowRows];  // That get the state after each row, unless they are negative.
};

// A lane's part of a key, or of one value's row of the state.
template <int kWidth>
struct LaneQuads {
  static constexpr int kCount = kWidth / 4 / kValueLanes;
  float4 quads[kCount] = {};

  YOKE_DEVICE void Load(const float* whole) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) quads[i] = reinterpret_cast<const float4*>(whole)[Index(i)];
  }

  YOKE_DEVICE void Store(float* whole) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) reinterpret_cast<float4*>(whole)[Index(i)] = quads[i];
  }

  YOKE_DEVICE float Dot(const LaneQuads& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = AddDot(sum, quads[i], other.quads[i]);
    return SumLanes<kValueLanes>(sum);
  }

  static YOKE_DEVICE int Index(int i) { return i * kValueLanes + Lane() % kValueLanes; }
};

// The grid is (value heads, blocks of a head's values).
template <int kWidth>
__global__ void __launch_bounds__(kThreads) WalkWindow(const __grid_constant__ WindowArgs args) {
  FetchArguments(args);
  const DeltaRule& rule = args.rule;
  const Run& run = args.run;
  const int head = blockIdx.x;
  const int value = blockIdx.y * kBlockValues + threadIdx.x / kValueLanes;
  AwaitPrevious();
  AllowNext();
  LaneQuads<kWidth> state;
  if (run.first.position > 0) state.Load(rule.StateOf(run.first.slot, head, value));
#pragma unroll 1
  for (int i = 0; i < run.rows; ++i) {
    const int row = run.first_row + i;
    LaneQuads<kWidth> key;
    LaneQuads<kWidth> query;
    key.Load(rule.Key(row, head));
    query.Load(rule.Query(row, head));
    float& given = rule.Value(row, head)[value];
    const float kept = expf(rule.Decay(row, head));
    const float change = rule.Beta(row, head) * (given - kept * state.Dot(key));
#pragma unroll
    for (int j = 0; j < LaneQuads<kWidth>::kCount; ++j) {
      state.quads[j] = state.quads[j] * kept + key.quads[j] * change;
    }
    const float result = state.Dot(query);
    __syncwarp();
    if (Lane() % kValueLanes == 0) given = result;
    if (args.slots[i] >= 0) state.Store(rule.StateOf(args.slots[i], head, value));
  }
  state.Store(rule.StateOf(run.first.slot, head, value));
}

}  // namespace

void RecurOverWindow(Queue& queue, const DeltaRule& rule, const Run& run,
                     std::span<const Mark> marks) {
  WindowArgs args = {rule, run};
  std::ranges::fill(args.slots, -1);
  for (const Mark& mark : marks) args.slots[mark.row - run.first_row] = mark.slot;
  WithHeadWidth(rule.width, [&](auto width) {
    queue.Launch(WalkWindow<width()>,
                 {dim3(rule.value_heads, width() / kBlockValues), kThreads, 0, Cache::kSmallest},
                 args);
  });
}

}  // namespace yoke::cuda
