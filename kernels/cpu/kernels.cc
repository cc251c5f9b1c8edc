// Compiles the float kernels once for each instruction set: Highway includes this file repeatedly.
#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/gemm/quantised.h"
#include "kernels/formats/floats.h"

// clang-format off
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
#include "kernels/cpu/float_rows_inl.h"
#include "kernels/cpu/gemm/float_gemm_inl.h"
#include "kernels/cpu/attention/float_attention_inl.h"
HWY_AFTER_NAMESPACE();
// clang-format on

namespace yoke::cpu::HWY_NAMESPACE {
namespace {

constexpr Kernels KernelsWith(Multiply multiply_quantised) {
  return {MultiplyFloats,
          multiply_quantised,
          RmsNorm,
          Quantise,
          ToHalves,
          FromHalves,
          Dot,
          AddScaled,
          Gate,
          SumExp,
          VisitPage};
}

}  // namespace
}  // namespace yoke::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace yoke::cpu {

Kernels KernelsFor(InstructionSet set) {
  if (set == InstructionSet::kAvx512) return N_AVX3::KernelsWith(avx512::MultiplyQuantised);
#if HWY_TARGETS & HWY_AVX2  // Absent from a build that requires AVX-512.
  if (set == InstructionSet::kAvx2) return N_AVX2::KernelsWith(avx2::MultiplyQuantised);
#endif
  return HWY_STATIC_DISPATCH(KernelsWith)(portable::MultiplyQuantised);
}

}  // namespace yoke::cpu
#endif
