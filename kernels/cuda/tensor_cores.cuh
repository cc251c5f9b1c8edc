// A warp's 16 x 8 x 16 product of float16 values. With g = lane / 4 and t = lane % 4, a lane holds:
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
}

// Loads four 8 x 8 tiles from shared memory. Lane i points to row i % 8 of tile i / 8, and gets
// [g][2t, 2t + 1] of each tile.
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

}  // namespace yoke::cuda
