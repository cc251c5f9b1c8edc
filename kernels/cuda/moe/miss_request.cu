#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/repack.h"
#include "kernels/cuda/moe/choose_experts.cuh"
#include "kernels/cuda/moe/miss_request.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostAddingBlocks = 32;
// These saturate PCIe, and leave most multiprocessors wholly to the other stream.
constexpr int kOverlappedFetchBlocks = 32;
constexpr uint64_t kTimeoutNanoseconds = std::chrono::nanoseconds(kMissTimeout).count();

struct State {
  uint32_t number;    // Of the last request.
  uint32_t arrivals;  // Zero between kernels.
  bool gave_up;
  bool host_computes;
  uint64_t responded_at;
  int fetch_count;
  Fetch fetches[kMaxExperts];
};
static_assert(sizeof(State) <= kMissChannelBytes);

YOKE_DEVICE uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Waits until the low half of `word` is the request's number, and returns the word. Returns 0 if
// the host will not respond.
YOKE_DEVICE uint64_t AwaitHost(const void* word, uint32_t number, MissChannel& channel,
                               State& state) {
  constexpr int kPollsPerCheck = 256;
  const uint64_t start = Nanoseconds();
  for (int polls = 1; !state.gave_up; ++polls) {
    uint64_t bits;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(bits) : "l"(word) : "memory");
    if (static_cast<uint32_t>(bits) == number) return bits;
    if (polls % kPollsPerCheck != 0) continue;
    if (__ldcv(&channel.closed) != 0 || Nanoseconds() - start > kTimeoutNanoseconds) break;
  }
  state.gave_up = true;
  channel.gave_up = 1;
  return 0;
}

struct RequestArgs {
  const RowPlace* places;
  Normed input;
  RouterLogits router;
  const std::byte** table;
  MissRequest request;
  State* state;
};

YOKE_DEVICE void PostInput(const Normed& input, Rows out) {
  auto* quads = reinterpret_cast<float4*>(out.data + int64_t{blockIdx.x} * out.width);
  NormRow(input, blockIdx.x, [&](int i, float4 quad) { quads[i] = quad; });
}

YOKE_DEVICE void PostChoices(const RowPlace* places, const RouterLogits& router, Choice* out) {
  const int count = router.experts_per_row;
  const Choice choice =
      ChooseExperts(router.logits + blockIdx.x * router.experts, router.experts, count);
  if (Lane() >= count) return;
  out[blockIdx.x * count + Lane()] = places[blockIdx.x].slot < 0 ? Choice{-1, 0} : choice;
}

// A block for each row. The last to arrive posts the request, and waits for the response.
__global__ void __launch_bounds__(kThreads) PostRequest(const __grid_constant__ RequestArgs args) {
  __shared__ MissResponse response;
  MissChannel& channel = *args.request.channel;
  State& state = *args.state;
  // The previous kernel is the router, and the host is done with the last layer's rows.
  PostInput(args.input, args.request.inputs);
  const uint32_t number = state.number + 1;
  AwaitPrevious();
  AllowNext();
  if (Warp() == 0) PostChoices(args.places, args.router, args.request.choices);
  __syncthreads();

  bool posts = threadIdx.x == 0;
  if (posts && gridDim.x > 1) {
    __threadfence_system();
    posts = atomicInc(&state.arrivals, gridDim.x - 1) == gridDim.x - 1;
  }
  if (posts) {
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&channel.requested) = number;
    const uint64_t bits = AwaitHost(&channel.response, number, channel, state);
    memcpy(&response, &bits, sizeof(response));
    state.number = number;
    state.host_computes = response.host_computes;
    state.fetch_count = response.fetches;
    state.responded_at = Nanoseconds();
  }
  if (!__syncthreads_or(posts) || threadIdx.x >= response.placements) return;
  static_assert(kMaxExperts <= kThreads);
  const volatile Placement& placement = channel.placements[threadIdx.x];
  const Fetch fetch = {placement.fetch.from, placement.fetch.to};
  args.table[placement.expert] = fetch.to;
  state.fetches[threadIdx.x] = fetch;
}

struct SignalArgs {
  MissChannel* channel;
  const State* state;
};

// It also keeps the next kernel from taking up the multiprocessors for as long as the fetches last.
__global__ void SignalFetched(const __grid_constant__ SignalArgs args) {
  AwaitPrevious();
  AllowNext();
  *static_cast<volatile uint32_t*>(&args.channel->fetched) = args.state->number;
}

struct AddArgs {
  int quads;
  MissRequest request;
  float scale;
  float4* sum;
  State* state;
};

__global__ void __launch_bounds__(kThreads) AddOutputs(const __grid_constant__ AddArgs args) {
  MissChannel& channel = *args.request.channel;
  State& state = *args.state;
  const uint32_t number = state.number;
  const bool host_computes = state.host_computes;
  AwaitPrevious();
  AllowNext();
  if (threadIdx.x == 0 && blockIdx.x == 0) {
    channel.nanoseconds = static_cast<uint32_t>(Nanoseconds() - state.responded_at);
  }
  if (!host_computes) return;
  if (threadIdx.x == 0) AwaitHost(&channel.computed, number, channel, state);
  __syncthreads();
  const auto* outputs = reinterpret_cast<const float4*>(args.request.outputs.data);
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < args.quads; i += gridDim.x * kThreads) {
    args.sum[i] = args.sum[i] + __ldcv(outputs + i) * args.scale;
  }
}

}  // namespace

void RequestExperts(Launcher& launcher, const Batch& batch, const Normed& input,
                    const RouterLogits& router, const Experts& experts, const MissRequest& request,
                    void* state) {
  auto* own = static_cast<State*>(state);
  launcher.Launch(
      PostRequest, {dim3(batch.rows), kThreads, 0, Cache::kSmallest},
      {batch.places, input, router, const_cast<const std::byte**>(experts.slots), request, own});
  const int blocks =
      request.is_overlapped ? kOverlappedFetchBlocks : launcher.traits().multiprocessors;
  FetchListedExperts(launcher, blocks, &own->fetch_count, own->fetches, experts, input.rows.width);
  if (!request.is_overlapped) return;
  launcher.Launch(SignalFetched, {dim3(1), 1, 0, Cache::kSmallest}, {request.channel, own});
}

void AddHostExperts(Launcher& launcher, int rows, const MissRequest& request, float scale, Rows sum,
                    void* state) {
  const int quads = rows * sum.width / 4;
  const int blocks = std::min(DivideUp(quads, kThreads), kMostAddingBlocks);
  launcher.Launch(
      AddOutputs, {dim3(blocks), kThreads, 0, Cache::kSmallest},
      {quads, request, scale, reinterpret_cast<float4*>(sum.data), static_cast<State*>(state)});
}

}  // namespace yoke::cuda
