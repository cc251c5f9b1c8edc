// Choices in which model families differ, and which both a program's ops and the kernels name.
#pragma once

#include <cstdint>
#include <limits>

namespace yoke {

enum class RopePairs : uint8_t {
  kAdjacent,  // Frequency i rotates values 2i and 2i + 1, as in GPT-J.
  kHalves,    // Frequency i rotates values i and i + rotary_dim / 2, as in GPT-NeoX.
};

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// With g = min(gate, limit), the activation is g * sigmoid(alpha * g + cubic * g^3) times
// clamp(up, -limit, limit) + up_offset.
struct SwiGluForm {
  float limit = kNoLimit;
  float alpha = 1;
  float up_offset = 0;
  float cubic = 0;
};

// GELU's approximation with tanh has that form, since 1 + tanh(x) = 2 sigmoid(2x).
inline constexpr SwiGluForm kGeGlu = {.alpha = 1.5957691F, .cubic = 1.5957691F * 0.044715F};

// What a router makes of an expert's logit. The numbers are those of GGUF's expert_gating_func.
enum class RouterScore : uint8_t { kSoftmax = 1, kSigmoid = 2, kSqrtSoftplus = 4 };

inline constexpr int kMaxExpertGroups = 32;

// A token takes the `top_k` experts with the best scores, and weighs them by their scores,
// normalised to sum to 1.
struct RouterRule {
  int top_k = 0;
  RouterScore score = RouterScore::kSoftmax;
  // Group-limited routing: the experts form equal groups, each ranked by the sum of its two best
  // scores, and only those in the best `top_groups` can be chosen.
  int groups = 1;
  int top_groups = 1;
};

}  // namespace yoke
