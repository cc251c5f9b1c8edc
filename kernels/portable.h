// For headers that both the C++ compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define YOKE_PORTABLE __host__ __device__ __forceinline__
#else
#define YOKE_PORTABLE inline __attribute__((always_inline))
#endif

// Loops over register arrays must unroll, or nvcc moves the arrays to memory.
#ifdef __CUDA_ARCH__
#define YOKE_UNROLL _Pragma("unroll")
#else
#define YOKE_UNROLL
#endif
