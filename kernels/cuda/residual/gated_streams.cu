// Both projections are so small that each thread holds its weights, one group of two rows,
// unpacked in registers before it waits for the previous kernel.
#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/gemm/staged_group.cuh"
#include "kernels/cuda/read_ahead.cuh"
#include "kernels/cuda/residual/gated_streams.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlockInputs = 4;  // Of the batch's rows.
constexpr int kSumLanes = 8;
constexpr int kMostDownRows = kThreads / kSumLanes / kBlockInputs;
constexpr int kMostUpRows = kThreads / kBlockInputs;

// A block's share of a matrix.
struct Tiling {
  int groups;  // That it takes of a row.
  int rows;    // An even number.

  __host__ __device__ int partials_stride() const { return groups | 1; }
  // The sums of groups follow the staged inputs. Each input has a spare row of them.
  __host__ __device__ int partials_offset() const {
    return kBlockInputs * groups * int{sizeof(StagedGroup)};
  }
  int shared_bytes() const {
    return partials_offset() + kBlockInputs * (rows + 1) * partials_stride() * int{sizeof(float)};
  }

  YOKE_DEVICE float* Partials(int input, int row) const {
    return Shared<float>(partials_offset()) + (input * (rows + 1) + row) * partials_stride();
  }
};

class ThreadWeights {
 public:
  // matrix_row(i) is the block's i-th row.
  template <typename RowOfMatrix>
  YOKE_DEVICE ThreadWeights(const Tiling& tiling, const Matrix& matrix, int first_group,
                            RowOfMatrix matrix_row)
      : row_(threadIdx.x / tiling.groups * 2), group_(threadIdx.x % tiling.groups) {
    if (row_ >= tiling.rows) return;
    const int row_groups = matrix.columns / kGroupWeights;
    const int group = first_group + group_;
    const uint32_t indices[] = {
        static_cast<uint32_t>(min(matrix_row(row_), matrix.rows - 1) * row_groups + group),
        static_cast<uint32_t>(min(matrix_row(row_ + 1), matrix.rows - 1) * row_groups + group)};
    formats::WithFormat(matrix.type, [&]<typename Format>(Format) {
      if constexpr (!IsFloat(Format::kType)) {
        constexpr PlaneWidths kWidths = kPlaneWidths<Format>;
        const Planes planes = Planes::Of(matrix.data, kWidths, matrix.rows * row_groups);
        const PackedGroup<Format> packed[] = {
            PackedGroup<Format>::template Load<true>(planes, indices[0]),
            PackedGroup<Format>::template Load<true>(planes, indices[1])};
        const auto row_words = [&](int i) {
          return ByteRange{planes.words + (indices[i] - group_) * kWidths.word_bytes,
                           tiling.groups * kWidths.word_bytes};
        };
        PacedReads().Add(group_, tiling.groups, {row_words(0), row_words(1)});
        tiles_[0] = packed[0].Unpack(group);
        tiles_[1] = packed[1].Unpack(group);
      }
    });
  }

  // Follows the staging of `inputs`, and has a barrier at each end.
  YOKE_DEVICE void Multiply(const Tiling& tiling, int inputs) const {
    __syncthreads();
#pragma unroll 1
    for (int input = 0; input < inputs && row_ < tiling.rows; ++input) {
      const StagedGroup x = Shared<StagedGroup>()[input * tiling.groups + group_];
      float* partials = tiling.Partials(input, row_) + group_;
      partials[0] = Dot(tiles_[0], x);
      partials[tiling.partials_stride()] = Dot(tiles_[1], x);
    }
    __syncthreads();
  }

 private:
  int row_, group_;
  formats::Tile tiles_[2];
};

struct StreamArgs {
  GatedStreams problem;
  int rows;
  Tiling tiling;
  // What the first kernel leaves for the second: the streams after the pending write, and for each
  // stream its term of the low-rank products, which ends with its inverse RMS.
  Rows streams, low;
  int down_blocks;  // The rest have the injections' own matrix.
  ReadAhead ahead;

  YOKE_DEVICE float* LowOf(int row, int stream) const {
    return RowOf(low, row * problem.streams.count + stream);
  }
};

