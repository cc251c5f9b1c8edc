#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/exchange/packed_all_reduce.h"
#include "kernels/cuda/primitives.cuh"
#include "kernels/packed_terms.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;

struct alignas(16) Group {
  float values[kPackedTerms];
};

struct Piece {
  const Group* terms;
  Group* out;
  bool keep;
  int groups;
  int rank, ranks;
  PackedTerms* parts;
};

__global__ void __launch_bounds__(kThreads) PackKernel(Piece piece) {
  AwaitPrevious();
  AllowNext();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= piece.groups) return;
  const Group terms = piece.terms[index];
  piece.parts[piece.rank * piece.groups + index] = PackTerms(terms.values);
}

__global__ void __launch_bounds__(kThreads) AddKernel(Piece piece) {
  AwaitPrevious();
  AllowNext();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= piece.groups) return;
  Group sums = piece.keep ? piece.out[index] : Group{};
  for (int rank = 0; rank < piece.ranks; ++rank) {
    const PackedTerms terms = piece.parts[rank * piece.groups + index];
    AddTerms(terms, sums.values);
  }
  piece.out[index] = sums;
}

}  // namespace

void PackedAllReduce(Launcher& launcher, const AllReduceProblem& sum, int rank, int ranks,
                     std::byte* parts, absl::FunctionRef<void(int64_t bytes)> all_gather) {
  constexpr int kPieceGroups = kPackedPartBytes / sizeof(PackedTerms);
  YOKE_CHECK(sum.count % kPackedTerms == 0);
  const int groups = sum.count / kPackedTerms;
  for (int first = 0; first < groups; first += kPieceGroups) {
    const Piece piece = {.terms = reinterpret_cast<const Group*>(sum.terms) + first,
                         .out = reinterpret_cast<Group*>(sum.out) + first,
                         .keep = sum.keep,
                         .groups = std::min(groups - first, kPieceGroups),
                         .rank = rank,
                         .ranks = ranks,
                         .parts = reinterpret_cast<PackedTerms*>(parts)};
    const Grid grid = {dim3(DivideUp(piece.groups, kThreads)), kThreads, 0, Cache::kSmallest};
    launcher.Launch(PackKernel, grid, piece);
    all_gather(piece.groups * int64_t{sizeof(PackedTerms)});
    launcher.Launch(AddKernel, grid, piece);
  }
}

}  // namespace yoke::cuda
