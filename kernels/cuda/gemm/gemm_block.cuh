// What the small-M and the large-M GEMM share.
//
// A warp owns 32 rows of the matrix, and walks along K in slabs of four quantisation groups. Lane
// (g, t) unpacks group t of the slab in rows 4g to 4g + 3, and so supplies the same part of K for
// which it reads 32 consecutive input values.
#pragma once

#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/gemm/scaled_quad.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {

inline constexpr int kWarpRows = 32;
inline constexpr int kSlabGroups = 4;
inline constexpr int kSlabColumns = kSlabGroups * kGroupWeights;

// The matrix and the rows of one tile. In a batched GEMM, `blockIdx.z` is the matrix.
struct TileWork {
  const std::byte* matrix = nullptr;  // Null if the block has nothing to do.
  const int32_t* pairs = nullptr;     // Null unless the GEMM is grouped.
  int first = 0;
  int rows = 0;

  YOKE_DEVICE TileWork(const GemmProblem& problem, int tile_rows, int index = blockIdx.y) {
    if (problem.slots == nullptr) {
      matrix = problem.matrix.data + blockIdx.z * problem.batch_stride_bytes;
      first = index * tile_rows;
      rows = min(tile_rows, problem.rows - first);
      return;
    }
    const PairsByExpert& groups = problem.groups;
    const ExpertTile tile = groups.tiles[index];
    if (index >= groups.counts[groups.experts]) return;
    if (tile.expert < problem.first_expert || tile.expert >= problem.end_expert) return;
    const std::byte* slot = problem.slots[tile.expert];
    rows = min(tile_rows, groups.counts[tile.expert] - tile.first);
    pairs = groups.pairs + tile.expert * groups.rows + tile.first;
    if (slot != nullptr) matrix = slot + problem.slot_offset_bytes;
  }

  // Where the tile's row `i` goes, or its last row if `i` is past that.
  YOKE_DEVICE int ClampedRow(int i) const {
    i = min(i, rows - 1);
    return pairs != nullptr ? __ldcg(pairs + i) : first + i;
  }

  // Likewise, but -1 past the last.
  YOKE_DEVICE int OutputRow(int i) const { return i < rows ? ClampedRow(i) : -1; }
};

// Exact below a million rows, and quicker than dividing integers.
YOKE_DEVICE uint32_t InputRow(const GemmProblem& problem, int output_row) {
  return blockIdx.z * problem.rows +
         __float2uint_rz(__fdividef(static_cast<float>(output_row) + 0.5F,
                                    static_cast<float>(problem.pairs_per_input_row)));
}

// The A operands for 16 weights of a lane's four rows: [pair of rows][step of 4 weights].
using HalfSlab = uint32_t[2][4][4];

// The registers for a PackedGroup of any quantised format.
struct AnyPackedGroup {
  static constexpr int kWords = 8;
  uint32_t words[kWords];
  uint32_t extra;

  // Calls visit(own register, the group's word) for each word that the format uses.
  template <typename Format, typename Visit>
  YOKE_DEVICE void Match(PackedGroup<Format>& group, Visit visit) {
    constexpr int kHeadBytes = Format::Head::kBytes;
    static_assert(Format::Group::kWords + (kHeadBytes > 4 ? 2 : Format::Group::kSideBytes > 0) <=
                  kWords);
#pragma unroll
    for (int i = 0; i < Format::Group::kWords; ++i) visit(words[i], group.bits.words[i]);
    if constexpr (kHeadBytes > 4) {  // One load fills an aligned pair of registers.
      visit(words[kWords - 2], group.head.words[0]);
      visit(words[kWords - 1], group.head.words[1]);
      if constexpr (Format::Group::kSideBytes > 0) visit(extra, group.bits.side);
    } else {
      if constexpr (kHeadBytes > 0) visit(extra, group.head.words[0]);
      if constexpr (Format::Group::kSideBytes > 0) visit(words[kWords - 1], group.bits.side);
    }
  }
};

// A lane's fragment of one slab. Rows and groups past the matrix's end repeat its last ones; such
// results are dropped, and such inputs are zero.
//
// With `up_offset_bytes`, a warp has 16 rows of a gate and the same rows of its up: each lane two
// of the one, and then two of the other.
//
// The format is a parameter of the methods, so that one main loop can serve all formats.
class SlabWeights {
 public:
  YOKE_DEVICE SlabWeights(const std::byte* data, const Matrix& shape, PlaneWidths widths,
                          int first_row, int64_t up_offset_bytes = 0)
      : widths_(widths), groups_(shape.columns / kGroupWeights), up_offset_bytes_(up_offset_bytes) {
    first_row = min(first_row, shape.rows - 1);
    planes_ = Planes::Of(data, widths, int64_t{shape.rows} * groups_)
                  .Skip(widths, int64_t{first_row} * groups_);
    last_row_ = shape.rows - 1 - first_row;
  }