// The grid is (blocks of rows, streams, blocks of inputs): a block reads only one stream.
__global__ void __launch_bounds__(kThreads, 2) DownKernel(const __grid_constant__ StreamArgs args) {
  FetchArguments(args);
  const GatedStreams& problem = args.problem;
  const Tiling& tiling = args.tiling;
  const int stream = blockIdx.y;
  const int first_input = blockIdx.z * kBlockInputs;
  const int inputs = min(kBlockInputs, args.rows - first_input);
  const int first_column = stream * problem.streams.width;
  const bool injects = blockIdx.x >= args.down_blocks;
  const Matrix& matrix = injects ? problem.inject : problem.down;
  const int first_row = (blockIdx.x - (injects ? args.down_blocks : 0)) * tiling.rows;
  if (blockIdx.x == 0)
    PrefetchToL2(threadIdx.x, kThreads,
                 {problem.norm + first_column, problem.streams.width * int{sizeof(float)}});
  const ThreadWeights weights(tiling, matrix, stream * tiling.groups,
                              [&](int i) { return first_row + i; });

  const int own_input = threadIdx.x / kSumLanes / kMostDownRows;
  const int own_row = threadIdx.x / kSumLanes % kMostDownRows;
  const bool has_result = own_input < inputs && own_row < min(tiling.rows, matrix.rows - first_row);
  float* low = args.LowOf(first_input + own_input, stream);
  const int own_output = (injects ? problem.rank : 0) + first_row + own_row;
  const int pieces = 4 * tiling.groups;
  const rowwise::WriteStreams& write = problem.write;
  AwaitPrevious();
  AllowNext();

#pragma unroll 1
  for (int index = threadIdx.x; index - Lane() < inputs * pieces; index += kThreads) {
    const bool exists = index < inputs * pieces;
    const int input =
        min((index >= pieces) + (index >= 2 * pieces) + (index >= 3 * pieces), inputs - 1);
    const int piece = exists ? index - input * pieces : 0;
    const int row = first_input + input;
    const Piece norm = Piece::At(problem.norm + first_column, piece);
    Piece values = Piece::At(problem.streams.At(row, stream), piece);
    if (write.output.data != nullptr) {
      values =
          values + Piece::At(RowOf(write.output, row), piece) * write.factors[row].output[stream];
    }
    Quantise(values * norm, index, exists, Shared<StagedGroup>());
    const float squares = SumLanes<4>(values.Squares());
    if (!exists) continue;
    if (piece % 4 == 0) tiling.Partials(input, tiling.rows)[piece / 4] = squares;
    if (blockIdx.x == 0)
      reinterpret_cast<Piece*>(RowOf(args.streams, row) + first_column)[piece] = values;
  }
  args.ahead.Start();
  weights.Multiply(tiling, inputs);

  if (own_input >= inputs) return;
  const float* partials = tiling.Partials(own_input, has_result ? own_row : 0);
  const float* all_squares = tiling.Partials(own_input, tiling.rows);
  float sum = 0;
  float squares = 0;
#pragma unroll 5
  for (int i = threadIdx.x % kSumLanes; i < tiling.groups; i += kSumLanes)
    sum += partials[i], squares += all_squares[i];
  sum = SumLanes<kSumLanes>(sum);
  const float scale =
      InverseRms(SumLanes<kSumLanes>(squares), problem.streams.width, problem.epsilon);
  if (!has_result || threadIdx.x % kSumLanes != 0) return;
  low[own_output] = sum * scale * matrix.scale;
  if (own_output == 0) low[args.low.width - 1] = scale;
}

// The mean of the streams' terms.
YOKE_DEVICE Piece LowRankPiece(const StreamArgs& args, int row, int piece) {
  const int count = args.problem.streams.count;
  Piece sum = {};
#pragma unroll
  for (int stream = 0; stream < kMaxResidualStreams; ++stream) {
    if (stream < count) sum = sum + Piece::At(args.LowOf(row, stream), piece);
  }
  return sum * __frcp_rn(static_cast<float>(count));
}

