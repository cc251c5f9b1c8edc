#include "kernels/cpu/instruction_set.h"

#include <hwy/targets.h>

namespace yoke {

bool IsSupported(InstructionSet set) {
  switch (set) {
    case InstructionSet::kPortable:
      return true;
    case InstructionSet::kAvx2:
      return (hwy::SupportedTargets() & HWY_AVX2) != 0;
    case InstructionSet::kAvx512:
      return (hwy::SupportedTargets() & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni");
  }
  return false;
}

InstructionSet BestInstructionSet() {
  if (IsSupported(InstructionSet::kAvx512)) return InstructionSet::kAvx512;
  return IsSupported(InstructionSet::kAvx2) ? InstructionSet::kAvx2 : InstructionSet::kPortable;
}

}  // namespace yoke
