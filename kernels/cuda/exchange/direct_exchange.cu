#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/exchange/direct_exchange.h"
#include "kernels/cuda/exchange/mailboxes.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;

// A block that waits must not keep another from starting, so there is at most one for each
// multiprocessor.
Grid GridFor(const Launcher& launcher, int count) {
  const int blocks = std::min(DivideUp(count, kThreads), launcher.traits().multiprocessors);
  return {dim3(blocks), kThreads, 0, Cache::kSmallest};
}

// Runs one round of the first `count` words. The next kernel starts to load its weights only after
// the words have left, since those loads would delay the reading of them.
template <typename Word, typename Take>
YOKE_DEVICE void RunRound(const Mailboxes& boxes, int count, Word word, Take take) {
  const int first = blockIdx.x * kThreads + threadIdx.x;
  const int step = gridDim.x * kThreads;
  AwaitPrevious();
  for (int i = first; i < count; i += step) Send(boxes, i, word(i));
  AllowNext();
  PacedReads reads;
  reads.Add(first, step, {{boxes.inbox, (boxes.ranks - 1) * int64_t{sizeof(uint32_t)} * count}});
  for (int i = first; i < count; i += step) take(i);
}

struct SumArgs {
  Mailboxes boxes;
  AllReduceProblem sum;
};

__global__ void __launch_bounds__(kThreads) SumKernel(const __grid_constant__ SumArgs args) {
  const auto& [terms, count, out, keep] = args.sum;
  FetchArguments(args);
  RunRound(
      args.boxes, count, [&](int i) { return __float_as_uint(terms[i]); },
      [&](int i) {
        const float kept = keep ? out[i] : -0.0F;
        const float sum = ReceiveSum(args.boxes, i, terms[i]);
        if (out != nullptr) out[i] = kept + sum;
      });
}

template <typename Element>
struct GatherArgs {
  Mailboxes boxes;
  Element* parts[kMaxDirectRanks];
  int counts[kMaxDirectRanks];
  int longest;
  bool receives;
};

// A rank with a shorter part pads it, since only its words tell the others that it has kept up.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
    GatherKernel(const __grid_constant__ GatherArgs<Element> args) {
  const int own = args.boxes.rank;
  FetchArguments(args);
  RunRound(
      args.boxes, args.longest,
      [&](int i) { return i < args.counts[own] ? args.parts[own][i] : Element{0}; },
      [&](int i) {
        uint32_t words[kMaxDirectRanks];
        if (!Receive(args.boxes, i, words) || !args.receives) return;
#pragma unroll
        for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
          if (rank != own && i < args.counts[rank]) args.parts[rank][i] = words[rank];
        }
      });
}

}  // namespace

void DirectAllReduce(Launcher& launcher, const Mailboxes& boxes, const AllReduceProblem& sum) {
  for (int first = 0; first < sum.count; first += kMailboxWords) {
    const AllReduceProblem piece = {sum.terms + first, std::min(sum.count - first, kMailboxWords),
                                    sum.out != nullptr ? sum.out + first : nullptr, sum.keep};
    launcher.Launch(SumKernel, GridFor(launcher, piece.count), {boxes, piece});
  }
}

template <typename Element>
void DirectAllGather(Launcher& launcher, const Mailboxes& boxes, Element* data,
                     std::span<const Interval> parts, bool receives) {
  const int longest = std::ranges::max(parts, {}, &Interval::size).size();
  for (int first = 0; first < longest; first += kMailboxWords) {
    GatherArgs<Element> args = {
        .boxes = boxes, .longest = std::min(longest - first, kMailboxWords), .receives = receives};
    for (int rank = 0; rank < boxes.ranks; ++rank) {
      args.parts[rank] = data + parts[rank].begin + first;
      args.counts[rank] = parts[rank].size() - first;
    }
    launcher.Launch(GatherKernel<Element>, GridFor(launcher, args.longest), args);
  }
}

template void DirectAllGather(Launcher&, const Mailboxes&, uint16_t*, std::span<const Interval>,
                              bool);
template void DirectAllGather(Launcher&, const Mailboxes&, uint32_t*, std::span<const Interval>,
                              bool);

}  // namespace yoke::cuda
