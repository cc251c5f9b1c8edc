// The spellings of the numbers that a schema allows.
#pragma once

#include "coordinator/grammar/grammar.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

struct NumberShape {
  NumberRange range;
  double multiple_of = 0;   // 0 if there is none.
  bool is_integer = false;  // Then it has no exponent, and only zeros after a point.
};

// Enforces the range exactly, and `multiple_of` where few rules can.
Rule NumberRule(const NumberShape& shape, Grammar& grammar);

}  // namespace yoke
