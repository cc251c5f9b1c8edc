// Guesses at a sequence's next tokens.
#pragma once

#include <cstdint>
#include <vector>

namespace yoke {

struct Draft {
  std::vector<int32_t> tokens;
  std::vector<double> chances;  // That each token is right, if those before it are.
};

}  // namespace yoke
