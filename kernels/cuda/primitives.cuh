// Device functions that every kernel uses, each with its fallback for older cards.
#pragma once

#include <cuda_fp16.h>

#include <bit>
#include <cstdint>

#include "kernels/cuda/pacing.cuh"
#include "kernels/kv_codes.h"
#include "kernels/operands.h"

#define YOKE_DEVICE __device__ __forceinline__
#define YOKE_INLINED __attribute__((always_inline))  // For a large lambda.

namespace yoke::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
inline constexpr int kLineBytes = 128;  // Of the caches.
inline constexpr float kLog2E = 1.44269504F;

YOKE_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kWarp); }
YOKE_DEVICE int Warp() { return static_cast<int>(threadIdx.x / kWarp); }

// The block's dynamic shared memory, from `offset` on.
template <typename T = uint8_t>
YOKE_DEVICE T* Shared(int offset = 0) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

YOKE_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The compiler must have `value` in registers here, and forgets how it was computed.
YOKE_DEVICE void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
YOKE_DEVICE void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <typename T>
YOKE_DEVICE void Pin(T*& value) {
  asm volatile("" : "+l"(value)::"memory");
}
template <typename T, int kCount>
YOKE_DEVICE void Pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) Pin(value);
}

// Programmatic dependent launch. See Launcher for the rules of these two.
YOKE_DEVICE void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

YOKE_DEVICE void AllowNext() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel's arguments come from memory when they are first read, which takes microseconds while
// weights saturate the bandwidth. This reads them all now.
template <typename Args>
YOKE_DEVICE void FetchArguments(const Args& args) {
  constexpr int kSectorBytes = 32;
  // Lanes read different sectors, or the compiler would drop the reads.
  const int index = min(static_cast<int>(threadIdx.x) * kSectorBytes, int{sizeof(Args)} - 4) / 4;
  __shared__ volatile uint32_t sink[kWarp];
  if (threadIdx.x <= sizeof(Args) / kSectorBytes)
    sink[Lane()] = reinterpret_cast<const uint32_t*>(&args)[index];
}

YOKE_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `threads` threads share the work, each with its own number.
YOKE_DEVICE void PrefetchToL2(int thread, int threads, ByteRange range) {
#pragma unroll 1
  for (int i = thread * kLineBytes; i < static_cast<int>(range.bytes); i += threads * kLineBytes) {
    PrefetchToL2(static_cast<const uint8_t*>(range.first) + i);
  }
  PacedReads::Prefetch(thread, threads, {range});
}

// The block's threads share the work.
YOKE_DEVICE void PrefetchToL2(const uint8_t* begin, const uint8_t* end) {
  PrefetchToL2(threadIdx.x, blockDim.x, {begin, end - begin});
}

// One thread brings a range of whole 16-byte pieces. Cards before Hopper do nothing.
YOKE_DEVICE void BulkPrefetchToL2([[maybe_unused]] const void* begin, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(bytes));
  PacedReads::Prefetch(0, 1, {{begin, bytes}});
#endif
}

struct Add {
  template <typename T>
  YOKE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  YOKE_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Combines the values of each `kLanes` neighbouring lanes, and gives all of them the result.
template <int kLanes = kWarp, typename T, typename Combine>
YOKE_DEVICE T ReduceLanes(T value, Combine combine) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kLanes == kWarp && std::is_unsigned_v<T> && std::is_same_v<Combine, Larger>) {
    constexpr int kLowBits = 8 * sizeof(T) - 32;
    const auto own_high = static_cast<uint32_t>(value >> kLowBits);
    const uint32_t high = __reduce_max_sync(kAllLanes, own_high);
    const uint32_t own_low = own_high == high ? static_cast<uint32_t>(value) : 0;
    return T{high} << kLowBits | (kLowBits > 0 ? __reduce_max_sync(kAllLanes, own_low) : 0);
  } else
#endif
  {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
}

template <int kLanes = kWarp, typename T>
YOKE_DEVICE T SumLanes(T value) {
  return ReduceLanes<kLanes>(value, Add());
}

template <int kLanes = kWarp, typename T>
YOKE_DEVICE T MaxLanes(T value) {
  return ReduceLanes<kLanes>(value, Larger());
}

