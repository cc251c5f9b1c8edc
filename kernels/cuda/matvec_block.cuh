// The steps of a block that multiplies some rows of a matrix by one vector.
//
// A decode step is a chain of small products, so latency counts as much as bandwidth. A block
// therefore requests all of its weights at once, into shared memory, and before it waits for the
// previous kernel if it can. A row's sum has one order whatever the block's shape.
#pragma once

#include "kernels/cuda/matvec_shape.h"
#include "kernels/cuda/planes.cuh"

namespace yoke::cuda {

// A matrix, or the offset of one in each expert's slot.
struct MatVecWeights {
  int64_t address;
  int rows;
  WeightType type;
  PlaneWidths widths;
};

// Normalised rows if `normed.rows.data` is set, and otherwise float16 values.
struct MatVecInput {
  Normed normed;
  const half* halves;
};

class MatVecBlock {
 public:
  YOKE_DEVICE explicit MatVecBlock(const MatVecShape& shape)
      : shape_(shape),
        stream_(threadIdx.x / shape.stream_threads),
        thread_(threadIdx.x % shape.stream_threads),
        partial_stride_((shape.block_rows + kTeamRows - 1) / kTeamRows * kTeamRows) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Barrier()) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
#endif
  }

  // The stream that this thread works on. Spare threads get one past the last.
  YOKE_DEVICE int stream() const { return stream_; }

  // Starts to copy this block's rows of the thread's stream. A thread that does not call this
  // multiplies nothing.
  YOKE_DEVICE void RequestWeights(const MatVecWeights& weights, const void* slot, int first_row) {
    type_ = weights.type;
    rows_ = min(shape_.block_rows, weights.rows - first_row);
    const PlaneWidths widths = weights.widths;
    const Planes begin = Planes::Of(static_cast<const uint8_t*>(slot) + weights.address, widths,
                                    int64_t{weights.rows} * shape_.groups)
                             .Skip(widths, int64_t{first_row} * shape_.groups);
    const int groups = rows_ * shape_.groups;
    int free = stream_ * shape_.stream_bytes;
    words_ = Request(begin.words, groups * widths.word_bytes, free);
    sides_ = Request(begin.sides, groups * widths.side_bytes, free);
    heads_ = Request(begin.heads, (groups >> widths.block_shift) * widths.head_bytes, free);
  }

  // Reads `vectors` consecutive vectors of `input` from number `first` on. The division by the RMS
  // is left to input_scale(), which saves a barrier.
  YOKE_DEVICE void LoadInput(const MatVecInput& input, int first, int vectors) {
    const int width = shape_.groups * kGroupWeights;
    input_groups_ = vectors * shape_.groups;
    const int pieces = input_groups_ * 4;  // Of 8 values.
    float squares = 0;
    // Whole warps go round together, since neighbouring lanes exchange their maxima.
    for (int piece = threadIdx.x; piece - Lane() < pieces; piece += kMatVecThreads) {
      const bool present = piece < pieces;
      const int64_t offset = int64_t{first} * width + 8 * piece;
      float4 low = {};
      float4 high = {};
      if (present && input.halves != nullptr) {
        const uint4 bits = *reinterpret_cast<const uint4*>(input.halves + offset);
        low = UnpackHalves(uint2{bits.x, bits.y});
        high = UnpackHalves(uint2{bits.z, bits.w});
      } else if (present) {
        const auto* values = reinterpret_cast<const float4*>(input.normed.rows.data + offset);
        const auto* weights = reinterpret_cast<const float4*>(input.normed.weights) + 2 * piece;
        low = values[0] * weights[0];
        high = values[1] * weights[1];
        squares = AddDot(AddDot(squares, values[0], values[0]), values[1], values[1]);
      }
      if (shape_.floats >= 0 && present) {
        Shared<float4>(shape_.floats)[2 * piece] = low;
        Shared<float4>(shape_.floats)[2 * piece + 1] = high;
      }
      if (shape_.codes >= 0) Quantise(piece, present, low, high);
    }
    if (input.halves != nullptr) return;
    squares = SumLanes(squares);
    if (Lane() == 0) WarpSquares()[Warp()] = squares;
  }

  // Waits for the weights, and multiplies the thread's stream by loaded vector number `vector`.
  YOKE_DEVICE void Multiply(int vector) {
    AwaitWeights();
    if (rows_ > 0) {
      formats::WithFormat(type_, [&]<typename Format>(Format) { MultiplyAs<Format>(vector); });
    }
    __syncthreads();
  }

  // These two may be called after Multiply.
  YOKE_DEVICE float RowSum(int stream, int row) const {
    const float* partials = Partials(stream) + row;
    float sum = 0;
#pragma unroll 4
    for (int span = 0; span < shape_.spans; ++span) sum += partials[span * partial_stride_];
    return sum;
  }

  YOKE_DEVICE float input_scale(const MatVecInput& input) const {
    if (input.halves != nullptr) return 1;
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < kMatVecThreads / kWarp / 4; ++i) {
      sums = sums + reinterpret_cast<const float4*>(WarpSquares())[i];
    }
    return InverseRms(sums.x + sums.y + (sums.z + sums.w), input.normed.rows.width,
                      input.normed.epsilon);
  }

 private:
  static YOKE_DEVICE uint32_t Barrier() {
    __shared__ uint64_t barrier;
    return SharedAddress(&barrier);
  }

  static YOKE_DEVICE float* WarpSquares() {
    __shared__ __align__(16) float squares[kMatVecThreads / kWarp];
    return squares;
  }

  YOKE_DEVICE float* Partials(int stream) const {
    return Shared<float>(shape_.partials) + stream * shape_.spans * partial_stride_;
  }

  // The quantised input is three arrays with 16 bytes for each group: its first 16 codes, its last
  // 16, and {scale, sum of the first half, sum of the second half, sum}.
  template <typename T>
  YOKE_DEVICE T* InputArray(int array) const {
    return Shared<T>(shape_.codes + array * input_groups_ * 16);
  }

  // Copies the 16-byte pieces that cover a range to `free`, and returns where the range begins.
  YOKE_DEVICE int Request(const uint8_t* source, int bytes, int& free) const {
    if (bytes == 0) return free;
    const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(source) % 16);
    const int covered = (skew + bytes + 15) / 16 * 16;
