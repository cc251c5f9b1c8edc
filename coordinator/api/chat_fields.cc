#include "coordinator/api/chat_fields.h"

#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "coordinator/api/content.h"
#include "coordinator/api/foreign_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// OpenAI's {"ID": BIAS}, or llama.cpp's [[ID, BIAS]], where false bans the token.
void ReadLogitBias(const JsonFields& fields, v1::Sampling& sampling) {
  constexpr float kBan = -100;
  const Json* biases = fields.Find("logit_bias");
  if (biases == nullptr) return;
  for (const auto& [key, entry] : biases->items()) {
    const bool is_pair = biases->is_array() && entry.is_array() && entry.size() == 2;
    const Json& bias = is_pair ? entry[1] : entry;
    std::optional<int32_t> id = is_pair ? AsInt32(entry[0]) : std::nullopt;
    if (int32_t number = 0; biases->is_object() && absl::SimpleAtoi(key, &number)) id = number;
    if (!id || !(bias.is_number() || bias == false)) {
      return fields.Fail("logit_bias", "must map token ids to numbers");
    }
    (*sampling.mutable_logit_bias())[*id] = bias.is_number() ? bias.get<float>() : kBan;
  }
}

void ReadSampling(const JsonFields& fields, v1::Sampling& sampling) {
  if (const auto value = fields.Number("temperature")) sampling.set_temperature(*value);
  // Clients of other servers turn top_k off with -1.
  if (const auto value = fields.Integer("top_k")) sampling.set_top_k(*value == -1 ? 0 : *value);
  if (const auto value = fields.Number("top_p")) sampling.set_top_p(*value);
  if (const auto value = fields.Number("min_p")) sampling.set_min_p(*value);
  for (const char* name : {"repeat_penalty", "repetition_penalty"}) {
    if (const auto value = fields.Number(name)) sampling.set_repetition_penalty(*value);
  }
  if (const auto value = fields.Number("presence_penalty")) sampling.set_presence_penalty(*value);
  if (const auto value = fields.Number("frequency_penalty")) sampling.set_frequency_penalty(*value);
  if (const auto value = fields.Bits("seed")) sampling.set_seed(*value);
  ReadLogitBias(fields, sampling);
}

// `key` holds a string or an array of strings.
void ReadStops(const JsonFields& fields, const std::string& key, v1::GenerateRequest& request) {
  const Json* stops = fields.Find(key);
  if (stops == nullptr) return;
  if (stops->is_string()) return request.add_stop(stops->get<std::string>());
  if (!stops->is_array()) return fields.FailType(key, *stops, "a string or an array of strings");
  for (size_t i = 0; i < stops->size(); ++i) {
    const Json& stop = (*stops)[i];
    if (!stop.is_string()) return fields.FailType(Element(key, i), stop, "a string");
    request.add_stop(stop.get<std::string>());
  }
}

// Servers disagree on the name. llama.cpp and Ollama take -1 and -2 for the rest of the context.
void ReadMaxTokens(const JsonFields& fields, v1::GenerateRequest& request) {
  bool is_given = false;
  for (const char* name : {"max_completion_tokens", "max_tokens", "max_output_tokens",
                           "max_new_tokens", "n_predict", "num_predict"}) {
    const std::optional<int> count = fields.Integer(name);
    if (!count || is_given) continue;
    is_given = count != -1 && count != -2;
    is_given ? request.set_max_tokens(*count) : request.clear_max_tokens();
  }
}

}  // namespace

std::string ReadModel(const JsonFields& fields) { return AsText(MemberOf(fields.json(), "model")); }

void ReadSettings(const JsonFields& fields, v1::GenerateRequest& request) {
  RefuseForeignFields(fields);
  request.set_model(ReadModel(fields));
  ReadSampling(fields, *request.mutable_sampling());
  ReadMaxTokens(fields, request);
  request.set_ignore_eos(fields.Bool("ignore_eos").value_or(false));
  request.set_cache_salt(fields.String("cache_salt").value_or(""));
  // SGLang's clients may give a second one.
  if (const auto key = fields.String("extra_key")) *request.mutable_cache_salt() += '\n' + *key;
  for (const char* name : {"stop", "stop_sequences", "stop_strings"})
    ReadStops(fields, name, request);
}

void ReadTool(const JsonFields& fields, const std::string& schema_key, v1::Tool& tool) {
  tool.set_strict(fields.Bool("strict").value_or(false));
  tool.set_name(fields.RequiredString("name"));
  if (const auto text = fields.String("description")) tool.set_description(*text);
  // Some languages write an empty object as [], and some clients hold the schema as text.
  const Json* schema = fields.Find(schema_key);
  if (schema == nullptr || *schema == Json::array() || *schema == true) return;
  tool.set_parameters(schema->is_string() ? schema->get<std::string>()
                                          : fields.ObjectText(schema_key));
}

void ChooseTools(const JsonFields& fields, const std::string& key, v1::GenerateRequest& request) {
  const std::string mode = fields.RequiredString(key);
  if (mode == "none") return request.set_forbid_tool_calls(!request.tools().empty());
  if (mode == "required" || mode == "any") return request.set_require_tool_call(true);
  if (mode != "auto") fields.FailValue(key, mode);
}

void RequireTool(const JsonFields& tool, v1::GenerateRequest& request) {
  request.set_required_tool(tool.RequiredString("name"));
  if (request.required_tool().empty()) tool.Fail("name", "is empty");
}

// OpenAI calls a named tool exactly once.
void ReadParallelToolCalls(const JsonFields& fields, v1::GenerateRequest& request) {
  request.set_single_tool_call(!fields.Bool("parallel_tool_calls").value_or(true) ||
                               !request.required_tool().empty());
}

void ReadSchema(const JsonFields& fields, v1::GenerateRequest& request) {
  if (fields.Find("schema") == nullptr) fields.Fail("schema", "is required");
  request.set_json_schema(fields.ObjectText("schema"));
}

void ReadFormat(const JsonFields& format, v1::GenerateRequest& request) {
  const std::string type = format.RequiredString("type");
  // llama.cpp's clients put a schema beside "json_object".
  if (type == "json_schema" || (type == "json_object" && format.Find("schema") != nullptr)) {
    return ReadSchema(format, request);
  }
  if (type == "json_object") return request.set_json_schema(R"({"type": "object"})");
  if (type != "text") format.FailValue("type", type);
}

}  // namespace yoke
