// A warp's m16n8k16 MMA of float16 values. With g = lane / 4 and t = lane % 4, a lane holds:
//
//   a[0] = A[g][2t, 2t + 1]        a[2] = A[g][2t + 8, 2t + 9]
//   a[1] = A[g + 8][2t, 2t + 1]    a[3] = A[g + 8][2t + 8, 2t + 9]
//   b0 = B[2t, 2t + 1][g]          b1 = B[2t + 8, 2t + 9][g]
//   c[0, 1] = C[g][2t, 2t + 1]     c[2, 3] = C[g + 8][2t, 2t + 1]
//
// Any order of the inner index gives the same product if A and B agree on it. The kernels use that
// to fill a lane's operands from consecutive bytes.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

YOKE_DEVICE int LaneRow() { return Lane() / 4; }     // g
YOKE_DEVICE int LaneColumn() { return Lane() % 4; }  // t

// Whether the MMA runs twice as fast with float16 accumulators, as on a GeForce. The cards for
// data centres, which have architectures of their own, gain nothing.
#if __CUDA_ARCH__ >= 750 && __CUDA_ARCH__ != 800 && __CUDA_ARCH__ / 100 != 10
inline constexpr bool kHalfSumsAreFaster = true;
#else
inline constexpr bool kHalfSumsAreFaster = false;
#endif

YOKE_DEVICE void AddHalves(float (&c)[4], const uint32_t (&halves)[2]) {
  const float4 sums = UnpackHalves(uint2{halves[0], halves[1]});
  c[0] += sums.x, c[1] += sums.y, c[2] += sums.z, c[3] += sums.w;
}

#if __CUDA_ARCH__ >= 750
// C += A B
YOKE_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, "
      "{%0,%1,%2,%3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
  PadMma(c);
}

// Likewise, with C as two pairs of float16 values.
YOKE_DEVICE void Mma(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%6}, {%0,%1};\n"
      "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%4,%5}, {%7}, {%0,%1};"
#endif
      : "+r"(c[0]), "+r"(c[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  PadMma(c);
}

// ldmatrix: loads four 8 x 8 tiles from shared memory. Lane i points to row i % 8 of tile i / 8,
// and gets [g][2t, 2t + 1] of each tile.
YOKE_DEVICE void LoadTiles(uint32_t (&tiles)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(SharedAddress(row)));
}

// Likewise, but a lane gets [2t, 2t + 1][g].
YOKE_DEVICE void LoadTransposedTiles(uint32_t (&tiles)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(SharedAddress(row)));
}

#else
// Volta has neither those MMA shapes nor ldmatrix, so lanes shuffle their fragments. Unlike
// __shfl_sync, this lets the compiler do so once for a fragment that several MMAs use.
YOKE_DEVICE uint32_t FromLane(uint32_t value, int lane) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
  return value;
}

// The eight lanes with g = i and g = i + 4 share an m8n8k4 MMA, to which each gives a row of
// A and a column of B. They give their own four rows twice, in an order that brings each lane its
// four results and those of its neighbour.
YOKE_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const bool lower_row = Lane() & 2;
  const int column = (Lane() & 2) * 2 + Lane() / 16 * 2 + Lane() % 2;
  float d[8] = {c[0], c[1], c[2], c[3], c[0], c[1], c[2], c[3]};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const auto of_a = [&](int i) {
      const uint32_t upper = FromLane(a[i], 4 * LaneRow() + t);
      const uint32_t lower = FromLane(a[i + 1], 4 * LaneRow() + t);
      return lower_row ? lower : upper;
    };
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, "
        "{%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
          "+f"(d[7])
        : "r"(of_a(0)), "r"(of_a(2)), "r"(FromLane(b0, 4 * column + t)),
          "r"(FromLane(b1, 4 * column + t)));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = Lane() % 2 == 0 ? d[i] : d[i + 4];
}

// The row in shared memory that `lane` points to.
template <typename T>
YOKE_DEVICE const T* RowOf(const void* row, int lane) {
  return static_cast<const T*>(__cvta_shared_to_generic(FromLane(SharedAddress(row), lane)));
}

YOKE_DEVICE void LoadTiles(uint32_t (&tiles)[4], const void* row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) tiles[i] = RowOf<uint32_t>(row, 8 * i + LaneRow())[LaneColumn()];
}

YOKE_DEVICE void LoadTransposedTiles(uint32_t (&tiles)[4], const void* row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = 8 * i + 2 * LaneColumn();
    tiles[i] = RowOf<uint16_t>(row, first)[LaneRow()] |
               uint32_t{RowOf<uint16_t>(row, first + 1)[LaneRow()]} << 16;
  }
}
#endif

// Adds the sums of A's rows g and g + 8 to `upper` and `lower`. Attention divides by the sum of its
// weights as they were rounded, since weights that do not add up to 1 scale a whole head.
YOKE_DEVICE void AddRowSums(const uint32_t (&a)[4], float& upper, float& lower) {
  constexpr uint32_t kOnes = 0x3C003C00;
  float sums[4] = {};
  Mma(sums, a, kOnes, kOnes);
  upper += sums[0], lower += sums[2];
}

}  // namespace yoke::cuda
