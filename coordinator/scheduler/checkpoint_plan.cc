#include "coordinator/scheduler/checkpoint_plan.h"

#include <algorithm>
#include <map>

#include "common/base/op_limits.h"
#include "coordinator/scheduler/prompt_images.h"

namespace yoke {

std::vector<PlannedCheckpoint> PlanCheckpoints(const TokenRequest& request,
                                               const PrefixCache::Match& match) {
  constexpr size_t kMostBoundaries = kMaxPromptCheckpoints - 1;
  const std::vector<int32_t> keys = WithImageKeys(request.prompt, request.images);
  const int last = static_cast<int>(keys.size()) - 1;
  std::map<int, bool> opens_turn = {{last, false}};
  int last_message_end = last;
  for (int end = last - 1; end > 0 && opens_turn.size() < kMostBoundaries; --end) {
    const bool ends_image = keys[end - 1] < 0 && keys[end] >= 0;
    const bool ends_message = keys[end - 1] == request.message_end ||
                              std::ranges::count(request.stop_tokens, keys[end - 1]) > 0;
    if (!ends_image && !ends_message) continue;
    if (opens_turn.size() == 1) last_message_end = end;
    opens_turn[end] = false;
  }
  opens_turn[last_message_end] = !request.continues_turn;
  if (match.kv_rows >= match.rows + kPageTokens) opens_turn.try_emplace(match.kv_rows, false);

  std::vector<PlannedCheckpoint> planned;
  for (const auto& [position, opens] : opens_turn) {
    if (position > match.rows) planned.push_back({position, opens});
  }
  return planned;
}

}  // namespace yoke
