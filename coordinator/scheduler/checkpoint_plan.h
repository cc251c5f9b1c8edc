// Where in a prompt a model's recurrent state is worth a checkpoint.
#pragma once

#include <vector>

#include "coordinator/prefix_cache/prefix_cache.h"
#include "coordinator/scheduler/request.h"

namespace yoke {

struct PlannedCheckpoint {
  int position = 0;
  bool opens_turn = false;  // It ends the user's message, which tool rounds may follow.
};

// Where a later request is likely to part from this prompt: before its last token, after its last
// messages or images, and where it has itself parted from all earlier ones, as after a system
// prompt. In ascending order, and all after the rows that `match` reuses.
std::vector<PlannedCheckpoint> PlanCheckpoints(const TokenRequest& request,
                                               const PrefixCache::Match& match);

}  // namespace yoke
