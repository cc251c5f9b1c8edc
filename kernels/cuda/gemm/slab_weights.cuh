// A warp's weights in the GEMMs, on their way from VRAM to the operands of the tensor cores.
//
// A warp owns 32 rows of the matrix, and walks along K in slabs of four quantisation groups. Lane
// (g, t) unpacks group t of the slab in rows 4g to 4g + 3, a quarter at a time, and so supplies the
// same part of K for which it reads 32 consecutive input values.
#pragma once

#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {

inline constexpr int kWarpRows = 32;
inline constexpr int kSlabGroups = 4;
inline constexpr int kSlabColumns = kSlabGroups * kGroupWeights;

// The A operands for 8 weights of a lane's four rows: [pair of rows][step of 4 weights].
using QuarterSlab = uint32_t[2][2][4];

// Look-ups at random are about twice as quick in shared memory as through the L1 cache. Before
// Ampere, the large-M GEMM leaves no room there.
#if __CUDA_ARCH__ >= 800
template <typename Format>
YOKE_DEVICE uint32_t* GemmCodebook() {
  __shared__ uint32_t codebook[Format::kCodebookSize];
  return codebook;
}

// The whole block calls this, and a barrier must follow.
template <typename Format>
YOKE_DEVICE void StageCodebook() {
  if constexpr (requires { Format::Codebook(); }) {
    for (int i = threadIdx.x; i < Format::kCodebookSize; i += blockDim.x) {
      GemmCodebook<Format>()[i] = Format::Codebook()[i];
    }
  }
}
#else
template <typename Format>
YOKE_DEVICE const uint32_t* GemmCodebook() {
  return Format::Codebook();
}

template <typename Format>
YOKE_DEVICE void StageCodebook() {}
#endif

// Rows and groups past the matrix's end repeat its last ones; such results are dropped, and such
// inputs are zero.
//
// With `up_offset_bytes`, a warp has 16 rows of a gate and the same rows of its up: each lane two
// of the one, and then two of the other.
//
// Quantised weights are loaded a slab at a time, and floats a quarter at a time.
template <typename Format>
class SlabWeights {
 public:
  YOKE_DEVICE SlabWeights(const std::byte* data, const Matrix& shape, int first_row,
                          int64_t up_offset_bytes = 0)
      : groups_(shape.columns / kGroupWeights), up_offset_bytes_(up_offset_bytes) {
    Pin(data);
    first_row = min(first_row, shape.rows - 1);
    planes_ = Planes::Of(data, kPlaneWidths<Format>, int64_t{shape.rows} * groups_)
                  .Skip(kPlaneWidths<Format>, int64_t{first_row} * groups_);
    last_row_ = shape.rows - 1 - first_row;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      row_starts_[row] =
          min(LaneRows() * LaneRow() + (row & (LaneRows() - 1)), last_row_) * groups_;
    }
    Pin(row_starts_);
    Pin(planes_.words), Pin(planes_.sides), Pin(planes_.heads);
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

  // So many threads start to bring the warp's rows into the L2 cache, or only their scales.
  YOKE_DEVICE void PrefetchRows(int thread, int threads, bool with_words) const {
    const Planes end = End();
    for (int row = 0; row < 4; row += LaneRows()) {
      const Planes first = PlanesOf(row);
      if (with_words) PrefetchToL2(thread, threads, {first.words, end.words - planes_.words});
      PrefetchToL2(thread, threads, {first.sides, end.sides - planes_.sides});
      PrefetchToL2(thread, threads, {first.heads, end.heads - planes_.heads});
    }
  }

  // The warp does so for a slab's words.
  YOKE_DEVICE void PrefetchSlab(int slab) const {
    if (slab * kSlabGroups >= groups_) return;
    const int row = Lane() / 4 * LaneRows() + Lane() % LaneRows();
    const int group = min(row, last_row_) * groups_ + slab * kSlabGroups;
    PrefetchToL2(PlanesOf(Lane() % 4).words + group * kPlaneWidths<Format>.word_bytes);
  }

  // Starts to load the first slab.
  YOKE_DEVICE void Request(int slab) {
    group_ = min(slab * kSlabGroups + LaneColumn(), groups_ - 1);
    Load(0);
  }