// The grid is (blocks of columns, blocks of inputs). A block takes the same columns of every
// stream.
__global__ void __launch_bounds__(kThreads, 2) UpKernel(const __grid_constant__ StreamArgs args) {
  FetchArguments(args);
  const GatedStreams& problem = args.problem;
  const Tiling& tiling = args.tiling;
  const auto& [all_streams, count, width] = problem.streams;
  const int first_input = blockIdx.y * kBlockInputs;
  const int inputs = min(kBlockInputs, args.rows - first_input);
  const int first_column = blockIdx.x * (tiling.rows / kMaxResidualStreams);
  const auto column_of = [&](int i) { return first_column + i / kMaxResidualStreams; };
  const auto matrix_row = [&](int i) { return i % kMaxResidualStreams * width + column_of(i); };
  const ThreadWeights weights(tiling, problem.up, 0, matrix_row);

  const int own_input = threadIdx.x / kMostUpRows;
  const int own_row = threadIdx.x % kMostUpRows;
  const int row = first_input + own_input;
  const int stream = own_row % kMaxResidualStreams;
  const bool has_result =
      own_input < inputs && own_row < tiling.rows && stream < count && column_of(own_row) < width;
  const int at = matrix_row(own_row);
  const float norm = has_result ? problem.norm[at] / static_cast<float>(count) : 0;
  // The last warps stage the input, while the first fetch the streams.
  const int pieces = 4 * tiling.groups;
  const int thread = (kThreads / kWarp - 1 - Warp()) * kWarp + Lane();
  const int staged_input = min(thread / pieces, inputs - 1);
  const int piece = thread % pieces;
  AwaitPrevious();
  AllowNext();

  const float value = has_result ? RowOf(args.streams, row)[at] : 0;
  const float scale = has_result ? args.LowOf(row, stream)[args.low.width - 1] : 0;
  if (thread - Lane() < inputs * pieces) {
    const bool is_padding = 8 * piece >= problem.rank;
    const Piece low = LowRankPiece(args, first_input + staged_input, is_padding ? 0 : piece);
    Quantise(low.Map([=](float x) { return is_padding ? 0 : x * Sigmoid(x); }), thread,
             thread < inputs * pieces, Shared<StagedGroup>());
  }
  if (own_input < inputs && own_row == kMostUpRows - 1 && blockIdx.x == gridDim.x - 1 &&
      problem.down.rows + problem.inject.rows > problem.rank) {
    const Piece factors =
        LowRankPiece(args, row, problem.rank / 8).Map([](float x) { return 2 * Sigmoid(x); });
    *reinterpret_cast<float4*>(problem.factors[row].output) = factors.low;
  }
  args.ahead.Start();
  weights.Multiply(tiling, inputs);

  if (own_input >= inputs) return;
  float gated = 0;
  if (has_result) {
    const float* partials = tiling.Partials(own_input, own_row);
    float gate = 0;
#pragma unroll 5
    for (int i = 0; i < tiling.groups; ++i) gate += partials[i];
    gated = Sigmoid(gate * problem.up.scale) * value * scale * norm;
    RowOf(all_streams, row)[at] = value;
  }
  gated = SumLanes<kMaxResidualStreams>(gated);
  if (has_result && stream == 0) RowOf(problem.out, row)[column_of(own_row)] = gated;
}

// Gives each thread a group of two rows.
Tiling TileFor(int columns, int most_rows, int row_multiple) {
  const int groups = columns / kGroupWeights;
  return {groups, std::min(kThreads / groups * 2, most_rows) / row_multiple * row_multiple};
}

}  // namespace

bool FuseGatedStreams(Launcher& launcher, int rows, const GatedStreams& problem,
                      std::span<std::byte> scratch) {
  const auto& [streams, count, width] = problem.streams;
  const Tiling down = TileFor(width, kMostDownRows, 2);
  const Tiling up = TileFor(problem.up.columns, kMostUpRows, kMaxResidualStreams);
  // There is room for a whole piece of injections, whose last value is the inverse RMS.
  static_assert(kMaxResidualStreams == 4);
  const int low_width = problem.rank + 8;
  const bool has_floats = IsFloat(problem.down.type) || IsFloat(problem.up.type) ||
                          (problem.inject.rows > 0 && IsFloat(problem.inject.type));
  if (has_floats || problem.rank % 8 != 0 || down.rows == 0 ||
      kBlockInputs * 4 * up.groups > kThreads || down.shared_bytes() > kLeastSharedBytes - 1024 ||
      int64_t{sizeof(float)} * rows * (streams.width + count * low_width) > std::ssize(scratch)) {
    return false;
  }
  auto* floats = reinterpret_cast<float*>(scratch.data());
  StreamArgs args = {problem,
                     rows,
                     down,
                     {floats, streams.width},
                     {floats + int64_t{rows} * streams.width, low_width},
                     DivideUp(problem.down.rows, down.rows)};
  const std::span<const std::byte> next_weights = launcher.TakeNextWeights();
  const auto launch = [&](auto kernel, dim3 blocks, std::span<const std::byte> expected) {
    launcher.ExpectWeights(expected);
    args.ahead = ReadAhead::ByLastWave(launcher, static_cast<int>(blocks.x * blocks.y * blocks.z));
    launcher.Launch(kernel, {blocks, kThreads, args.tiling.shared_bytes(), Cache::kSmallest}, args);
  };
  const int copies = DivideUp(rows, kBlockInputs);
  launch(DownKernel,
         dim3(args.down_blocks + DivideUp(problem.inject.rows, down.rows), count, copies),
         BytesOf(problem.up));
  args.tiling = up;
  launch(UpKernel, dim3(DivideUp(width, up.rows / kMaxResidualStreams), copies), next_weights);
  return true;
}

}  // namespace yoke::cuda
