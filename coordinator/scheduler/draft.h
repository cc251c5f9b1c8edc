// Guesses at a sequence's next tokens.
#pragma once

#include <cstdint>
#include <vector>

namespace yoke {

struct Draft {
  std::vector<int32_t> tokens;
  std::vector<double> chances;  // That each token is right, if those before it are.
};

inline void LearnChance(double& chance, bool was_right) {
  constexpr double kRate = 1.0 / 16;
  chance += ((was_right ? 1 : 0) - chance) * kRate;
}

}  // namespace yoke