  // Takes the quarters in their order. Quantised weights are multiplied by `gain`.
  YOKE_DEVICE void Unpack(int quarter, int next_slab, QuarterSlab& a, float gain = 1) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint4 pairs = UnpackRow(packed_[row], quarter, gain, factors_[row]);
      a[row / 2][0][row % 2] = pairs.x, a[row / 2][0][row % 2 + 2] = pairs.y;
      a[row / 2][1][row % 2] = pairs.z, a[row / 2][1][row % 2 + 2] = pairs.w;
    }
    if (quarter == 3) {
      Request(next_slab);
    } else if (kIsFloat) {
      Load(quarter + 1);
    }
  }

 private:
  static constexpr bool kIsFloat = IsFloat(Format::kType);
  using FloatQuarter = std::array<uint32_t, Format::Group::kWords / 4>;
  using Packed = std::conditional_t<kIsFloat, FloatQuarter, PackedGroup<Format>>;

  // Of one matrix.
  YOKE_DEVICE int LaneRows() const { return up_offset_bytes_ != 0 ? 2 : 4; }

  YOKE_DEVICE Planes PlanesOf(int row) const {
    const int64_t offset = row < 2 ? 0 : up_offset_bytes_;
    const Planes planes = {planes_.words + offset, planes_.sides + offset, planes_.heads + offset};
    // A pointer from the slot table might otherwise lead to shared memory.
    __builtin_assume(__isGlobal(planes.words));
    __builtin_assume(__isGlobal(planes.sides));
    __builtin_assume(__isGlobal(planes.heads));
    return planes;
  }

  YOKE_DEVICE Planes End() const {
    return planes_.Skip(kPlaneWidths<Format>, min(8 * LaneRows(), last_row_ + 1) * groups_);
  }

  YOKE_DEVICE void Load([[maybe_unused]] int quarter) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t index = row_starts_[row] + group_;
      if constexpr (kIsFloat) {
        LoadRecord<sizeof(Packed)>(PlanesOf(row).words, 4 * index + quarter, packed_[row].data());
      } else {
        packed_[row] = Packed::Load(PlanesOf(row), index);
      }
    }
  }

  // These two give four pairs of float16 values.
  YOKE_DEVICE uint4 UnpackRow(const FloatQuarter& words, int /*quarter*/, float /*gain*/,
                              uint32_t /*factors*/) const {
    const auto quad = [&](int i) -> uint2 {
      if constexpr (Format::kType == WeightType::kF8_E4M3) {
        return formats::E4m3ToHalves(words[i]);
      } else if constexpr (Format::kType == WeightType::kF16) {
        return {words[2 * i], words[2 * i + 1]};
      } else {
        const float4 w = LoadFloats<Format>(reinterpret_cast<const uint8_t*>(&words), i);
        return {PackHalves(w.x, w.y), PackHalves(w.z, w.w)};
      }
    };
    const uint2 first = quad(0), second = quad(1);
    return {first.x, first.y, second.x, second.y};
  }

  YOKE_DEVICE uint4 UnpackRow(const PackedGroup<Format>& group, int quarter, float gain,
                              uint32_t& factors) const {
    constexpr formats::TileForm kForm = Format::kForm;
    formats::Tile tile;
    if constexpr (requires { Format::Codebook(); }) {
      tile = group.Unpack(group_, GemmCodebook<Format>());
    } else {
      tile = group.Unpack(group_);
    }
    if (quarter == 0 || (quarter == 2 && kForm.split_scale)) {
      factors = PackHalves(gain * tile.scale[quarter / 2],
                           kForm.has_offset ? gain * tile.offset[quarter / 2] : 0.0F);
      Pin(factors);
    }
    // A byte under 0x64 is the float16 1024 + byte.
    const half2 bias = AsHalves(kForm.is_signed ? 0x64806480U : 0x64006400U);
    const auto pair = [&](int word, uint32_t selector) {
      const uint32_t codes = tile.codes[2 * quarter + word] ^ (kForm.is_signed ? 0x80808080U : 0);
      const half2 code = __hsub2(AsHalves(__byte_perm(codes, 0x64646464U, selector)), bias);
      return Bits(__hfma2(code, __low2half2(AsHalves(factors)), __high2half2(AsHalves(factors))));
    };
    return {pair(0, 0x4140), pair(0, 0x4342), pair(1, 0x4140), pair(1, 0x4342)};
  }

  Planes planes_;
  int groups_;
  int64_t up_offset_bytes_;
  int last_row_;
  uint32_t row_starts_[4];  // In groups.
  int group_ = 0;           // The lane's, in the present slab.
  Packed packed_[4];
  uint32_t factors_[4];  // The present scale and offset of each row.
  PacedReads reads_;
};

}  // namespace yoke::cuda
