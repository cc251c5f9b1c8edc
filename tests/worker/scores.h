// What the tests against reference values share. tests/data/reference gives the tolerances.
#pragma once

#include "tests/common/models/test_model.h"
#include "tests/worker/ranks.h"

namespace yoke::testing {

inline constexpr double kQuantisedNearlyAll = 0.4;

// A token that is not among the alternatives counts as impossible.
double LogprobOf(const internal::OutputToken& output, int token);

void ExpectSmall(std::vector<double> errors, bool quantised);

// Compares as many outputs as `actual` has.
void ExpectBitEqual(const Outputs& actual, const Outputs& expected);

// The noise of 8-bit activations could hide a small mistake.
TestModel WithFloatWeights(TestModel model);

}  // namespace yoke::testing
