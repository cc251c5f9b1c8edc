// Keeps other instances from counting on RAM that a plan's GPU ranks are yet to touch.
#pragma once

#include <cstdint>
#include <vector>

#include "common/base/file_descriptor.h"
#include "coordinator/supervisor/rank_status.h"
#include "proto/plan.pb.h"

namespace yoke {

class RamReservation {
 public:
  RamReservation() = default;
  // Claims what each rank's pools need, or with `whole_shares` its whole share.
  RamReservation(const v1::Plan& plan, bool whole_shares);

  // Lowers each claim by what the worker holds, which the kernel no longer counts as free.
  void Refresh(const std::vector<RankStatus>& ranks);

 private:
  struct Part {
    int rank = 0;
    int node = -1;
    int64_t budget_bytes = 0;
    int64_t claimed_bytes = 0;
    FileDescriptor claim;
  };

  std::vector<Part> parts_;
};

}  // namespace yoke
