// The work of following a constrained reply, which may be slow and so runs on another thread.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/scheduler/request.h"

namespace yoke {

// A request has at most one job at a time.
struct MaskJob {
  RequestId id = 0;
  std::shared_ptr<TokenConstraint> constraint;
  std::optional<int32_t> drawn;  // That `constraint` has not seen yet.
  std::vector<int32_t> draft_tokens;
};

// A constraint at one position of its reply.
struct ConstraintState {
  std::shared_ptr<TokenConstraint> constraint;
  std::vector<uint32_t> allowed;  // See TokenConstraint::Allowed.
  int32_t draft_token = -1;       // That leads here from the state before.
};

struct TokenMask {
  RequestId id = 0;
  // After the drawn tokens, and then after each draft token up to the first that is forbidden.
  absl::StatusOr<std::vector<ConstraintState>> states;
  double seconds = 0;  // That the job took.
};

// Any thread may call this.
TokenMask ComputeMask(const MaskJob& job);

// The failure of a reply for which the ranks drew a token that its mask forbids.
absl::Status NoAllowedToken();

}  // namespace yoke
