#include <algorithm>
#include <type_traits>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/repack.h"
#include "kernels/cuda/moe/choose_experts.cuh"
#include "kernels/cuda/moe/miss_request.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
static_assert(kMaxExperts <= kThreads && kMostUploads == kWarp);
constexpr int kMostAddingBlocks = 32;
constexpr uint64_t kTimeoutNanoseconds = std::chrono::nanoseconds(kHostTimeout).count();

YOKE_DEVICE uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Writes a word to host memory in one piece.
template <typename T>
YOKE_DEVICE void Post(T& word, T value) {
  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t> bits;
  memcpy(&bits, &value, sizeof(T));
  reinterpret_cast<volatile decltype(bits)&>(word) = bits;
}

// Waits until the low half of `word` has reached `number`, and returns the word. Returns 0 if the
// host will not respond.
YOKE_DEVICE uint64_t AwaitHost(const void* word, uint32_t number, const HostLink& link) {
  constexpr int kPollsPerCheck = 256;
  const uint64_t start = Nanoseconds();
  for (int polls = 1; !link.state->gave_up; ++polls) {
    uint64_t bits;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(bits) : "l"(word) : "memory");
    if (HasReached(static_cast<uint32_t>(bits), number)) return bits;
    if (polls % kPollsPerCheck != 0) continue;
    if (__ldcv(&link.signals->closed) != 0 || Nanoseconds() - start > kTimeoutNanoseconds) break;
  }
  link.state->gave_up = true;
  Post(link.signals->gave_up, 1U);
  return 0;
}

YOKE_DEVICE SlotUpdate Load(const volatile SlotUpdate& update) {
  return {{update.fetch.from, update.fetch.to}, update.entry, update.victim, update.format};
}

YOKE_DEVICE void Evict(const SlotUpdate& update) {
  if (*update.victim == update.fetch.to) *update.victim = nullptr;
}

struct RequestArgs {
  int rows;
  const RowPlace* places;
  Normed input;
  RouterLogits router;
  const std::byte* const* table;
  MissRequest request;
};

// One warp enters the uploads that have landed in the table, and lists them for the next kernel.
YOKE_DEVICE void TakeUploads(const MissRequest& request, LayerReport& report) {
  MissState& state = *request.state;
  const SlotUpdate update = Load(state.inbox[Lane()]);
  const uint32_t nanoseconds = state.link.nanoseconds;
  const bool is_taken = HasArrived(update) && update.format == request.format;
  const uint32_t landed = __ballot_sync(kAllLanes, HasArrived(update));
  const uint32_t taken = __ballot_sync(kAllLanes, is_taken);
  if (is_taken) Evict(update);
  __syncwarp();
  if (is_taken) {
    *update.entry = update.fetch.to;
    state.fetches[__popc(taken & ((1U << Lane()) - 1))] = update.fetch;
    state.inbox[Lane()] = {};
  }
  if (Lane() != 0) return;
  state.fetch_count = __popc(taken);
  Post(report.progress, {landed, nanoseconds + 1});
}

// The whole block lists the experts whose thread has a count, and returns their number.
YOKE_DEVICE uint32_t PostCounts(uint32_t count, bool is_missed, ExpertCount* list) {
  __shared__ uint32_t listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  if (count > 0) Post(list[atomicAdd(&listed, 1)], {threadIdx.x, is_missed, count});
  return __syncthreads_count(count > 0);
}

// The whole block waits for the response, and enters its fetches.
YOKE_DEVICE void TakeResponse(const MissRequest& request, uint32_t number) {
  __shared__ MissResponse response;
  MissState& state = *request.state;
  const int uploads = state.fetch_count;
  if (threadIdx.x == 0) {
    const uint64_t bits = AwaitHost(&request.channel->response, number, request.link());
    memcpy(&response, &bits, sizeof(response));
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    state.link.has_result = response.has_result;
    state.fetch_count = uploads + response.fetches;
  }
  if (threadIdx.x >= response.fetches) return;
  const SlotUpdate update = Load(request.channel->fetches[threadIdx.x]);
  Evict(update);
  *update.entry = update.fetch.to;
  state.fetches[uploads + threadIdx.x] = update.fetch;
}

