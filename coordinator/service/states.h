// What the server's states mean to those who watch it.
#pragma once

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "proto/inference.pb.h"

namespace yoke {

// As in "ready".
inline std::string StateName(v1::State state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::State_Name(state), "STATE_"));
}

// A server without a loaded model must count as healthy, or no balancer would send it the request
// that loads one.
inline bool IsHealthy(v1::State state) {
  return state == v1::STATE_READY || state == v1::STATE_UNLOADED || state == v1::STATE_SWAPPING;
}

}  // namespace yoke
