// FlashAttention without a mask. A block takes one page of one head's queries, 16 for each warp,
// through all pages of keys and values.
#include "kernels/cuda/attention/vision_attention.h"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kThreads = kPageTokens / kWarpQueries * kWarp;
constexpr int kEights = kPageTokens / 8;
constexpr float kNoScore = -1e30F;

// The B operand of a GEMM, in shared memory as 16-byte pieces. Rows lie an odd number of
// pieces apart, so eight of them use all banks.
template <int kRows, int kColumns>
struct SharedFactor {
  static constexpr int kPieces = kColumns / 8;
  static constexpr int kStride = kPieces + 1;
  static constexpr int kBytes = kRows * kStride * int{sizeof(uint4)};
  uint4* data;

  YOKE_DEVICE void Request(const uint16_t* source, int source_columns) const {
    for (int i = threadIdx.x; i < kRows * kPieces; i += kThreads) {
      const int row = i / kPieces;
      const int piece = i % kPieces;
      CopyAsync(data + row * kStride + piece, source + row * source_columns + piece * 8);
    }
  }

  YOKE_DEVICE void AddProduct(const uint32_t (&left)[kRows / 16][4],
                              float (&sums)[kPieces][4]) const {
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        uint32_t right[4];
        LoadTransposedTiles(right,
                            data + (step * 16 + Lane() % 16) * kStride + piece + Lane() / 16);
        Mma(sums[piece], left[step], right[0], right[1]);
        Mma(sums[piece + 1], left[step], right[2], right[3]);
      }
    }
  }
};

template <int kHeadDim>
using SharedKeys = SharedFactor<kHeadDim, kPageTokens>;
template <int kHeadDim>
using SharedValues = SharedFactor<kPageTokens, kHeadDim>;

// A warp's queries. A lane has rows g and g + 8 of them.
template <int kHeadDim>
class WarpPatches {
 public:
  YOKE_DEVICE explicit WarpPatches(const uint16_t* page) {
    const uint16_t* first =
        page + (Warp() * kWarpQueries + LaneRow()) * kPatchHeadDim + 2 * LaneColumn();
#pragma unroll
    for (int i = 0; i < kHeadDim / 4; ++i) {
      queries_[i / 4][i % 4] =
          *reinterpret_cast<const uint32_t*>(first + i % 2 * 8 * kPatchHeadDim + i / 2 * 8);
    }
  }

  // Only the page's first `visible` keys count. `scale` leads from a score to its exponent in base
  // 2.
  YOKE_DEVICE void OnlineSoftmax(SharedKeys<kHeadDim> keys, int visible, float scale) {
    float scores[kEights][4] = {};
    keys.AddProduct(queries_, scores);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float best = best_[row];
#pragma unroll
      for (int i = 0; i < 2 * kEights; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        score = i / 2 * 8 + 2 * LaneColumn() + i % 2 < visible ? score * scale : kNoScore;
        best = fmaxf(best, score);
      }
      best = MaxLanes<4>(best);
      const float decay = Exp2(best_[row] - best);
      best_[row] = best;
      totals_[row] *= decay;
#pragma unroll
      for (auto& sums : sums_) sums[2 * row] *= decay, sums[2 * row + 1] *= decay;
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const float first = Exp2(scores[eight][2 * row] - best);
        const float second = Exp2(scores[eight][2 * row + 1] - best);
        weights_[eight / 2][eight % 2 * 2 + row] = PackHalves(first, second);
      }
    }
#pragma unroll
    for (const auto& step : weights_) AddRowSums(step, totals_[0], totals_[1]);
  }

  YOKE_DEVICE void AddValues(SharedValues<kHeadDim> values) { values.AddProduct(weights_, sums_); }

  // `out` is the head's place in the block's first row.
  YOKE_DEVICE void Finish(uint16_t* out, int row_stride, int rows, int width) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float inverse = __fdividef(1, totals_[i]);
      const int row = Warp() * kWarpQueries + 8 * i + LaneRow();
#pragma unroll
      for (int piece = 0; piece < kHeadDim / 8; ++piece) {
        const int column = piece * 8 + 2 * LaneColumn();
        if (row >= rows || column >= width) continue;
        *reinterpret_cast<uint32_t*>(out + row * row_stride + column) =
            PackActivations(sums_[piece][2 * i] * inverse, sums_[piece][2 * i + 1] * inverse);
      }
    }
  }

 private:
  uint32_t queries_[kHeadDim / 16][4];
  uint32_t weights_[kEights / 2][4];
  float sums_[kHeadDim / 8][4] = {};
  float best_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};
};

struct PatchArgs {
  PatchHeads heads;
  int first_page;
  int rows;
  uint16_t* out;
};

// The grid is (pages of queries, heads).
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads) AttendPage(const __grid_constant__ PatchArgs args) {
  AwaitPrevious();
  AllowNext();
  const PatchHeads& heads = args.heads;
  const int head = blockIdx.y;
  const SharedKeys<kHeadDim> keys = {Shared<uint4>()};
  const SharedValues<kHeadDim> values = {Shared<uint4>(SharedKeys<kHeadDim>::kBytes)};
  keys.Request(heads.Page(PatchHeads::kKeys, head, 0), kPageTokens);
  WarpPatches<kHeadDim> warp(heads.Page(PatchHeads::kQueries, head, args.first_page + blockIdx.x));
  const float scale = kLog2E * rsqrtf(static_cast<float>(heads.width));
  const int pages = heads.pages();
#pragma unroll 1
  for (int page = 0; page < pages; ++page) {
    AwaitCopies();
    values.Request(heads.Page(PatchHeads::kValues, head, page), kPatchHeadDim);
    warp.OnlineSoftmax(keys, heads.patches - page * kPageTokens, scale);
    AwaitCopies();
    if (page + 1 < pages) keys.Request(heads.Page(PatchHeads::kKeys, head, page + 1), kPageTokens);
    warp.AddValues(values);
  }
  const int first_row = blockIdx.x * kPageTokens;
  const int row_stride = heads.count * heads.width;
  warp.Finish(args.out + int64_t{first_row} * row_stride + head * heads.width, row_stride,
              args.rows - first_row, heads.width);
}

template <int kHeadDim>
void Launch(Launcher& launcher, const PatchArgs& args) {
  launcher.Launch(AttendPage<kHeadDim>,
                  {dim3(DivideUp(args.rows, kPageTokens), args.heads.count), kThreads,
                   SharedKeys<kHeadDim>::kBytes + SharedValues<kHeadDim>::kBytes, Cache::kSmallest},
                  args);
}

}  // namespace

void AttendPatches(Launcher& launcher, const PatchHeads& heads, int first, int rows, void* out) {
  constexpr int kUsualWidth = 80;  // The published encoders' heads are 72 wide.
  const PatchArgs args = {heads, first / kPageTokens, rows, static_cast<uint16_t*>(out)};
  (heads.width <= kUsualWidth ? Launch<kUsualWidth> : Launch<kPatchHeadDim>)(launcher, args);
}

}  // namespace yoke::cuda
