// The chunked gated delta rule on tensor cores, 16 tokens at a time (Yang et al., 2024).
//
// With G(i) the product of a chunk's decays up to token i, and S the state before the chunk:
//
//   r(i) = v(i) - G(i) S k(i)                     u = T r
//   o(i) = G(i) S q(i) + (M u)(i)                 S = G(15) S + sum of G(15) / G(j) u(j) k(j)'
//
// M(i, j) = G(i) / G(j) q(i) . k(j) for j <= i. T = inverse(I + L) diag(beta), where L(i, j) =
// beta(i) G(i) / G(j) k(i) . k(j) for j < i. A first kernel finds T and M for all chunks at once.
// In the second, each warp keeps 16 rows of one head's S in registers and walks along the chunks.
//
// In KDA, G is a vector over the key channels. The first kernel then multiplies it into the queries
// and keys. It forms G(i) / G(j) as a product of retentions, since 1 / G(j) alone can overflow.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/program/cuda_scratch.h"
#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/recurrence/delta_rule_chunked.h"
#include "kernels/cuda/recurrence/delta_rule_recurrent.h"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {
namespace {

constexpr int kRows = kDeltaChunkRows;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kChunksAhead = 4;  // That the walk prefetches.

// What a value head needs of one chunk.
struct alignas(16) ChunkFactors {
  half solved[kRows][kRows];   // T
  half matches[kRows][kRows];  // M
  float since_start[kRows];    // G(i)
  float until_end[kRows];      // G(15) / G(j)
};
static_assert(sizeof(ChunkFactors) == kDeltaChunkBytes);

// Rows of float16 values, swizzled alike in VRAM and in shared memory.
template <int kHeadDim, int kCount>
struct alignas(128) HalfRows {
  uint4 pieces[kCount][kHeadDim / 8];

  YOKE_DEVICE const uint4* At(int row, int piece) const {
    return &pieces[row][Swizzled(row, piece)];
  }

  YOKE_DEVICE void Write(int row, int quad, float4 values) {
    reinterpret_cast<uint2*>(&pieces[row][Swizzled(row, quad / 2)])[quad % 2] =
        PackActivations(values);
  }
};

// A key head's queries, then its keys.
template <int kHeadDim>
struct ChunkHeads : HalfRows<kHeadDim, 2 * kRows> {
  // Operands with the tokens as columns, for 16 values from piece 2 * step on.
  YOKE_DEVICE void Load(uint32_t (&tiles)[4], bool keys, int step) const {
    LoadTiles(tiles,
              this->At(keys * kRows + Lane() / 16 * 8 + Lane() % 8, 2 * step + Lane() / 8 % 2));
  }
};

// What else KDA needs of a chunk to update S.
template <int kHeadDim>
struct ChunkUpdate {
  HalfRows<kHeadDim, kRows> keys;  // G(15) / G(j) k(j)
  float4 kept[kHeadDim / 4];       // G(15)
};

// Consecutive rows of one sequence.
struct Segment {
  DeltaRule rule;
  PrefillChunk prefill;
  int copy_slot;          // Gets the state too, unless it is negative.
  ChunkFactors* factors;  // [value heads][chunks]
  void* heads;            // [key heads][chunks], and in KDA then as many ChunkUpdates.
  int chunks;
};

template <int kHeadDim>
YOKE_DEVICE ChunkHeads<kHeadDim>& StoredHeads(const Segment& segment, int head, int chunk) {
  return static_cast<ChunkHeads<kHeadDim>*>(
      segment.heads)[head % segment.rule.key_heads * segment.chunks + chunk];
}

template <int kHeadDim>
YOKE_DEVICE ChunkUpdate<kHeadDim>& StoredUpdate(const Segment& segment, int head, int chunk) {
  auto* end = &StoredHeads<kHeadDim>(segment, 0, segment.rule.key_heads * segment.chunks);
  return reinterpret_cast<ChunkUpdate<kHeadDim>*>(end)[head * segment.chunks + chunk];
}

// Of a lane's element i in a 16 x 16 result.
YOKE_DEVICE int ResultRow(int i) { return LaneRow() + i % 4 / 2 * 8; }
YOKE_DEVICE int ResultColumn(int i) { return i / 4 * 8 + 2 * LaneColumn() + i % 2; }

// One warp. `products` are q . k, and then k . k.
YOKE_DEVICE void FindFactors(const DeltaRule& rule, int head, int first_row, int rows,
                             const float (&products)[2][2][4], ChunkFactors& out) {
  __shared__ float lower[kWarps][kRows][kRows + 1];
  const int token = Lane() % kRows;
  const float beta = token < rows ? rule.Beta(first_row + token, head) : 0;
  float log_decay =
      token < rows && !rule.decays_by_channel() ? rule.Decay(first_row + token, head) : 0;
#pragma unroll
  for (int distance = 1; distance < kRows; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, log_decay, distance, kRows);
    if (token >= distance) log_decay += before;
  }
  const auto of = [](float value, int other) { return __shfl_sync(kAllLanes, value, other); };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = ResultRow(i);
    const int column = ResultColumn(i);
    const float kept = __expf(fminf(of(log_decay, row) - of(log_decay, column), 0));
    out.matches[row][column] = __float2half(column <= row ? kept * products[0][i / 4][i % 4] : 0);
    lower[Warp()][row][column] = of(beta, row) * kept * products[1][i / 4][i % 4];
  }
  const float until_end = __expf(of(log_decay, kRows - 1) - log_decay);
  __syncwarp();
  if (Lane() >= kRows) return;
  out.since_start[token] = __expf(log_decay);
  out.until_end[token] = until_end;
  float column[kRows];  // By forward substitution.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    column[i] = i == token ? beta : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) column[i] -= lower[Warp()][i][j] * column[j];
    out.solved[i][token] = __float2half(column[i]);
  }
}

