// A warp keeps a few values' rows of one head's state in registers, and takes the tokens in turn.
#include <algorithm>

#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/recurrence/delta_window.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kValueLanes = 8;
constexpr int kBlockValues = kThreads / kValueLanes;

struct WindowArgs {
  DeltaRule rule;
  const RowPlace* places;
  int first_row, rows;
  const int32_t* window_marks;  // Stands in for `slots`, if set.
  int slots[kMostWindowRows];   // That get the state after each row, unless they are negative.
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
  const int head = blockIdx.x;
  const int value = blockIdx.y * kBlockValues + threadIdx.x / kValueLanes;
  AwaitPrevious();
  AllowNext();
  const Run run = {args.first_row, args.rows, args.places[args.first_row]};
  if (run.first.slot < 0) return;
  LaneQuads<kWidth> state;
  if (run.first.position > 0) state.Load(rule.StateOf(run.first.slot, head, value));
#pragma unroll 1
  for (int i = 0; i < run.rows; ++i) {
    const int row = run.first_row + i;
    const int mark = args.window_marks != nullptr ? args.window_marks[i] : args.slots[i];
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
    if (mark >= 0) state.Store(rule.StateOf(mark, head, value));
  }
  state.Store(rule.StateOf(run.first.slot, head, value));
}

void Launch(Queue& queue, const WindowArgs& args) {
  WithHeadWidth(args.rule.width, [&](auto width) {
    const dim3 blocks(args.rule.value_heads, width() / kBlockValues);
    queue.Launch(WalkWindow<width()>, {blocks, kThreads, 0, Cache::kSmallest}, args);
  });
}

}  // namespace

void RecurOverShortRun(Queue& queue, const Batch& batch, const DeltaRule& rule, const Run& run,
                       std::span<const Mark> marks) {
  WindowArgs args = {rule, batch.places, run.first_row, run.rows};
  std::ranges::fill(args.slots, -1);
  for (const Mark& mark : marks) args.slots[mark.row - run.first_row] = mark.slot;
  Launch(queue, args);
}

void RecurOverWindow(Queue& queue, const Batch& batch, const DeltaRule& rule) {
  Launch(queue, {rule, batch.places, 0, batch.rows, batch.window_marks});
}

}  // namespace yoke::cuda
