// A float16 copy of one sequence's 8-bit keys and values in one layer.
#pragma once

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/attention/kv_codes.cuh"

namespace yoke::cuda {

struct WidenArgs {
  KvLayer from;
  int slot;
  KvLayer to;
  int32_t* page_table;  // Of `to`.
};

inline constexpr int kWidenThreads = 256;

// The grid is (pages, tables of keys and of values).
template <int kHeadDim>
__global__ void __launch_bounds__(kWidenThreads)
    WidenTable(const __grid_constant__ WidenArgs args) {
  const int page = blockIdx.x;
  const auto from = PagedKeys<kHeadDim, KvType::kInt8>(args.from, args.slot, 0)
                        .At(page * kPageTokens)
                        .NextTable(blockIdx.y);
  const auto to =
      PagedKeys<kHeadDim, KvType::kF16>(args.to, 0, 0).In(page, 0).NextTable(blockIdx.y);
  AwaitPrevious();
  AllowNext();
  if (blockIdx.y == 0 && threadIdx.x == 0) args.page_table[page] = page;
#pragma unroll
  for (int first = 0; first < kPageTokens * kHeadDim / 8; first += kWidenThreads) {
    const int piece = first + threadIdx.x;
    const half scale = __ushort_as_half(__ldcs(from.scales + piece * 8 / kKvGroupValues));
    reinterpret_cast<uint4*>(to.data)[piece] =
        ExpandEight(__ldcs(reinterpret_cast<const uint2*>(from.data) + piece), __half2half2(scale));
  }
}

// The pages that a prefill chunk attends to, in order, and then their table.
template <int kHeadDim>
class WidenedPages {
 public:
  WidenedPages(const AttentionProblem& problem, const PrefillChunk& prefill, std::byte* memory)
      : from_(problem.kv),
        slot_(prefill.first.slot),
        pages_(DivideUp(prefill.first.position + prefill.rows, kPageTokens)),
        tables_(2 * problem.attention.kv_heads),
        memory_(memory) {}

  int64_t bytes() const {
    return pages_ * page_bytes() + RoundUp(pages_ * int64_t{sizeof(int32_t)}, kAlignmentBytes);
  }

  // Every slot of the result has these pages.
  KvLayer Fill(Launcher& launcher) const {
    auto* table = reinterpret_cast<int32_t*>(memory_ + pages_ * page_bytes());
    const KvLayer to = {.base = memory_, .page_stride_bytes = page_bytes(), .page_table = table};
    launcher.Launch(WidenTable<kHeadDim>, {dim3(pages_, tables_), kWidenThreads},
                    {from_, slot_, to, table});
    return to;
  }

 private:
  int64_t page_bytes() const { return tables_ * KvBytes(KvType::kF16, kPageTokens, kHeadDim); }

  KvLayer from_;
  int slot_;
  int pages_;
  int tables_;
  std::byte* memory_;
};

}  // namespace yoke::cuda