// A warp for each row, and then a thread for each expert.
YOKE_DEVICE void PostChoices(const RequestArgs& args, uint32_t number) {
  __shared__ uint32_t rows_of[kMaxExperts];
  __shared__ bool is_absent[kMaxExperts];
  __shared__ uint32_t missed_pairs;
  const MissRequest& request = args.request;
  const RouterLogits& router = args.router;
  LinkState& link = request.state->link;
  LayerReport& report = request.ReportOf(number);
  const int most_unasked = request.always_asks ? 0 : request.state->most_unasked_misses;
  if (Warp() == 0) TakeUploads(request, report);
  rows_of[threadIdx.x] = missed_pairs = 0;
  __syncthreads();
  is_absent[threadIdx.x] = request.Holds(threadIdx.x) && args.table[threadIdx.x] == nullptr;
  __syncthreads();
  AwaitPrevious();
  AllowNext();

  for (uint32_t row = Warp(); row < args.rows; row += kWarps) {
    const bool is_padding = args.places[row].slot < 0;
    const auto [expert, weight] =
        ChooseExperts(router.logits + row * router.experts, router.experts, router.experts_per_row);
    if (is_padding || Lane() >= router.experts_per_row) continue;
    atomicAdd(&rows_of[expert], 1);
    if (!is_absent[expert]) continue;
    Post(request.missed[atomicAdd(&missed_pairs, 1)],
         {static_cast<uint32_t>(expert), row + 1, weight});
  }
  __syncthreads();
  const uint32_t count = PostCounts(rows_of[threadIdx.x], is_absent[threadIdx.x], report.chosen);
  const int misses = __syncthreads_count(rows_of[threadIdx.x] > 0 && is_absent[threadIdx.x]);
  if (threadIdx.x == 0) {
    Post(report.head, {number, count, misses > most_unasked, request.forecast.logits != nullptr});
    link.posted = number;
    link.has_result = misses > 0;
  }
  if (misses > most_unasked) TakeResponse(request, number);
  if (threadIdx.x == 0) link.started_at = Nanoseconds();
}

YOKE_DEVICE void PostForecast(const RequestArgs& args, uint32_t number) {
  __shared__ uint32_t votes[kMaxExperts];
  const RoutingForecast& forecast = args.request.forecast;
  const int experts = args.router.experts;
  const int top_k = forecast.router.rule.top_k;
  votes[threadIdx.x] = 0;
  __syncthreads();
  for (int row = Warp(); row < args.rows; row += kWarps) {
    const RowPlace place = args.places[row];
    if (place.slot < 0) continue;
    float* keys = forecast.logits + row * experts;
    if (!forecast.RanksByLogits()) {
      for (int i = Lane(); i < experts; i += kWarp) keys[i] = forecast.KeyOf(place, i, keys[i]);
      __syncwarp();
    }
    const int expert = ExpertOf(BestKeys(keys, experts, top_k));
    if (Lane() < top_k) atomicAdd(&votes[expert], forecast.VotesOf(Lane()));
  }
  __syncthreads();
  LayerReport& report = args.request.ReportOf(number);
  const uint32_t count = PostCounts(votes[threadIdx.x], false, report.forecast);
  if (threadIdx.x == 0) Post(report.forecast_head, {number, count, false, true});
}

// The last block to arrive tells the host.
YOKE_DEVICE void PostInput(const RequestArgs& args, int row, uint32_t number) {
  const MissRequest& request = args.request;
  auto* quads = reinterpret_cast<float4*>(RowOf(request.inputs, row));
  NormRow(args.input, row, [&](int i, float4 quad) { quads[i] = quad; });
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  if (args.rows > 1) {
    if (atomicInc(&request.state->arrivals, args.rows - 1) != args.rows - 1) return;
    __threadfence_system();
  }
  Post(request.channel->inputs_posted, number);
}

