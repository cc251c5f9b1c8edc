// Parameters that OpenAI's and Anthropic's requests have in common.
#pragma once

#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// The name of the model that is asked for, or empty.
std::string ReadModel(const JsonFields& fields);

// The model, how tokens are drawn, when they end, and the cache's salt. Refuses what other servers
// add to those.
void ReadSettings(const JsonFields& fields, v1::GenerateRequest& request);

// `schema_key` is what the API calls the schema of the arguments.
void ReadTool(const JsonFields& fields, const std::string& schema_key, v1::Tool& tool);

// `key` says whether calls are allowed, required or ruled out.
void ChooseTools(const JsonFields& fields, const std::string& key, v1::GenerateRequest& request);

// `tool` has the name of the one that must be called.
void RequireTool(const JsonFields& tool, v1::GenerateRequest& request);

// OpenAI's `parallel_tool_calls`, once the choice of tools is read.
void ReadParallelToolCalls(const JsonFields& fields, v1::GenerateRequest& request);

// `fields` has the `schema` of the reply.
void ReadSchema(const JsonFields& fields, v1::GenerateRequest& request);

// `format` has OpenAI's `type` of the reply, and may have its `schema`.
void ReadFormat(const JsonFields& format, v1::GenerateRequest& request);

}  // namespace yoke
