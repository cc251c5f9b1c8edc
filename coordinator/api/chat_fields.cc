#include "coordinator/api/chat_fields.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_join.h"
#include "coordinator/text/json_text.h"

namespace yoke {

using Json = nlohmann::ordered_json;

void ReadSampling(const JsonFields& fields, v1::Sampling& sampling) {
  if (const auto value = fields.Number("temperature")) sampling.set_temperature(*value);
  // Clients of other servers turn top_k off with -1.
  if (const auto value = fields.Integer("top_k")) sampling.set_top_k(*value == -1 ? 0 : *value);
  if (const auto value = fields.Number("top_p")) sampling.set_top_p(*value);
  if (const auto value = fields.Number("min_p")) sampling.set_min_p(*value);
  if (const auto value = fields.Number("repetition_penalty")) {
    sampling.set_repetition_penalty(*value);
  }
  if (const auto value = fields.Number("presence_penalty")) sampling.set_presence_penalty(*value);
  if (const auto value = fields.Number("frequency_penalty")) sampling.set_frequency_penalty(*value);
  if (const auto value = fields.Bits("seed")) sampling.set_seed(*value);
}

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

std::string ReadTextPart(const JsonFields& part) {
  if (const std::string type = part.RequiredString("type"); type != "text") {
    part.FailValue("type", type);
  }
  return part.RequiredString("text");
}

std::string ReadText(const JsonFields& fields, const std::string& key) {
  const Json* content = fields.Find(key);
  if (content == nullptr) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) fields.FailType(key, *content, "a string or an array of parts");
  std::vector<std::string> texts;
  for (const JsonFields& part : fields.Objects(key)) texts.push_back(ReadTextPart(part));
  return absl::StrJoin(texts, "\n");
}

void ReadTool(const JsonFields& fields, const std::string& schema_key, v1::Tool& tool) {
  tool.set_strict(fields.Bool("strict").value_or(false));
  tool.set_name(fields.RequiredString("name"));
  if (const auto text = fields.String("description")) tool.set_description(*text);
  tool.set_parameters(fields.ObjectText(schema_key));
}

void ChooseTools(const JsonFields& fields, const std::string& type, v1::GenerateRequest& request) {
  if (type == "none") return request.clear_tools();
  if (type == "required" || type == "any") return request.set_require_tool_call(true);
  if (type != "auto") fields.FailValue("tool_choice", type);
}

void RequireTool(const JsonFields& tool, v1::GenerateRequest& request) {
  request.set_required_tool(tool.RequiredString("name"));
  if (request.required_tool().empty()) tool.Fail("name", "is empty");
}

void ReadSchema(const JsonFields& fields, v1::GenerateRequest& request) {
  if (fields.Find("schema") == nullptr) fields.Fail("schema", "is required");
  request.set_json_schema(fields.ObjectText("schema"));
}

void ReadTemplateVariables(const JsonFields& fields, const Json& implied,
                           v1::GenerateRequest& request) {
  const bool given = fields.Object("chat_template_kwargs") && fields.ok();
  Json variables = given ? *fields.Find("chat_template_kwargs") : Json::object();
  for (const auto& [name, value] : implied.items()) variables.emplace(name, Json(value));
  request.set_chat_template_kwargs(DumpJson(variables));
}

}  // namespace yoke