// The grid is (chunks, key heads). Tokens past the end have zeros, and change nothing.
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads) PrepareChunks(const __grid_constant__ Segment segment) {
  __shared__ ChunkHeads<kHeadDim> heads;
  constexpr int kQuads = kHeadDim / 4;
  AwaitPrevious();
  AllowNext();
  const DeltaRule& rule = segment.rule;
  const int first_row = segment.prefill.first_row + blockIdx.x * kRows;
  const int rows = segment.prefill.rows - blockIdx.x * kRows;
  auto& stored = StoredHeads<kHeadDim>(segment, blockIdx.y, blockIdx.x);
#pragma unroll
  for (int i = threadIdx.x; i < 2 * kRows * kQuads; i += kThreads) {
    const int line = i / kQuads;
    const int row = first_row + line % kRows;
    const float* head = line < kRows ? rule.Query(row, blockIdx.y) : rule.Key(row, blockIdx.y);
    const float4 quad =
        line % kRows < rows ? reinterpret_cast<const float4*>(head)[i % kQuads] : float4{};
    heads.Write(line, i % kQuads, quad);
    stored.Write(line, i % kQuads, quad);
  }
  __syncthreads();

  float products[2][2][4] = {};
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step) {
    uint32_t q[4];
    uint32_t k[4];
    heads.Load(q, false, step);
    heads.Load(k, true, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Mma(products[0][i], {q[0], q[2], q[1], q[3]}, k[2 * i], k[2 * i + 1]);
      Mma(products[1][i], {k[0], k[2], k[1], k[3]}, k[2 * i], k[2 * i + 1]);
    }
  }
  for (int head = blockIdx.y + Warp() * rule.key_heads; head < rule.value_heads;
       head += kWarps * rule.key_heads) {
    FindFactors(rule, head, first_row, rows, products,
                segment.factors[head * segment.chunks + blockIdx.x]);
  }
}

