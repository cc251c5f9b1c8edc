// The messages and tools of OpenAI's chat completions.
#pragma once

#include <set>
#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

void ReadOpenAiMessages(const JsonFields& fields, v1::GenerateRequest& request);

// Reads the tools and the choice among them, and returns the names of the custom ones.
std::set<std::string> ReadOpenAiTools(const JsonFields& fields, v1::GenerateRequest& request);

}  // namespace yoke
