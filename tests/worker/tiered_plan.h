// Gives the ranks of a test's plan expert tiers of chosen sizes.
#pragma once

#include "common/model/model_spec.h"
#include "proto/plan.pb.h"

namespace yoke::testing {

struct Tiering {
  int slots = 0;  // 0 for no cache.
  v1::PromptPath path = v1::PROMPT_PATH_UNSPECIFIED;
  // Parts of a rank's experts. The rest stay in the file.
  double resident = 0;
  double hot = 1;
  double cold = 0;
  bool borrows_pages = false;  // The cache has its least room, and other slots lie in free KV.
};

void AddTiers(const ModelSpec& model, const Tiering& tiering, v1::Plan& plan);

}  // namespace yoke::testing
