#include "tests/worker/scores.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/formats/dequantise.h"

namespace yoke::testing {

double LogprobOf(const internal::OutputToken& output, int token) {
  for (int i = 0; i < output.top_tokens_size(); ++i) {
    if (output.top_tokens(i) == token) return output.top_logprobs(i);
  }
  return -HUGE_VAL;
}

void ExpectSmall(std::vector<double> errors, bool quantised) {
  constexpr double kFloatMean = 0.005;
  constexpr double kFloatMost = 0.05;
  constexpr double kQuantisedMean = 0.1;
  const double mean =
      std::accumulate(errors.begin(), errors.end(), 0.0) / static_cast<double>(errors.size());
  ASSERT_LE(mean, quantised ? kQuantisedMean : kFloatMean);
  std::ranges::sort(errors);
  if (quantised) {
    EXPECT_LE(errors[errors.size() * 99 / 100], kQuantisedNearlyAll);
  } else {
    EXPECT_LE(errors.back(), kFloatMost);
  }
  ::testing::Test::RecordProperty("mean_error", std::to_string(mean));
  ::testing::Test::RecordProperty("largest_error", std::to_string(errors.back()));
}

void ExpectBitEqual(const Outputs& actual, const Outputs& expected) {
  ASSERT_LE(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_TRUE(actual[i].SerializeAsString() == expected[i].SerializeAsString()) << "output " << i;
  }
}

TestModel WithFloatWeights(TestModel model) {
  for (auto& [name, tensor] : model.tensors) {
    if (IsFloat(tensor.type)) continue;
    std::vector<float> values(
        std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies<>()));
    Dequantise(tensor.type, reinterpret_cast<const std::byte*>(tensor.bytes.data()), values);
    tensor = {WeightType::kF32,
              tensor.shape,
              {reinterpret_cast<const char*>(values.data()), 4 * values.size()}};
  }
  return model;
}

}  // namespace yoke::testing