#if __CUDA_ARCH__ >= 900
    if (thread_ == 0) {
      asm volatile(
          "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
              "r"(SharedAddress(Shared(free))),
          "l"(source - skew), "r"(covered), "r"(Barrier())
          : "memory");
    }
#else
#pragma unroll 4
    for (int i = thread_ * 16; i < covered; i += shape_.stream_threads * 16) {
      CopyAsync(Shared(free + i), source - skew + i);
    }
#endif
    free += covered;
    return free - covered + skew;
  }

  static YOKE_DEVICE void AwaitWeights() {
#if __CUDA_ARCH__ >= 900
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Barrier()) : "memory");
    }
    constexpr int kMostTries = 1 << 26;
    for (int tries = 0, done = 0; done == 0; ++tries) {
      if (tries == kMostTries) __trap();
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; "
          "selp.s32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(Barrier())
          : "memory");
    }
#else
    AwaitCopies();
#endif
  }

  // Four neighbouring lanes hold a group.
  YOKE_DEVICE void Quantise(int piece, bool present, float4 low, float4 high) const {
    const auto largest = [](float4 v) {
      return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
    };
    const float scale = MaxLanes<4>(fmaxf(largest(low), largest(high))) * (1.0F / 127);
    const float inverse = __frcp_rn(fmaxf(scale, 1e-30F));
    const auto pack = [inverse](float4 v) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
      const auto code = [inverse](float x) { return __float_as_uint(fmaf(x, inverse, 0x1.8p23F)); };
      return __byte_perm(__byte_perm(code(v.x), code(v.y), 0x40),
                         __byte_perm(code(v.z), code(v.w), 0x40), 0x5410);
    };
    const uint2 codes = {pack(low), pack(high)};
    constexpr int kOnes = 0x01010101;
    const int first = SumLanes<2>(
        __dp4a(static_cast<int>(codes.x), kOnes, __dp4a(static_cast<int>(codes.y), kOnes, 0)));
    const int second = __shfl_xor_sync(kAllLanes, first, 2);
    if (!present) return;
    const int group = piece / 4;
    InputArray<uint2>(piece / 2 % 2)[2 * group + piece % 2] = codes;
    if (piece % 4 != 0) return;
    InputArray<float4>(2)[group] = float4{1, static_cast<float>(first), static_cast<float>(second),
                                          static_cast<float>(first + second)} *
                                   scale;
  }

  template <typename Format>
  YOKE_DEVICE void DotQuantised(const int (&index)[kTeamRows], int group, int input_group,
                                float (&sums)[kTeamRows]) const {
    const Planes planes = {Shared(words_), Shared(sides_), Shared(heads_)};
    const int4 x[2] = {InputArray<int4>(0)[input_group], InputArray<int4>(1)[input_group]};
    const float4 factors = InputArray<float4>(2)[input_group];
    const auto dot = [](const uint32_t* codes, int4 x, int sum) {
      sum = __dp4a(static_cast<int>(codes[0]), x.x, sum);
      sum = __dp4a(static_cast<int>(codes[1]), x.y, sum);
      sum = __dp4a(static_cast<int>(codes[2]), x.z, sum);
      return __dp4a(static_cast<int>(codes[3]), x.w, sum);
    };
#pragma unroll
    for (int row = 0; row < kTeamRows; ++row) {
      const formats::Tile tile = PackedGroup<Format>::Load(planes, index[row]).Unpack(group);
      const int first = dot(tile.codes, x[0], 0);
      if constexpr (Format::kForm.split_scale) {
        const float second = tile.scale[1] * static_cast<float>(dot(tile.codes + 4, x[1], 0));
        sums[row] = fmaf(tile.scale[0], static_cast<float>(first), second) * factors.x;
        if constexpr (Format::kForm.has_offset) {
          sums[row] = fmaf(tile.offset[1], factors.z, fmaf(tile.offset[0], factors.y, sums[row]));
        }
      } else {
        sums[row] = tile.scale[0] * factors.x * static_cast<float>(dot(tile.codes + 4, x[1], first));
        if constexpr (Format::kForm.has_offset) {
          sums[row] = fmaf(tile.offset[0], factors.w, sums[row]);
        }
      }
    }
  }

  template <typename Format>
  YOKE_DEVICE void DotFloats(const int (&index)[kTeamRows], int input_group,
                             float (&sums)[kTeamRows]) const {
#pragma unroll 4
    for (int i = 0; i < kGroupWeights / 4; ++i) {
      const int quad = (i + Lane()) % (kGroupWeights / 4);  // Lanes start in different banks.
      const float4 x = Shared<float4>(shape_.floats)[input_group * 8 + quad];
#pragma unroll
      for (int row = 0; row < kTeamRows; ++row) {
        sums[row] = AddDot(sums[row], LoadFloats<Format>(Shared(words_), index[row] * 8 + quad), x);
      }
    }
  }

  template <typename Format>
  YOKE_DEVICE void MultiplyAs(int vector) const {
    const int teams = shape_.stream_threads / kTeamLanes;
    const int lane = thread_ % kTeamLanes;
    const unsigned team_mask = 0xFFU << (Lane() - lane);
#pragma unroll 1
    for (int unit = thread_ / kTeamLanes;; unit += teams) {
      const int quad = __float2int_rz((static_cast<float>(unit) + 0.5F) * inverse_spans());
      const int span = unit - quad * shape_.spans;
      const int first_row = quad * kTeamRows;
      if (first_row >= rows_) return;
      const int group = span * kTeamLanes + lane;
      float sums[kTeamRows] = {};
      if (group < shape_.groups) {
        int index[kTeamRows];
#pragma unroll
        for (int row = 0; row < kTeamRows; ++row) {
          index[row] = min(first_row + row, rows_ - 1) * shape_.groups + group;
        }
        if constexpr (IsFloat(Format::kType)) {
          DotFloats<Format>(index, vector * shape_.groups + group, sums);
        } else {
          DotQuantised<Format>(index, group, vector * shape_.groups + group, sums);
        }
      }
      // Each exchange halves the rows that a lane is left with, until lanes 2r and 2r + 1 have r.
      const auto exchange = [=](float low, float high, int distance) {
        const bool upper = (lane & distance) != 0;
        return __fadd_rn(upper ? high : low, __shfl_xor_sync(team_mask, upper ? low : high, distance));
      };
      float sum = exchange(exchange(sums[0], sums[2], 4), exchange(sums[1], sums[3], 4), 2);
      sum += __shfl_xor_sync(team_mask, sum, 1);
      if (lane % 2 == 0) Partials(stream_)[span * partial_stride_ + first_row + lane / 2] = sum;
    }
  }

  YOKE_DEVICE float inverse_spans() const { return __fdividef(1, static_cast<float>(shape_.spans)); }

  const MatVecShape& shape_;
  const int stream_;
  const int thread_;  // Within the stream.
  const int partial_stride_;
  int input_groups_ = 0;
  int rows_ = 0;
  WeightType type_ = {};
  int words_ = 0, sides_ = 0, heads_ = 0;  // Offsets in shared memory.
};

}  // namespace yoke::cuda
