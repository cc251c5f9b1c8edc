#include "coordinator/scheduler/token_mask.h"

#include <chrono>
#include <exception>

#include "absl/strings/str_cat.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {

TokenMask ComputeMask(const MaskJob& job) {
  const auto start = std::chrono::steady_clock::now();
  try {
    const MemoryGuard guard;
    if (job.drawn && !job.constraint->Advance(*job.drawn)) return {job.id, NoAllowedToken()};
    std::vector<ConstraintState> states = {{job.constraint, job.constraint->Allowed()}};
    for (const int32_t token : job.draft_tokens) {
      const std::shared_ptr<TokenConstraint> fork = states.back().constraint->Fork();
      if (!fork->Advance(token)) break;
      states.push_back({fork, fork->Allowed(), token});
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return {job.id, std::move(states), taken.count()};
  } catch (const std::bad_alloc&) {
    return {job.id, absl::UnavailableError(kOutOfMemory)};
  } catch (const std::exception& error) {
    return {job.id, absl::InternalError(
                        absl::StrCat("the reply's grammar could not be followed: ", error.what()))};
  }
}

absl::Status NoAllowedToken() {
  return absl::InternalError("the model has no token that the reply's form allows next");
}

}  // namespace yoke