// PrepareChunks for KDA. A few lanes share the channels of key j, which decays as they go through
// the tokens i.
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    PrepareChunksByChannel(const __grid_constant__ Segment segment) {
  constexpr int kKeyLanes = kThreads / kRows;
  constexpr int kQuads = kHeadDim / 4;
  constexpr int kOwn = kQuads / kKeyLanes;
  __shared__ float4 queries[kRows][kQuads], keys[kRows][kQuads], retentions[kRows][kQuads];
  __shared__ float all_products[2][kRows][kRows + 1];
  AwaitPrevious();
  AllowNext();
  const DeltaRule& rule = segment.rule;
  const int head = blockIdx.y;
  const int first_row = segment.prefill.first_row + blockIdx.x * kRows;
  const int rows = segment.prefill.rows - blockIdx.x * kRows;
  const int j = threadIdx.x / kKeyLanes;
  const auto quad = [](int n) { return n * kKeyLanes + threadIdx.x % kKeyLanes; };
  const float4 ones = {1, 1, 1, 1};
  float4 key[kOwn];
  float4 since_start[kOwn];
#pragma unroll
  for (int n = 0; n < kOwn; ++n) {
    const auto read = [&](const float* values, float4 past_end) {
      return j < rows ? reinterpret_cast<const float4*>(values)[quad(n)] : past_end;
    };
    queries[j][quad(n)] = read(rule.Query(first_row + j, head), {});
    keys[j][quad(n)] = key[n] = read(rule.Key(first_row + j, head), {});
    retentions[j][quad(n)] = read(rule.Retention(first_row + j, head), ones);
    since_start[n] = ones;
  }
  __syncthreads();

#pragma unroll 2
  for (int i = 0; i < kRows; ++i) {
    float with_query = 0;
    float with_key = 0;
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const float4 retention = retentions[i][quad(n)];
      if (i > j) {
        key[n] = key[n] * retention;
      } else {
        since_start[n] = since_start[n] * retention;
      }
      with_query = AddDot(with_query, queries[i][quad(n)], key[n]);
      with_key = AddDot(with_key, keys[i][quad(n)], key[n]);
    }
    with_query = SumLanes<kKeyLanes>(with_query);
    with_key = SumLanes<kKeyLanes>(with_key);
    if (quad(0) == 0) all_products[0][i][j] = with_query, all_products[1][i][j] = with_key;
  }
  auto& stored = StoredHeads<kHeadDim>(segment, head, blockIdx.x);
  auto& update = StoredUpdate<kHeadDim>(segment, head, blockIdx.x);
#pragma unroll
  for (int n = 0; n < kOwn; ++n) {
    stored.Write(j, quad(n), queries[j][quad(n)] * since_start[n]);
    stored.Write(kRows + j, quad(n), keys[j][quad(n)] * since_start[n]);
    update.keys.Write(j, quad(n), key[n]);
    if (j == kRows - 1) update.kept[quad(n)] = since_start[n];
  }
  __syncthreads();

  if (Warp() != 0) return;
  float products[2][2][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    products[i / 8][i / 4 % 2][i % 4] = all_products[i / 8][ResultRow(i % 8)][ResultColumn(i % 8)];
  }
  FindFactors(rule, head, first_row, rows, products,
              segment.factors[head * segment.chunks + blockIdx.x]);
}

// 16 values by 16 tokens.
struct Block16 {
  float at[2][4] = {};

  YOKE_DEVICE float& operator[](int i) { return at[i / 4][i % 4]; }

  YOKE_DEVICE void ToOperand(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = PackActivations(at[i / 2][i % 2 * 2], at[i / 2][i % 2 * 2 + 1]);
  }

  // Column i gains the sum over j of matrix(i, j) times column j of `input`.
  YOKE_DEVICE void AddProduct(const Block16& input, const half (&matrix)[kRows][kRows]) {
    uint32_t a[4];
    input.ToOperand(a);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* words = reinterpret_cast<const uint32_t*>(matrix[8 * i + LaneRow()]);
      Mma(at[i], a, words[LaneColumn()], words[LaneColumn() + 4]);
    }
  }
};

template <int kHeadDim>
struct Stage {
  ChunkHeads<kHeadDim> heads;
  ChunkFactors factors;
  ChunkUpdate<kHeadDim> update;

  YOKE_DEVICE void Request(const Segment& segment, int head, int chunk) {
    const auto copy = []<typename T>(T& to, const T& from) {
      constexpr int kPieces = sizeof(T) / sizeof(uint4);
#pragma unroll
      for (int first = 0; first < kPieces; first += kThreads) {
        const int i = first + threadIdx.x;
        if (first + kThreads > kPieces && i >= kPieces) break;
        CopyAsync(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i);
      }
    };
    copy(heads, StoredHeads<kHeadDim>(segment, head, chunk));
    copy(factors, segment.factors[head * segment.chunks + chunk]);
    if (segment.rule.decays_by_channel())
      copy(update, StoredUpdate<kHeadDim>(segment, head, chunk));
  }
};

