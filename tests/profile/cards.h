// The cards that a profile imitates.
#pragma once

namespace yoke::profile {

struct Card {
  const char* name;
  int architecture;  // Of the PTX that the build is for.
  int multiprocessors;
  int shared_kib;  // Of a multiprocessor.
  int l2_kib;
  double vram_gb_per_second;
  double pcie_gb_per_second;
};

// An RTX 5090 has 170 multiprocessors, but its profile keeps the 132 of an H100.
inline constexpr Card kCards[] = {{"RTX 2080 Ti", 75, 68, 64, 5632, 616, 6},
                                  {"RTX 3090", 86, 82, 100, 6144, 936, 12},
                                  {"RTX 5090", 90, 132, 100, 98304, 1792, 24}};

// Operations a clock of one multiprocessor's tensor cores, on all of them.
inline constexpr int kFloatSumOperations = 512;
inline constexpr int kHalfSumOperations = 1024;
inline constexpr int kIntegerSumOperations = 2048;

// The card of this build. YOKE_PROFILE_VRAM and YOKE_PROFILE_PCIE replace its rates, in GB/s.
const Card& ImitatedCard();

}  // namespace yoke::profile
