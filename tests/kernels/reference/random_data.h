// Random activations and weights.
#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "kernels/operands.h"

namespace yoke::testing {

using Random = std::mt19937_64;

std::vector<float> RandomNormal(Random& random, int64_t count, float mean = 0, float deviation = 1);

// Rows whose groups of 32, and whose rows, differ in size, so that a misplaced scale shows.
std::vector<float> RandomActivations(Random& random, int rows, int width);

// A matrix in the file's block layout.
struct Weights {
  WeightType type = WeightType::kF32;
  int rows = 0;
  int columns = 0;
  std::vector<std::byte> bytes;
  float scale = 1;  // Matrix::scale, which Row applies.

  HostMatrix View() const {
    return {bytes.data(), WeightBytes(type, columns), type, rows, columns};
  }
  std::vector<float> Row(int row) const;
};

// Valid blocks with random codes and scales of either sign. Products keep their input's size.
// As in real files, FP8 and NVFP4 weights fill their type's range and the matrix has a small scale.
Weights RandomWeights(Random& random, WeightType type, int rows, int columns);

// As F32.
Weights IdentityWeights(int size);

}  // namespace yoke::testing
