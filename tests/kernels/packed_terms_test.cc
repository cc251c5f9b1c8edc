#include "kernels/packed_terms.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <limits>
#include <random>

namespace yoke::testing {
namespace {

TEST(PackedTermsTest, KeepsFourteenBitsOverTheWholeRangeOfFloats) {
  std::mt19937 random(0);
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (int exponent = -149; exponent <= 128; ++exponent) {
    const double limit =
        std::min<double>(std::ldexp(1.0, exponent), std::numeric_limits<float>::max());
    float values[kPackedTerms];
    for (float& value : values) value = static_cast<float>(limit * uniform(random));
    // This one would round up to a code that does not exist.
    values[random() % kPackedTerms] = std::nextafter(static_cast<float>(limit), 0.0F);
    float sums[kPackedTerms] = {};
    AddTerms(PackTerms(values), sums);
    for (int i = 0; i < kPackedTerms; ++i) {
      ASSERT_NEAR(sums[i], values[i], std::ldexp(1.0, std::max(exponent - 14, -126))) << exponent;
    }
  }
}

TEST(PackedTermsTest, AValueThatIsNotFiniteStaysSo) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    float sums[kPackedTerms] = {};
    AddTerms(PackTerms({1, 2, 3, bad, 0, 0, 0, 0}), sums);
    EXPECT_TRUE(std::isnan(sums[3]));
  }
}

}  // namespace
}  // namespace yoke::testing