// The previous kernel is the router's, and only the first block needs its result. Then come a block
// for the forecast, and one for each row's input.
__global__ void __launch_bounds__(kThreads) PostRequest(const __grid_constant__ RequestArgs args) {
  FetchArguments(args);
  const uint32_t number = args.request.state->link.closed + 1;
  if (blockIdx.x == 0) {
    PostChoices(args, number);
  } else if (blockIdx.x > 1) {
    PostInput(args, blockIdx.x - 2, number);
  } else if (args.request.forecast.logits != nullptr) {
    PostForecast(args, number);
  }
}

struct LookupArgs {
  int words;
  const RowPlace* places;
  TokenTable tokens;
  LookupRequest request;
};

__global__ void __launch_bounds__(kThreads) PostTokens(const __grid_constant__ LookupArgs args) {
  AwaitPrevious();
  AllowNext();
  for (int i = threadIdx.x; i < args.words; i += kThreads) {
    Post(args.request.tokens[i], args.request.WordAt(i, args.places, args.tokens));
  }
  if (threadIdx.x != 0) return;
  LinkState& state = *args.request.link.state;
  state.posted = state.closed + 1;
  state.has_result = true;
}

struct AddArgs {
  int quads;
  HostLink link;
  Sum sum;
};

__global__ void __launch_bounds__(kThreads) AddResult(const __grid_constant__ AddArgs args) {
  const LinkState before = *args.link.state;
  const uint32_t awaited = AwaitedRequest(before);
  const bool leads = threadIdx.x == 0 && blockIdx.x == 0;
  AwaitPrevious();
  AllowNext();
  LinkState& state = *args.link.state;
  if (leads) {
    state.closed = before.posted;
    state.nanoseconds = static_cast<uint32_t>(Nanoseconds() - before.started_at);
  }
  if (before.has_result ? threadIdx.x == 0 : leads && !HasReached(before.finished, awaited)) {
    const uint64_t bits = AwaitHost(&args.link.signals->finished, awaited, args.link);
    if (leads) state.finished = static_cast<uint32_t>(bits);
  }
  if (!before.has_result) return;
  __syncthreads();
  const auto* result = reinterpret_cast<const float4*>(args.link.result.data);
  auto* sum = reinterpret_cast<float4*>(args.sum.rows.data);
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < args.quads; i += gridDim.x * kThreads) {
    sum[i] = (args.sum.keep ? sum[i] : float4{}) + __ldcv(result + i) * args.sum.scale;
  }
}

}  // namespace

void RequestExperts(Launcher& launcher, const Batch& batch, const Normed& input,
                    const RouterLogits& router, const Experts& experts,
                    const MissRequest& request) {
  launcher.Launch(PostRequest, {dim3(2 + batch.rows), kThreads, 0, Cache::kSmallest},
                  {batch.rows, batch.places, input, router, experts.slots, request});
  FetchListedExperts(launcher, 2 * launcher.traits().multiprocessors, &request.state->fetch_count,
                     request.state->fetches, experts, input.rows.width);
}

void RequestLookup(Launcher& launcher, const Batch& batch, const TokenTable& tokens,
                   const LookupRequest& request) {
  launcher.Launch(PostTokens, {dim3(1), kThreads, 0, Cache::kSmallest},
                  {batch.rows * request.length, batch.places, tokens, request});
  launcher.ForbidOverlap();  // AddResult could be next, and reads the link's state early.
}

void AddHostRows(Launcher& launcher, int rows, const HostLink& link, const Sum& sum) {
  const int quads = rows * sum.rows.width / 4;
  const int blocks = std::min(DivideUp(quads, kThreads), kMostAddingBlocks);
  launcher.Launch(AddResult, {dim3(blocks), kThreads, 0, Cache::kSmallest}, {quads, link, sum});
}

}  // namespace yoke::cuda
