// What a request demands of the form of its reply.
#pragma once

#include <memory>

#include "common/status.h"
#include "coordinator/grammar/token_masks.h"
#include "coordinator/service/prompt.h"

namespace yoke {

// Null if it demands nothing. A failure is worded for the client.
absl::StatusOr<std::shared_ptr<TokenConstraint>> MakeConstraint(const v1::GenerateRequest& request,
                                                                const Prompt& prompt,
                                                                const TextModel& model,
                                                                const TokenMasks& masks);

}  // namespace yoke