template <int kHeadDim, bool kByChannel>
class WarpState {
 public:
  YOKE_DEVICE void Load(const float* rows) {
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(rows + Offset(i));
      state_[i / 2][i % 2 * 2] = pair.x, state_[i / 2][i % 2 * 2 + 1] = pair.y;
    }
  }

  YOKE_DEVICE void Store(float* rows) const {
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      *reinterpret_cast<float2*>(rows + Offset(i)) = {state_[i / 2][i % 2 * 2],
                                                      state_[i / 2][i % 2 * 2 + 1]};
    }
  }

  // Returns the chunk's results.
  YOKE_DEVICE Block16 Advance(const Stage<kHeadDim>& stage, Block16 values) {
    const ChunkFactors& factors = stage.factors;
    Block16 known;
    Block16 results;
#pragma unroll
    for (int step = 0; step < kPieces / 2; ++step) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = state_[2 * step + i / 2] + i % 2 * 2;
        a[i] = PackHalves(pair[0], pair[1]);
      }
      uint32_t q[4];
      uint32_t k[4];
      stage.heads.Load(q, false, step);
      stage.heads.Load(k, true, step);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Mma(known.at[i], a, k[2 * i], k[2 * i + 1]);
        Mma(results.at[i], a, q[2 * i], q[2 * i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] -= factors.since_start[ResultColumn(i)] * known[i];
      results[i] *= factors.since_start[ResultColumn(i)];
    }
    Block16 changes;
    changes.AddProduct(values, factors.solved);
    results.AddProduct(changes, factors.matches);
    Update(stage, changes);
    return results;
  }

 private:
  static constexpr int kPieces = kHeadDim / 8;

  static YOKE_DEVICE int Offset(int i) {
    return (LaneRow() + i % 2 * 8) * kHeadDim + i / 2 * 8 + 2 * LaneColumn();
  }

  YOKE_DEVICE void Update(const Stage<kHeadDim>& stage, Block16 changes) {
#pragma unroll
    for (int i = 0; i < 8; ++i) changes[i] *= stage.factors.until_end[ResultColumn(i)];
    uint32_t a[4];
    changes.ToOperand(a);
    const float kept = stage.factors.since_start[kRows - 1];
    const auto* kept_by_channel = reinterpret_cast<const float*>(stage.update.kept);
    const auto key = [&](int row, int piece) {
      return kByChannel ? stage.update.keys.At(row, piece) : stage.heads.At(kRows + row, piece);
    };
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      uint32_t k[4];
      LoadTransposedTiles(k, key(Lane() % 16, piece + Lane() / 16));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        state_[piece + i / 4][i % 4] *=
            kByChannel ? kept_by_channel[8 * piece + ResultColumn(i)] : kept;
      }
      Mma(state_[piece], a, k[0], k[1]);
      Mma(state_[piece + 1], a, k[2], k[3]);
    }
  }

  float state_[kPieces][4] = {};
};

// Brings what the block needs of a chunk into the L2 cache. The walk is one long chain, so it would
// otherwise take the latency of VRAM at every step.
template <int kHeadDim>
YOKE_DEVICE void PrefetchChunk(const Segment& segment, int head, int chunk) {
  constexpr int kSectorPairBytes = 64;
  constexpr int kRowThreads = kWarps * 16 * sizeof(float) / kSectorPairBytes;
  if (chunk >= segment.chunks) return;
  const auto prefetch = [](const auto& whole) {
    if (threadIdx.x * kSectorPairBytes >= sizeof(whole)) return;
    PrefetchToL2(reinterpret_cast<const uint8_t*>(&whole) + threadIdx.x * kSectorPairBytes);
  };
  prefetch(StoredHeads<kHeadDim>(segment, head, chunk));
  prefetch(segment.factors[head * segment.chunks + chunk]);
  const int token = chunk * kRows + threadIdx.x / kRowThreads;
  if (threadIdx.x >= kRows * kRowThreads || token >= segment.prefill.rows) return;
  PrefetchToL2(segment.rule.Value(segment.prefill.first_row + token, head) +
               (blockIdx.y * kWarps + threadIdx.x % kRowThreads) * 16);
}

