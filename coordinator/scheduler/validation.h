// Checks a request before it can reach the ranks.
#pragma once

#include "coordinator/scheduler/request.h"

namespace yoke {

// Fails with OutOfRange if the prompt is too long, and otherwise with InvalidArgument. The message
// names the field and the numbers.
absl::Status ValidateRequest(const TokenRequest& request, int vocabulary, int context);

}  // namespace yoke
