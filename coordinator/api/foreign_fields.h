// Parameters that other servers add to OpenAI's and Anthropic's requests.
#pragma once

#include "coordinator/api/json_fields.h"

namespace yoke {

// Fails if the request has one that would change the result there, and that Yoke does not follow.
void RefuseForeignFields(const JsonFields& fields);

}  // namespace yoke
