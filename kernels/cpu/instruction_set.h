// The instruction sets that the CPU kernels are compiled for.
#pragma once

#include <cstdint>

namespace yoke {

enum class InstructionSet : uint8_t {
  kPortable,
  kAvx2,    // With FMA, F16C and BMI2.
  kAvx512,  // F, BW, DQ, VL and VNNI.
};

bool IsSupported(InstructionSet set);
InstructionSet BestInstructionSet();

}  // namespace yoke
