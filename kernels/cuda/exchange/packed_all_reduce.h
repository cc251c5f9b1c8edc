// An all-reduce whose terms travel as PackedTerms, in half the bytes.
#pragma once

#include "absl/functional/function_ref.h"
#include "kernels/cuda/exchange/direct_exchange.h"

namespace yoke::cuda {

// The most that one all-gather takes from a rank.
inline constexpr int64_t kPackedPartBytes = int64_t{4} << 20;

// Each rank adds all the packed terms, its own too, in rank order, so all get the same bits. `sum`
// has whole rows of activations, and an `out`. `parts` has room for kPackedPartBytes from each
// rank. all_gather(bytes) must queue the copying of each rank's part, at `bytes` * rank, to the
// others.
void PackedAllReduce(Launcher& launcher, const AllReduceProblem& sum, int rank, int ranks,
                     std::byte* parts, absl::FunctionRef<void(int64_t bytes)> all_gather);

}  // namespace yoke::cuda
