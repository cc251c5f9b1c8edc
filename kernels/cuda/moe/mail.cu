#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/repack.h"
#include "kernels/cuda/moe/choose_experts.cuh"
#include "kernels/cuda/moe/mail.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostAddingBlocks = 32;
// These fill the bus, and leave most multiprocessors wholly to the other queue.
constexpr int kStaggeredFetchBlocks = 32;
constexpr uint64_t kTimeoutNanoseconds = std::chrono::nanoseconds(kMailTimeout).count();

struct State {
  uint32_t number;    // Of the last question.
  uint32_t arrivals;  // Zero between kernels.
  bool gave_up;
  bool host_computes;
  uint64_t answered_at;
  int fetch_count;
  Fetch fetches[kMaxExperts];
};
static_assert(sizeof(State) <= kMailboxBytes);

YOKE_DEVICE uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Waits until the low half of `word` is the question's number, and returns the word. Returns 0 if
// the host will not answer.
YOKE_DEVICE uint64_t AwaitHost(const void* word, uint32_t number, Mailbox& box, State& state) {
  constexpr int kPollsPerCheck = 256;
  const uint64_t start = Nanoseconds();
  for (int polls = 1; !state.gave_up; ++polls) {
    uint64_t bits;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(bits) : "l"(word) : "memory");
    if (static_cast<uint32_t>(bits) == number) return bits;
    if (polls % kPollsPerCheck != 0) continue;
    if (__ldcv(&box.closed) != 0 || Nanoseconds() - start > kTimeoutNanoseconds) break;
  }
  state.gave_up = true;
  box.gave_up = 1;
  return 0;
}

struct AskArgs {
  const RowPlace* places;
  Normed input;
  RouterLogits router;
  const std::byte** table;
  Mail mail;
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

// A block for each row. The last to arrive asks.
__global__ void __launch_bounds__(kThreads) Ask(const __grid_constant__ AskArgs args) {
  __shared__ Answer answer;
  Mailbox& box = *args.mail.box;
  State& state = *args.state;
  // The previous kernel is the router, and the host is done with the last layer's rows.
  PostInput(args.input, args.mail.inputs);
  const uint32_t number = state.number + 1;
  AwaitPrevious();
  AllowNext();
  if (Warp() == 0) PostChoices(args.places, args.router, args.mail.choices);
  __syncthreads();

  bool asks = threadIdx.x == 0;
  if (asks && gridDim.x > 1) {
    __threadfence_system();
    asks = atomicInc(&state.arrivals, gridDim.x - 1) == gridDim.x - 1;
  }
  if (asks) {
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&box.asked) = number;
    const uint64_t bits = AwaitHost(&box.answer, number, box, state);
    memcpy(&answer, &bits, sizeof(answer));
    state.number = number;
    state.host_computes = answer.host_computes;
    state.fetch_count = answer.fetches;
    state.answered_at = Nanoseconds();
  }
  if (!__syncthreads_or(asks) || threadIdx.x >= answer.placements) return;
  static_assert(kMaxExperts <= kThreads);
  const volatile Placement& placement = box.placements[threadIdx.x];
  const Fetch fetch = {placement.fetch.from, placement.fetch.to};
  args.table[placement.expert] = fetch.to;
  state.fetches[threadIdx.x] = fetch;
}

struct TellArgs {
  Mailbox* box;
  const State* state;
};

// It also keeps the next kernel from taking up the multiprocessors for as long as the fetches last.
__global__ void TellOfFetches(const __grid_constant__ TellArgs args) {
  AwaitPrevious();
  AllowNext();
  *static_cast<volatile uint32_t*>(&args.box->fetched) = args.state->number;
}

struct AddArgs {
  int quads;
  Mail mail;
  float scale;
  float4* sum;
  State* state;
};

__global__ void __launch_bounds__(kThreads) AddOutputs(const __grid_constant__ AddArgs args) {
  Mailbox& box = *args.mail.box;
  State& state = *args.state;
  const uint32_t number = state.number;
  const bool host_computes = state.host_computes;
  AwaitPrevious();
  AllowNext();
  if (threadIdx.x == 0 && blockIdx.x == 0) {
    box.nanoseconds = static_cast<uint32_t>(Nanoseconds() - state.answered_at);
  }
  if (!host_computes) return;
  if (threadIdx.x == 0) AwaitHost(&box.computed, number, box, state);
  __syncthreads();
  const auto* outputs = reinterpret_cast<const float4*>(args.mail.outputs.data);
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < args.quads; i += gridDim.x * kThreads) {
    args.sum[i] = args.sum[i] + __ldcv(outputs + i) * args.scale;
  }
}

}  // namespace

void AskForExperts(Queue& queue, const Batch& batch, const Normed& input,
                   const RouterLogits& router, const Experts& experts, const Mail& mail,
                   void* state) {
  auto* own = static_cast<State*>(state);
  queue.Launch(
      Ask, {dim3(batch.rows), kThreads, 0, Cache::kSmallest},
      {batch.places, input, router, const_cast<const std::byte**>(experts.slots), mail, own});
  const int blocks = mail.is_staggered ? kStaggeredFetchBlocks : queue.traits().multiprocessors;
  FetchListedExperts(queue, blocks, &own->fetch_count, own->fetches, experts, input.rows.width);
  if (!mail.is_staggered) return;
  queue.Launch(TellOfFetches, {dim3(1), 1, 0, Cache::kSmallest}, {mail.box, own});
}

void AddHostExperts(Queue& queue, int rows, const Mail& mail, float scale, Rows sum, void* state) {
  const int quads = rows * sum.width / 4;
  const int blocks = std::min(DivideUp(quads, kThreads), kMostAddingBlocks);
  queue.Launch(
      AddOutputs, {dim3(blocks), kThreads, 0, Cache::kSmallest},
      {quads, mail, scale, reinterpret_cast<float4*>(sum.data), static_cast<State*>(state)});
}

}  // namespace yoke::cuda
