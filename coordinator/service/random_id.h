#pragma once

#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace yoke {

// `prefix` and 24 hexadecimal digits.
inline std::string RandomId(const char* prefix) {
  thread_local std::random_device source;
  return absl::StrFormat("%s%08x%08x%08x", prefix, source(), source(), source());
}

}  // namespace yoke