  // Tells pacing.cuh that all of the warp's rows are being read.
  YOKE_DEVICE void PaceRows(int thread, int threads) {
    const Planes end = End();
    for (int row = 0; row < 4; row += LaneRows()) {
      const Planes first = PlanesOf(row);
      reads_.Add(thread, threads,
                 {{first.words, end.words - planes_.words},
                  {first.sides, end.sides - planes_.sides},
                  {first.heads, end.heads - planes_.heads}});
    }
  }

  // The block's threads start to bring the warp's rows into the L2 cache, or only their scales.
  YOKE_DEVICE void PrefetchRows(bool with_words) const {
    const Planes end = End();
    if (with_words) PrefetchToL2(planes_.words, end.words);
    PrefetchToL2(planes_.sides, end.sides);
    PrefetchToL2(planes_.heads, end.heads);
  }

  // The warp does so for a slab's words.
  YOKE_DEVICE void PrefetchSlab(int slab) const {
    if (slab * kSlabGroups >= groups_) return;
    const int row = Lane() / 4 * LaneRows() + Lane() % LaneRows();
    const int group = min(row, last_row_) * groups_ + slab * kSlabGroups;
    PrefetchToL2(PlanesOf(Lane() % 4).words + group * widths_.word_bytes);
  }

  // Starts to load a slab. Float weights would fill the registers, so they wait in the cache.
  template <typename Format>
  YOKE_DEVICE void Request(int slab) {
    group_ = min(slab * kSlabGroups + LaneColumn(), groups_ - 1);
    // A pointer from the slot table might otherwise lead to shared memory.
    __builtin_assume(__isGlobal(planes_.words));
    __builtin_assume(__isGlobal(planes_.sides));
    __builtin_assume(__isGlobal(planes_.heads));
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if constexpr (IsFloat(Format::kType)) {
        PrefetchToL2(PlanesOf(row).words + Index(row) * kPlaneWidths<Format>.word_bytes);
        packed_[row] = {};
      } else {
        auto group = PackedGroup<Format>::Load(PlanesOf(row), Index(row));
        packed_[row].Match(group, [](uint32_t& own, uint32_t& word) { own = word; });
      }
    }
  }

  // Quantised weights are multiplied by `gain`.
  template <typename Format>
  YOKE_DEVICE void Unpack(int half, HalfSlab& a, float gain = 1) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      uint2 quads[4];
      UnpackRow<Format>(row, half, gain, quads);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        a[row / 2][step][row % 2] = quads[step].x;
        a[row / 2][step][row % 2 + 2] = quads[step].y;
      }
    }
  }

 private:
  // Of one matrix.
  YOKE_DEVICE int LaneRows() const { return up_offset_bytes_ != 0 ? 2 : 4; }

  YOKE_DEVICE Planes PlanesOf(int row) const {
    const int64_t offset = row < 2 ? 0 : up_offset_bytes_;
    return {planes_.words + offset, planes_.sides + offset, planes_.heads + offset};
  }

  YOKE_DEVICE Planes End() const {
    return planes_.Skip(widths_, min(8 * LaneRows(), last_row_ + 1) * groups_);
  }

  YOKE_DEVICE uint32_t Index(int row) const {
    return min(LaneRows() * LaneRow() + (row & (LaneRows() - 1)), last_row_) * groups_ + group_;
  }

  template <typename Format>
  YOKE_DEVICE void UnpackRow(int row, int half, float gain, uint2 (&quads)[4]) {
    if constexpr (IsFloat(Format::kType)) {
      packed_[row] = {};  // Frees the registers.
      uint32_t words[Format::Group::kWords / 2];
      LoadRecord<sizeof(words)>(PlanesOf(row).words, 2 * Index(row) + half, words);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Format::kType == WeightType::kF8_E4M3) {
          quads[i] = formats::E4m3ToHalves(words[i]);
        } else if constexpr (Format::kType == WeightType::kF16) {
          quads[i] = {words[2 * i], words[2 * i + 1]};
        } else {
          const float4 w = LoadFloats<Format>(reinterpret_cast<const uint8_t*>(words), i);
          quads[i] = {PackHalves(w.x, w.y), PackHalves(w.z, w.w)};
        }
      }
    } else {
      constexpr formats::TileForm kForm = Format::kForm;
      PackedGroup<Format> group = {};
      packed_[row].Match(group, [](uint32_t& own, uint32_t& word) { word = own; });
      const formats::Tile tile = group.Unpack(group_);
      const int part = kForm.split_scale ? half : 0;
      const half2 factors = __floats2half2_rn(gain * tile.scale[part],
                                              kForm.has_offset ? gain * tile.offset[part] : 0.0F);
      // A byte under 0x64 is the float16 1024 + byte.
      const half2 bias = AsHalves(kForm.is_signed ? 0x64806480U : 0x64006400U);
      const auto weights = [&](uint32_t codes, uint32_t selector) {
        const half2 code = __hsub2(AsHalves(__byte_perm(codes, 0x64646464U, selector)), bias);
        return Bits(__hfma2(code, __low2half2(factors), __high2half2(factors)));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = tile.codes[4 * half + i] ^ (kForm.is_signed ? 0x80808080U : 0);
        quads[i] = {weights(codes, 0x4140), weights(codes, 0x4342)};
      }
    }
  }

  Planes planes_;
  PlaneWidths widths_;
  int groups_;
  int64_t up_offset_bytes_;
  int last_row_;
  int group_ = 0;
  AnyPackedGroup packed_[4] = {};
  PacedReads reads_;
};

