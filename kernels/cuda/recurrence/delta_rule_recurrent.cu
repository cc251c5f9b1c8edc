// A warp keeps a few values' rows of one head's state in registers, and takes the tokens in turn.
#include <algorithm>

#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/recurrence/delta_rule_recurrent.h"
#include "kernels/cuda/recurrence/state_row.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockValues = kThreads / kValueLanes;

struct RecurrentArgs {
  DeltaRule rule;
  const RowPlace* places;
  int first_row, rows;
  const int32_t* verify_checkpoints;  // Stands in for `slots`, if set.
  int slots[kMaxVerifyRows];  // That get the state after each row, unless they are negative.
};

// The grid is (value heads, blocks of a head's values).
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    RecurrentKernel(const __grid_constant__ RecurrentArgs args) {
  FetchArguments(args);
  const DeltaRule& rule = args.rule;
  const int head = blockIdx.x;
  const int value = blockIdx.y * kBlockValues + threadIdx.x / kValueLanes;
  AwaitPrevious();
  AllowNext();
  const PrefillChunk prefill = {args.first_row, args.rows, args.places[args.first_row]};
  if (prefill.first.slot < 0) return;
  LaneQuads<kHeadDim> state;
  if (prefill.first.position > 0) state.Load(rule.StateOf(prefill.first.slot, head, value));
#pragma unroll 1
  for (int i = 0; i < prefill.rows; ++i) {
    const int row = prefill.first_row + i;
    const int checkpoint =
        args.verify_checkpoints != nullptr ? args.verify_checkpoints[i] : args.slots[i];
    LaneQuads<kHeadDim> key;
    LaneQuads<kHeadDim> query;
    key.Load(rule.Key(row, head));
    query.Load(rule.Query(row, head));
    float& given = rule.Value(row, head)[value];
    const float kept = rule.decays_by_channel() ? 1 : expf(rule.Decay(row, head));
    if (rule.decays_by_channel()) {
      LaneQuads<kHeadDim> retention;
      retention.Load(rule.Retention(row, head));
#pragma unroll
      for (int j = 0; j < LaneQuads<kHeadDim>::kCount; ++j) {
        state.quads[j] = state.quads[j] * retention.quads[j];
      }
    }
    const float change = rule.Beta(row, head) * (given - kept * state.Dot(key));
#pragma unroll
    for (int j = 0; j < LaneQuads<kHeadDim>::kCount; ++j) {
      state.quads[j] = state.quads[j] * kept + key.quads[j] * change;
    }
    const float result = state.Dot(query);
    __syncwarp();
    if (Lane() % kValueLanes == 0) given = result;
    if (checkpoint >= 0) state.Store(rule.StateOf(checkpoint, head, value));
  }
  state.Store(rule.StateOf(prefill.first.slot, head, value));
}

void Launch(Launcher& launcher, const RecurrentArgs& args) {
  WithHeadDim(args.rule.head_dim, [&](auto head_dim) {
    const dim3 blocks(args.rule.value_heads, head_dim() / kBlockValues);
    launcher.Launch(RecurrentKernel<head_dim()>, {blocks, kThreads, 0, Cache::kSmallest}, args);
  });
}

}  // namespace

void DeltaRuleForShortChunk(Launcher& launcher, const Batch& batch, const DeltaRule& rule,
                            const PrefillChunk& prefill,
                            std::span<const StateCheckpoint> checkpoints) {
  RecurrentArgs args = {rule, batch.places, prefill.first_row, prefill.rows};
  std::ranges::fill(args.slots, -1);
  for (const StateCheckpoint& checkpoint : checkpoints)
    args.slots[checkpoint.row - prefill.first_row] = checkpoint.slot;
  Launch(launcher, args);
}

void DeltaRuleForVerifyBatch(Launcher& launcher, const Batch& batch, const DeltaRule& rule) {
  Launch(launcher, {rule, batch.places, 0, batch.rows, batch.verify_checkpoints});
}

}  // namespace yoke::cuda
