// The indexer of sparse attention: scores its keys on tensor cores, and finds each row's top-k.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/attention/kv_codes.cuh"
#include "kernels/cuda/attention/sparse_attention.h"
#include "kernels/cuda/sampling/select_threshold.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/sampling_math.h"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpKeys = 32;
constexpr int kBlockKeys = kWarps * kWarpKeys;
constexpr int kTileRows = 16;  // Of a prefill chunk.
constexpr int kMostBlockRows = 4 * kTileRows;

// Rows whose scores are in memory together.
struct Wave {
  IndexerProblem indexer;
  const RowPlace* places;
  int first_row;
  int rows;
  bool is_prefill;
  float* scores;  // [rows][stride]
  int stride;
  int32_t* chosen;
  int block_rows = 1;

  YOKE_DEVICE int VisibleTo(int row) const {
    const auto [slot, position] = places[first_row + row];
    return slot < 0 ? 0 : indexer.keys.VisibleAt(position);
  }
};

// A warp's 32 keys, as MMA fragments. They multiply one head of 16 rows of a prefill chunk, or 16
// heads of a decode row.
template <int kHeadDim>
class WarpKeys {
 public:
  YOKE_DEVICE WarpKeys(const KvEntries& keys, int slot, int first, int visible) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const StoredVector key = keys.At(slot, min(first + 8 * eight + LaneRow(), visible - 1));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int piece = 4 * group + LaneColumn();
        keys_[eight][group] = key.form == StoredVector::Form::kHalves
                                  ? reinterpret_cast<const uint4*>(key.values)[piece]
                                  : ExpandEight(reinterpret_cast<const uint2*>(key.values)[piece],
                                                __half2half2(__ushort_as_half(key.scales[group])));
      }
    }
  }

  // Adds to the scores of the lane's two queries.
  YOKE_DEVICE void Score(const float* const (&queries)[2], const float (&weights)[2],
                         float (&scores)[4][4]) const {
    float products[kEights][4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int quad = 8 * group + 2 * LaneColumn() + half;
        const uint2 upper = PackActivations(reinterpret_cast<const float4*>(queries[0])[quad]);
        const uint2 lower = PackActivations(reinterpret_cast<const float4*>(queries[1])[quad]);
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) {
          const uint4& key = keys_[eight][group];
          Mma(products[eight], {upper.x, lower.x, upper.y, lower.y}, half == 0 ? key.x : key.z,
              half == 0 ? key.y : key.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      scores[i / 4][i % 4] += weights[i % 4 / 2] * std::max(products[i / 4][i % 4], 0.0F);
    }
  }

 private:
  static constexpr int kEights = kWarpKeys / 8;
  static constexpr int kGroups = kHeadDim / kKvGroupValues;

  uint4 keys_[kEights][kGroups];
};

template <int kHeadDim>
YOKE_DEVICE void ScoreTile(const Wave& wave, const WarpKeys<kHeadDim>& keys, int first_key,
                           int first_row) {
  const IndexerProblem& indexer = wave.indexer;
  const int rows[2] = {first_row + (wave.is_prefill ? LaneRow() : 0),
                       first_row + (wave.is_prefill ? LaneRow() + 8 : 0)};
  float scores[4][4] = {};
#pragma unroll 1
  for (int first_head = 0; first_head < indexer.heads; first_head += wave.is_prefill ? 1 : 16) {
    const float* queries[2];
    float weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = wave.first_row + min(rows[i], wave.rows - 1);
      const int wanted = first_head + (wave.is_prefill ? 0 : LaneRow() + 8 * i);
      const int head = min(wanted, indexer.heads - 1);
      queries[i] = RowOf(indexer.queries, row) + head * kHeadDim;
      weights[i] = indexer.weights.data != nullptr ? RowOf(indexer.weights, row)[head] : 1;
      if (wanted != head) weights[i] = 0;
    }
    keys.Score(queries, weights, scores);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float score = scores[i / 4][i % 4];
    if (!wave.is_prefill) {
      if (i % 4 >= 2) continue;
      score += scores[i / 4][i % 2 + 2];
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2) {
        score += __shfl_xor_sync(kAllLanes, score, distance);
      }
    }
    const int row = rows[i % 4 / 2];
    const int key = first_key + i / 4 * 8 + 2 * LaneColumn() + i % 2;
    if (row < wave.rows && key < wave.stride && (wave.is_prefill || LaneRow() == 0)) {
      wave.scores[int64_t{row} * wave.stride + key] = score;
    }
  }
}

