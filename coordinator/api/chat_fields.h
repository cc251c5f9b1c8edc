// Parameters that OpenAI's and Anthropic's requests have in common.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

void ReadSampling(const JsonFields& fields, v1::Sampling& sampling);

// `key` holds a string or an array of strings.
void ReadStops(const JsonFields& fields, const std::string& key, v1::GenerateRequest& request);

// The text of a content part, which must be of the type "text".
std::string ReadTextPart(const JsonFields& part);

// `key` holds a string, or text parts, which are joined with line breaks. Empty if absent.
std::string ReadText(const JsonFields& fields, const std::string& key);

// `schema_key` is what the API calls the schema of the arguments.
void ReadTool(const JsonFields& fields, const std::string& schema_key, v1::Tool& tool);

// Applies a `tool_choice` of this type, once the tools are read. With "none" they are withdrawn.
void ChooseTools(const JsonFields& fields, const std::string& type, v1::GenerateRequest& request);

// `tool` has the name of the one that must be called.
void RequireTool(const JsonFields& tool, v1::GenerateRequest& request);

// `fields` has the `schema` of the reply.
void ReadSchema(const JsonFields& fields, v1::GenerateRequest& request);

// `implied` has the variables that other parameters stand for. `chat_template_kwargs` overrides
// them.
void ReadTemplateVariables(const JsonFields& fields, const nlohmann::ordered_json& implied,
                           v1::GenerateRequest& request);

}  // namespace yoke