// Combines the values of a whole block, for which zero must be neutral. Every thread calls it, and
// gets the result.
template <typename T, typename Combine>
YOKE_DEVICE T ReduceBlock(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = ReduceLanes(value, combine);
  __syncthreads();
  if (Lane() == 0) of_warp[Warp()] = value;
  __syncthreads();
  return ReduceLanes(Lane() < blockDim.x / kWarp ? of_warp[Lane()] : T{}, combine);
}

YOKE_DEVICE uint32_t Bits(half2 pair) { return reinterpret_cast<uint32_t&>(pair); }
YOKE_DEVICE half2 AsHalves(uint32_t bits) { return reinterpret_cast<half2&>(bits); }
YOKE_DEVICE float2 UnpackHalves(uint32_t bits) { return __half22float2(AsHalves(bits)); }
YOKE_DEVICE uint32_t PackHalves(float low, float high) {
  return Bits(__floats2half2_rn(low, high));
}

// Unlike fminf and fmaxf, this keeps a NaN, which then reaches the logits and fails the request.
YOKE_DEVICE float ClampMagnitude(float value, float limit) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

YOKE_DEVICE uint32_t PackActivations(float low, float high) {
  return PackHalves(Saturate(low), Saturate(high));
}
YOKE_DEVICE uint2 PackActivations(float4 v) {
  return {PackActivations(v.x, v.y), PackActivations(v.z, v.w)};
}
YOKE_DEVICE float4 UnpackHalves(uint2 bits) {
  const float2 low = UnpackHalves(bits.x);
  const float2 high = UnpackHalves(bits.y);
  return {low.x, low.y, high.x, high.y};
}

YOKE_DEVICE float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
YOKE_DEVICE float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
YOKE_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// sum + a . b, in one order on every card.
YOKE_DEVICE float AddDot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// What an RMS norm multiplies by. It is correctly rounded, so every card gives the same bits.
YOKE_DEVICE float InverseRms(float sum_of_squares, int width, float epsilon) {
  return __frsqrt_rn(fmaf(sum_of_squares, __frcp_rn(static_cast<float>(width)), epsilon));
}

// The whole block calls store(i, quad) for each four values of a normed row.
template <typename Store>
YOKE_DEVICE void NormRow(const Normed& input, int64_t row, Store store) {
  const int count = input.rows.width / 4;
  const float4* quads = reinterpret_cast<const float4*>(input.rows.data) + row * count;
  const auto* weights = reinterpret_cast<const float4*>(input.weights);
  float scale = 1;
  if (input.divides) {
    float squares = 0;
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      squares = AddDot(squares, quads[i], quads[i]);
    scale = InverseRms(ReduceBlock(squares, Add()), input.rows.width, input.epsilon);
  }
#pragma unroll 2
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    store(i, quads[i] * scale * (weights != nullptr ? weights[i] : float4{1, 1, 1, 1}));
  }
}

YOKE_DEVICE float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

YOKE_DEVICE float Sigmoid(float x) { return __fdividef(1, 1 + Exp2(-kLog2E * x)); }

YOKE_DEVICE float Gated(float gate, float up, const SwiGluForm& form) {
  gate = gate > form.limit ? form.limit : gate;
  return __fdividef(gate, 1 + Exp2(-kLog2E * (form.alpha + form.cubic * gate * gate) * gate)) *
         (ClampMagnitude(up, form.limit) + form.up_offset);
}

// Where a 16-byte piece lies in a row of shared memory, so that eight rows have it in different
// banks. Unlike padding, this swizzle keeps each 128 bytes in their line.
YOKE_DEVICE int Swizzled(int row, int piece) { return piece ^ (row & 7); }

// Starts to copy 16 bytes into shared memory, or zeros if `present` is false. Eight lanes should
// fill one line of 128 bytes: scattered over two, they were measured to take eight times as long.
YOKE_DEVICE void CopyAsync(void* shared, const void* global, bool present = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(present ? 16 : 0));
#else
  *static_cast<uint4*>(shared) = present ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

// For what is read once, and must not push code, activations and keys out of the L2 cache.
YOKE_DEVICE void CopyAsyncOnce(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  uint64_t once;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
      "l"(global), "l"(once));
#else
  CopyAsync(shared, global);
#endif
}

YOKE_DEVICE void AwaitOwnCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Waits for the whole block's copies.
YOKE_DEVICE void AwaitCopies() {
  AwaitOwnCopies();
  __syncthreads();
}

}  // namespace yoke::cuda
