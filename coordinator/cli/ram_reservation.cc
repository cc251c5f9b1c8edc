#include "coordinator/cli/ram_reservation.h"

#include <algorithm>
#include <cstdlib>

#include "common/base/arithmetic.h"
#include "coordinator/topology/claims.h"
#include "coordinator/topology/system_files.h"

namespace yoke {

RamReservation::RamReservation(const v1::Plan& plan, bool whole_shares) {
  for (int index = 0; index < plan.ranks_size(); ++index) {
    const v1::RankPlan& rank = plan.ranks(index);
    if (rank.gpu() < 0 || rank.host() > 0) continue;
    const int64_t bytes =
        std::max(whole_shares ? rank.ram_share_bytes() : 0,
                 rank.memory().spilled_ram_bytes() + rank.memory().parked_bytes());
    parts_.push_back({index, rank.numa_node(), bytes, bytes, ClaimRam(rank.numa_node(), bytes)});
  }
}

void RamReservation::Refresh(const std::vector<RankStatus>& ranks) {
  constexpr int64_t kLeastChangeBytes = 32 * kMib;
  for (Part& part : parts_) {
    const int64_t held_bytes = AnonymousBytes("/", ranks[part.rank].pid).value_or(0);
    const int64_t bytes = std::max<int64_t>(part.budget_bytes - held_bytes, 0);
    if (std::abs(bytes - part.claimed_bytes) < kLeastChangeBytes) continue;
    part.claimed_bytes = bytes;
    part.claim = ClaimRam(part.node, bytes);
  }
}

}  // namespace yoke
