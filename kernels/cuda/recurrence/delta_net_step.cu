// A block takes one value head of one sequence, and keeps its state in registers. It asks for all
// that does not depend on the projection before it waits for that.
#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/read_ahead.cuh"
#include "kernels/cuda/recurrence/delta_net_step.h"
#include "kernels/cuda/recurrence/state_row.cuh"

namespace yoke::cuda {
namespace {

// A block has a thread for each channel of each of these.
enum Vector : uint8_t { kQuery, kKey, kValue, kRetention, kVectors };
constexpr int kLaneValues = kValueLanes / kVectors;

struct StepArgs {
  rowwise::PrepareDelta prepare;
  rowwise::FinishHeads finish;
  const RowPlace* places;
  int rows;
  int sequence_rows;
  const int32_t* checkpoints;  // Of a verify batch.
  ReadAhead ahead;
};

template <int kHeadDim>
struct SharedRow {
  __align__(16) float vectors[kVectors][kHeadDim];  // The results replace the values.
  float gates[kHeadDim];                            // Times the norm's weights.
  float squares[kVectors][kHeadDim / kWarp];
  float beta;

  YOKE_DEVICE float InverseLength(Vector vector, float stretch) const {
    float sum = 1e-6F;
#pragma unroll
    for (const float part : squares[vector]) sum += part;
    return rsqrtf(sum * stretch);
  }
};

// A channel of the convolution, for a sequence's rows in turn.
class Channel {
 public:
  static constexpr int kTaps = 4;

  YOKE_DEVICE Channel(const rowwise::Convolution& convolution, int channel, RowPlace first) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      const bool exists = back < convolution.taps;
      weights_[back] =
          exists ? convolution.weights[(channel + 1) * convolution.taps - 1 - back] : 0;
      if (back == 0) continue;
      earlier_[back - 1] =
          exists && back <= first.position
              ? convolution.input.InRing(first.slot, first.position - back)[channel]
              : 0;
    }
  }

  YOKE_DEVICE float Next(float newest) {
    float sum = weights_[0] * newest;
#pragma unroll
    for (int back = kTaps - 1; back > 0; --back) {
      sum = fmaf(weights_[back], earlier_[back - 1], sum);
      earlier_[back - 1] = back > 1 ? earlier_[back - 2] : newest;
    }
    return sum;
  }

 private:
  float weights_[kTaps];
  float earlier_[kTaps - 1];
};

// These two do what PrepareDelta does, but for the lengths of query and key. Both wait for the
// previous kernel.
template <int kHeadDim>
YOKE_DEVICE void PrepareChannel(const StepArgs& args, int first_row, RowPlace place,
                                SharedRow<kHeadDim>* out) {
  const DeltaRule& rule = args.prepare.rule;
  const History& history = args.prepare.convolution.input;
  const int vector = threadIdx.x / kHeadDim;
  const int i = threadIdx.x % kHeadDim;
  const int head = vector < kValue ? blockIdx.x % rule.key_heads : blockIdx.x;
  const int index = (vector * rule.key_heads + head) * kHeadDim + i;
  Channel channel(args.prepare.convolution, index, place);
  const float* input = RowOf(history.rows, first_row) + index;
  float* ring = history.InRing(place.slot, place.position) + index;
  AwaitPrevious();
  AllowNext();
  float next = *input;
  // No block reads this place of the ring buffer.
  if (args.checkpoints == nullptr) *ring = next;
#pragma unroll 1
  for (int left = args.sequence_rows; left > 0; --left, ++out) {
    const float newest = next;
    if (left > 1) next = *(input += history.rows.width);
    const float sum = channel.Next(newest);
    const float value = sum * Sigmoid(sum);
    out->vectors[vector][i] = value;
    if (const float squares = SumLanes(value * value); Lane() == 0)
      out->squares[vector][i / kWarp] = squares;
  }
}

template <int kHeadDim>
YOKE_DEVICE void PrepareGates(const StepArgs& args, int first_row, SharedRow<kHeadDim>* out) {
  const rowwise::PrepareDelta& prepare = args.prepare;
  const DeltaRule& rule = prepare.rule;
  const int head = blockIdx.x;
  const int i = threadIdx.x % kHeadDim;
  const float bias = prepare.biases[rule.decays_by_channel() ? head * kHeadDim + i : head];
  const float rate = prepare.rates[head];
  const float norm = args.finish.norm[i];
  const auto read = [&](int row) {
    return float3{rule.decays_by_channel() ? rule.Retention(row, head)[i] : rule.Decay(row, head),
                  rule.Beta(row, head), args.finish.gates.At(row, head)[i]};
  };
  AwaitPrevious();
  AllowNext();
  float3 next = read(first_row);
#pragma unroll 1
  for (int row = 1; row <= args.sequence_rows; ++row, ++out) {
    const auto [decay, beta, gate] = next;
    if (row < args.sequence_rows) next = read(first_row + row);
    out->vectors[kRetention][i] = expf(prepare.DecayOf(rate, decay + bias));
    out->gates[i] = norm * Sigmoid(gate) * (args.finish.gates_by_silu ? gate : 1);
    if (i == 0) out->beta = Sigmoid(beta);
  }
}