// The grid is (value heads, blocks of a head's values).
template <int kHeadDim, bool kByChannel>
__global__ void __launch_bounds__(kThreads) WalkChunks(const __grid_constant__ Segment segment) {
  __shared__ Stage<kHeadDim> stages[2];
  AwaitPrevious();
  AllowNext();
  const DeltaRule& rule = segment.rule;
  const PrefillChunk& prefill = segment.prefill;
  const int chunks = segment.chunks;
  const int head = blockIdx.x;
  const int first_value = (blockIdx.y * kWarps + Warp()) * 16;
  float* const first = rule.Value(prefill.first_row, head) + first_value;
  const auto for_each_value = [&](int chunk, auto visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = chunk * kRows + ResultColumn(i);
      if (token < prefill.rows) visit(i, first + int64_t{token} * rule.heads.width + ResultRow(i));
    }
  };
  WarpState<kHeadDim, kByChannel> state;
  if (prefill.first.position > 0) state.Load(rule.StateOf(prefill.first.slot, head, first_value));
  Block16 next;
  stages[0].Request(segment, head, 0);
  for_each_value(0, [&](int i, const float* value) { next[i] = *value; });
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    AwaitCopies();
    const Block16 values = next;
    next = {};
    if (chunk + 1 < chunks) stages[(chunk + 1) % 2].Request(segment, head, chunk + 1);
    for_each_value(chunk + 1, [&](int i, const float* value) { next[i] = *value; });
    PrefetchChunk<kHeadDim>(segment, head, chunk + kChunksAhead);
    Block16 results = state.Advance(stages[chunk % 2], values);
    for_each_value(chunk, [&](int i, float* value) { *value = results[i]; });
  }
  state.Store(rule.StateOf(prefill.first.slot, head, first_value));
  if (segment.copy_slot >= 0) state.Store(rule.StateOf(segment.copy_slot, head, first_value));
}

void LaunchSegment(Launcher& launcher, const DeltaRule& rule, const PrefillChunk& prefill,
                   int copy_slot, std::byte* scratch) {
  const int chunks = DivideUp(prefill.rows, kRows);
  auto* factors = reinterpret_cast<ChunkFactors*>(scratch);
  const Segment segment = {rule,  prefill, copy_slot, factors, factors + rule.value_heads * chunks,
                           chunks};
  WithHeadDim(rule.head_dim, [&](auto head_dim) {
    const bool by_channel = rule.decays_by_channel();
    launcher.Launch(by_channel ? PrepareChunksByChannel<head_dim()> : PrepareChunks<head_dim()>,
                    {dim3(chunks, rule.key_heads), kThreads}, segment);
    launcher.Launch(by_channel ? WalkChunks<head_dim(), true> : WalkChunks<head_dim(), false>,
                    {dim3(rule.value_heads, head_dim() / 16 / kWarps), kThreads}, segment);
  });
}

}  // namespace

void DeltaRuleForPrefills(Launcher& launcher, const Batch& batch, const DeltaRule& rule,
                          std::byte* scratch) {
  std::span<const StateCheckpoint> later = batch.checkpoints;
  for (PrefillChunk rest : batch.prefills) {
    const auto is_inside = [&](const StateCheckpoint& checkpoint) {
      return checkpoint.row < rest.first_row + rest.rows;
    };
    const std::span<const StateCheckpoint> checkpoints =
        later.first(std::ranges::count_if(later, is_inside));
    later = later.subspan(checkpoints.size());
    if (rest.rows <= kMaxVerifyRows) {
      DeltaRuleForShortChunk(launcher, batch, rule, rest, checkpoints);
      continue;
    }
    for (const StateCheckpoint& checkpoint : checkpoints) {
      const int rows = checkpoint.row + 1 - rest.first_row;
      LaunchSegment(launcher, rule, {rest.first_row, rows, rest.first}, checkpoint.slot, scratch);
      rest = {
          rest.first_row + rows, rest.rows - rows, {rest.first.slot, rest.first.position + rows}};
    }
    if (rest.rows > 0) LaunchSegment(launcher, rule, rest, -1, scratch);
  }
}

}  // namespace yoke::cuda
