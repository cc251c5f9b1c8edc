// Sums and names for what steps read from the expert tiers.
#pragma once

#include <string>

#include "proto/plan.pb.h"

namespace yoke {

void AddTraffic(const v1::ExpertTraffic& more, v1::ExpertTraffic& sum);

// The part of the bytes that was in VRAM, or 0 if there are none.
double HitRate(const v1::ExpertTraffic& traffic);

// The hit rate, and the bytes by tier.
std::string DescribeTraffic(const v1::ExpertTraffic& traffic);

// As --prompt-path has it.
std::string PathName(v1::PromptPath path);

// As in " by the own path in chunks of 512". Empty if the path is not specified.
std::string DescribePath(v1::PromptPath path, int chunk_rows);

}  // namespace yoke