// The grid is (value heads, sequences).
template <int kHeadDim>
__global__ void __launch_bounds__(kVectors* kHeadDim, 2)
    StepKernel(const __grid_constant__ StepArgs args) {
  __shared__ SharedRow<kHeadDim> shared[kMaxVerifyRows];
  FetchArguments(args);
  const DeltaRule& rule = args.prepare.rule;
  const int head = blockIdx.x;
  const int first_row = blockIdx.y * args.sequence_rows;
  const int first_value = threadIdx.x / kValueLanes * kLaneValues;
  const RowPlace place = args.places[first_row];
  if (place.slot < 0) return AwaitPrevious();
  LaneQuads<kHeadDim> states[kLaneValues];
#pragma unroll
  for (int i = 0; i < kLaneValues && place.position > 0; ++i) {
    states[i].Load(rule.StateOf(place.slot, head, first_value + i));
  }
  const auto store = [&](int slot) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i)
      states[i].Store(rule.StateOf(slot, head, first_value + i));
  };
  if (threadIdx.x / kHeadDim == kRetention) {
    PrepareGates(args, first_row, shared);
  } else {
    PrepareChannel(args, first_row, place, shared);
  }
  args.ahead.Start();
  __syncthreads();

#pragma unroll 1
  for (int row = 0; row < args.sequence_rows; ++row) {
    SharedRow<kHeadDim>& own = shared[row];
    const int checkpoint = args.checkpoints != nullptr ? args.checkpoints[row] : -1;
    const float key_scale = own.InverseLength(kKey, 1);
    float changes[kLaneValues];
    LaneQuads<kHeadDim> vector;
    vector.Load(own.vectors[kRetention]);
#pragma unroll
    for (LaneQuads<kHeadDim>& state : states) state.Multiply(vector);
    vector.Load(own.vectors[kKey]);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      changes[i] = own.beta * key_scale *
                   (own.vectors[kValue][first_value + i] - key_scale * states[i].Dot(vector));
      states[i].Add(vector, changes[i]);
    }
    vector.Load(own.vectors[kQuery]);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const float result = states[i].Dot(vector) * own.InverseLength(kQuery, kHeadDim);
      __syncwarp();
      if (Lane() % kValueLanes == 0) own.vectors[kValue][first_value + i] = result;
    }
    if (checkpoint >= 0) store(checkpoint);
  }
  store(place.slot);
  __syncthreads();

  // A warp finishes each row.
  if (Warp() >= args.sequence_rows) return;
  const SharedRow<kHeadDim>& own = shared[Warp()];
  auto results = WarpHead<kHeadDim>::Load(own.vectors[kValue], RopePairs::kAdjacent);
  results.Normalise(WarpHead<kHeadDim>::Load(own.gates, RopePairs::kAdjacent), args.finish.epsilon);
  results.Store(static_cast<half*>(args.finish.out.data) +
                args.finish.FirstOf({first_row + Warp(), args.rows}, head));
}

}  // namespace

bool DeltaNetStep(Launcher& launcher, const Batch& batch, const rowwise::PrepareDelta& prepare,
                  const rowwise::FinishHeads& finish) {
  if (prepare.convolution.taps > Channel::kTaps || prepare.convolution.spacing != 1) return false;
  const int sequence_rows = batch.verify_checkpoints != nullptr ? batch.rows : 1;
  WithHeadDim(prepare.rule.head_dim, [&](auto head_dim) {
    static_assert(kVectors * head_dim() / kWarp >= kMaxVerifyRows);
    launcher.Launch(
        StepKernel<head_dim()>,
        {dim3(prepare.rule.value_heads, batch.rows / sequence_rows), kVectors * head_dim(), 0,
         Cache::kSmallest},
        {prepare, finish, batch.places, batch.rows, sequence_rows, batch.verify_checkpoints,
         ReadAhead::ByLastWave(launcher, prepare.rule.value_heads * batch.rows / sequence_rows)});
  });
  return true;
}

}  // namespace yoke::cuda