// A lane's results for 8 input rows: [pair of matrix rows][C operand].
using Results = float[2][4];

// Multiplies 8 of each lane's weights in `a` by `x`, the lane's 8 values of input row g.
template <typename Sums>
YOKE_DEVICE void MultiplyEight(const HalfSlab& a, int eighth, uint4 x, Sums (&results)[2]) {
  Mma(results[0], a[0][2 * eighth], x.x, x.y);
  Mma(results[1], a[1][2 * eighth], x.x, x.y);
  Mma(results[0], a[0][2 * eighth + 1], x.z, x.w);
  Mma(results[1], a[1][2 * eighth + 1], x.z, x.w);
}

// Results leave through shared memory, where an input row's 32 results are 8 float4s, in an order
// that is free of bank conflicts.
YOKE_DEVICE int ResultIndex(int row, int quad) { return row * 8 + (quad ^ (row & 6)); }

YOKE_DEVICE void StageResults(const Results& results, int first_row, float4* staged) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    staged[ResultIndex(first_row + 2 * LaneColumn() + i, LaneRow())] = {
        results[0][i], results[0][i + 2], results[1][i], results[1][i + 2]};
  }
}

// The output of block `blockIdx.y`, with its own expert's scale and biases.
YOKE_DEVICE GemmOutput OutputOf(const GemmProblem& problem) {
  GemmOutput out = problem.out;
  out.weight_scale = problem.scales != nullptr
                         ? problem.scales[problem.groups.tiles[blockIdx.y].expert]
                         : problem.matrix.scale;
  out.data = static_cast<float*>(out.data) + blockIdx.z * problem.matrix.rows;
  if (out.biases != nullptr)
    out.biases += problem.groups.tiles[blockIdx.y].expert * problem.bias_stride;
  return out;
}

// Four consecutive elements in each row of the output. Reading and writing are apart so that a
// caller can have several reads in flight.
class OutputQuad {
 public:
  YOKE_DEVICE OutputQuad(const GemmOutput& out, int column, int width)
      : out_(out), column_(column), count_(min(4, width - column)) {
    whole_ = count_ == 4 && out.row_stride % 4 == 0 &&
             reinterpret_cast<uintptr_t>(out.data) % sizeof(float4) == 0;
    if (out.biases != nullptr && count_ > 0)
      biases_ = *reinterpret_cast<const float4*>(out.biases + column);
  }

  YOKE_DEVICE float4 Read(int row) const {
    if (row < 0 || !whole_) return {};
    if (out_.epilogue == Epilogue::kGate) return UnpackHalves(*At<uint2, half>(row));
    return out_.epilogue == Epilogue::kSum && out_.keep ? *At<float4, float>(row) : float4{};
  }

  YOKE_DEVICE void Write(int row, float4 old, float4 product) const {
    if (row < 0 || count_ <= 0) return;
    product = product * out_.weight_scale + biases_;
    const SwiGluForm& form = out_.activation;
    if (out_.epilogue == Epilogue::kGateUp) {  // Two gates, and then their ups.
      static_cast<uint32_t*>(out_.data)[int64_t{row} * (out_.row_stride / 2) + column_ / 4] =
          PackHalves(Saturate(Gated(product.x, product.z, form)),
                     Saturate(Gated(product.y, product.w, form)));
    } else if (out_.epilogue == Epilogue::kScaledQuads) {
      const ScaledQuad quad = ScaledQuad::Of(product);
      *At<uint2, half>(row) = quad.halves;
      out_.exponents[Index(row) >> 2] = quad.exponent;
    } else if (out_.epilogue != Epilogue::kSum) {  // Operands have whole groups.
      if (out_.epilogue == Epilogue::kGate) {
        product = {Gated(old.x, product.x, form), Gated(old.y, product.y, form),
                   Gated(old.z, product.z, form), Gated(old.w, product.w, form)};
      }
      *At<uint2, half>(row) = PackActivations(product);
    } else if (whole_) {
      *At<float4, float>(row) = old + product * out_.scale;
    } else {
      float* element = At<float, float>(row);
#pragma unroll 1
      for (int i = 0; i < count_; ++i, product = {product.y, product.z, product.w, 0}) {
        element[i] = (out_.keep ? element[i] : 0) + product.x * out_.scale;
      }
    }
  }

 private:
  YOKE_DEVICE int64_t Index(int row) const { return int64_t{row} * out_.row_stride + column_; }

  template <typename Access, typename Element>
  YOKE_DEVICE Access* At(int row) const {
    return reinterpret_cast<Access*>(static_cast<Element*>(out_.data) + Index(row));
  }

  const GemmOutput out_;
  const int column_;
  const int count_;
  bool whole_;
  float4 biases_ = {};
};

}  // namespace yoke::cuda