// The grid is (blocks that take turns along the keys, decode rows or blocks of a chunk's rows).
template <int kHeadDim>
__global__ void __launch_bounds__(kWarps* kWarp) ScoreKeys(const __grid_constant__ Wave wave) {
  FetchArguments(wave);
  AwaitPrevious();
  AllowNext();
  const int first_row = blockIdx.y * wave.block_rows;
  const int end_row = min(first_row + wave.block_rows, wave.rows);
  const int visible = wave.VisibleTo(end_row - 1);
  if (visible <= wave.indexer.most_unlisted()) return;
  const int slot = wave.places[wave.first_row + first_row].slot;
#pragma unroll 1
  for (int first = blockIdx.x * kBlockKeys + Warp() * kWarpKeys; first < visible;
       first += gridDim.x * kBlockKeys) {
    const WarpKeys<kHeadDim> keys(wave.indexer.keys, slot, first, visible);
#pragma unroll 1
    for (int row = first_row; row < end_row; row += kTileRows) ScoreTile(wave, keys, first, row);
  }
}

// A block for each row.
__global__ void __launch_bounds__(kSelectThreads) ChooseKeys(const __grid_constant__ Wave wave) {
  FetchArguments(wave);
  AwaitPrevious();
  AllowNext();
  const int visible = wave.VisibleTo(blockIdx.x);
  const int count = wave.indexer.count;
  if (visible <= wave.indexer.most_unlisted()) return;
  const Contenders contenders(wave.indexer, wave.first_row + blockIdx.x, visible);
  const float* scores = wave.scores + int64_t{blockIdx.x} * wave.stride;
  const auto for_each = [&](auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < contenders.size(); i += kSelectThreads)
      visit(Key{contenders.Rank(i, [&](int key) { return scores[key]; })}, 1);
  };
  Key high = 0;
  Key not_low = 0;
  for_each([&](Key key, int) { high = max(high, key), not_low = max(not_low, ~key); });
  high = ReduceBlock(high, Larger());
  if (const Rows spoiled = wave.indexer.spoiled; isnan(KeyValue(high)) && spoiled.data != nullptr) {
    *RowOf(spoiled, wave.first_row + blockIdx.x) = NAN;
  }
  const Key threshold = SelectThreshold(~ReduceBlock(not_low, Larger()), high, count, for_each);

  int own = 0;
  for_each([&](Key key, int) { own += key >= threshold; });
  __syncthreads();
  int32_t* out = wave.chosen + int64_t{wave.first_row + static_cast<int>(blockIdx.x)} * count +
                 (RunningTotal(own) - own);
  for_each([&](Key key, int) {
    if (key >= threshold) *out++ = KeyIndex(key);
  });
}

void LaunchWave(Launcher& launcher, Wave wave) {
  const int multiprocessors = launcher.traits().multiprocessors;
  const int most_key_blocks = DivideUp(wave.stride, kBlockKeys);
  const bool fills_card = most_key_blocks * DivideUp(wave.rows, kMostBlockRows) >= multiprocessors;
  if (wave.is_prefill) wave.block_rows = fills_card ? kMostBlockRows : kTileRows;
  const int row_blocks = DivideUp(wave.rows, wave.block_rows);
  const int key_blocks = std::min(most_key_blocks, DivideUp(4 * multiprocessors, row_blocks));
  WithHeadDim(wave.indexer.keys.width, [&](auto head_dim) {
    launcher.Launch(ScoreKeys<head_dim()>, {dim3(key_blocks, row_blocks), kWarps * kWarp}, wave);
  });
  launcher.Launch(ChooseKeys, {dim3(wave.rows), kSelectThreads}, wave);
}

}  // namespace

void IndexerTopK(Launcher& launcher, const Batch& batch, const IndexerProblem& indexer,
                 const IndexerScratch& scratch) {
  const auto launch = [&](int first_row, int rows, bool is_prefill, int stride) {
    LaunchWave(launcher, {indexer, batch.places, first_row, rows, is_prefill, scratch.scores,
                          stride, scratch.chosen});
  };
  if (scratch.most_entries <= indexer.most_unlisted()) return;
  const int decode_rows = batch.verify_checkpoints != nullptr ? batch.rows : batch.decode_rows;
  if (decode_rows > 0) launch(0, decode_rows, false, scratch.most_entries);
  for (const PrefillChunk& prefill : batch.prefills) {
    const int stride = indexer.keys.VisibleAt(prefill.first.position + prefill.rows - 1);
    if (stride <= indexer.most_unlisted()) continue;
    const auto wave_rows =
        static_cast<int>(std::min<int64_t>(scratch.score_count / stride, prefill.rows));
    // The first with more than top-k keys.
    const int first_position = (indexer.most_unlisted() + 1) * indexer.keys.ratio - 1;
    for (int row = std::max(first_position - prefill.first.position, 0); row < prefill.rows;
         row += wave_rows) {
      launch(prefill.first_row + row, std::min(wave_rows, prefill.rows - row), true, stride);
    }
  }
}

}  // namespace yoke::cuda
