#include "coordinator/api/responses/responses_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "coordinator/api/chat_fields.h"
#include "coordinator/api/custom_tools.h"
#include "coordinator/api/reasoning_fields.h"
#include "coordinator/api/responses/input_items.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr Unsupported kUnsupportedResponsesParameters[] = {
    {"background", "[false]"}, {"context_management"}, {"conversation"}, {"moderation"}, {"prompt"},
    {"top_logprobs", "[0]"}};

// Items are small, but each that is referred to takes a reading of its response.
constexpr size_t kMaxReferencedBytes = 64 << 20;

absl::Status Gone(const std::string& parameter) {
  return ParameterError(
      parameter,
      "was not found: only recent responses are kept, in memory, so send the whole conversation",
      absl::StatusCode::kNotFound);
}

class ReferenceResolver {
 public:
  explicit ReferenceResolver(ResponseStore& store) : store_(store) {}

  absl::Status Resolve(const std::string& name, Json& item) {
    const bool is_reference =
        MemberOf(item, "type") == "item_reference" ||
        (item.contains("id") && !item.contains("type") && !item.contains("role"));
    if (!is_reference) return absl::OkStatus();
    const std::vector<std::string> parts = absl::StrSplit(AsText(MemberOf(item, "id")), '_');
    size_t index = 0;
    if (parts.size() != 3 || !absl::SimpleAtoi(parts[2], &index)) return Gone(name + ".id");
    const std::shared_ptr<const StoredResponse> response = store_.Find("resp_" + parts[1]);
    if (response == nullptr) return Gone(name + ".id");
    bytes_ += response->output.size();
    if (bytes_ > kMaxReferencedBytes) {
      return ParameterError(name, "refers to more than 64 MiB of responses, with those before it");
    }
    ASSIGN_OR_RETURN(Json output, ParseJsonValue(response->output, "the response"));
    if (index >= output.size()) return Gone(name + ".id");
    item = std::move(output[index]);
    return absl::OkStatus();
  }

 private:
  ResponseStore& store_;
  size_t bytes_ = 0;
};

// Makes `input` an array of whole items.
absl::Status NormalizeInput(ResponseStore& store, Json& input) {
  if (input.is_string()) input = Json::array({{{"role", "user"}, {"content", std::move(input)}}});
  if (input.is_null()) input = Json::array();
  ReferenceResolver references(store);
  for (size_t i = 0; input.is_array() && i < input.size(); ++i) {
    RETURN_IF_ERROR(references.Resolve(Element("input", i), input[i]));
  }
  return absl::OkStatus();
}

absl::Status ReadEarlierItems(const std::string& id, ResponseStore& store,
                              v1::GenerateRequest& request) {
  const std::optional<ResponseStore::Chain> chain = store.FindChain(id);
  if (!chain) return Gone("previous_response_id");
  absl::Status outcome;
  for (const auto& response : *chain) {
    for (const std::string* text : {&response->input, &response->output}) {
      ASSIGN_OR_RETURN(const Json items, ParseJsonValue(*text, "a stored response"));
      for (const Json& item : items) ReadItem(JsonFields(item, outcome), Age::kEarlier, request);
    }
  }
  return outcome;
}

// Clients offer these in passing, and the model can do without them.
bool IsRunByOpenAi(const std::string& type) {
  return type.starts_with("web_search") || type == "image_generation" || type == "tool_search";
}

void ReadTools(const JsonFields& fields, const std::string& space, ResponsesCall& call) {
  for (const JsonFields& given : fields.Objects("tools")) {
    const std::string type = given.RequiredString("type");
    if (type == "namespace" && space.empty()) {
      ReadTools(given, given.RequiredString("name"), call);
    } else if (type == "function" || type == "custom") {
      v1::Tool& tool = *call.request.add_tools();
      type == "custom" ? ReadCustomTool(given, tool) : ReadTool(given, "parameters", tool);
      const std::string name = QualifiedName(space, tool.name());
      call.tools[name] = {tool.name(), space, type == "custom"};
      tool.set_name(name);
    } else if (!IsRunByOpenAi(type)) {
      given.FailValue("type", type);
    }
  }
}

void ReadToolChoice(const JsonFields& fields, v1::GenerateRequest& request) {
  if (MemberOf(fields.json(), "tool_choice").is_string()) {
    ChooseTools(fields, "tool_choice", request);
  } else if (const auto choice = fields.Object("tool_choice")) {
    const std::string type = choice->RequiredString("type");
    if (type == "allowed_tools") {
      ChooseTools(*choice, "mode", request);
      for (const JsonFields& tool : choice->Objects("tools")) {
        if (const auto name = tool.String("name")) request.add_allowed_tools(*name);
      }
      if (request.allowed_tools().empty()) request.set_forbid_tool_calls(true);
    } else if (type == "function" || type == "custom") {
      RequireTool(*choice, request);
    } else {
      choice->FailValue("type", type);
    }
  }
  ReadParallelToolCalls(fields, request);
}

void ReadTextFormat(const JsonFields& fields, v1::GenerateRequest& request) {
  const std::optional<JsonFields> text = fields.Object("text");
  const std::optional<JsonFields> format = text ? text->Object("format") : std::nullopt;
  if (format) ReadFormat(*format, request);
}

std::string EchoOf(const JsonFields& fields) {
  Json echo = {{"instructions", nullptr},
               {"max_output_tokens", nullptr},
               {"metadata", Json::object()},
               {"parallel_tool_calls", true},
               {"previous_response_id", nullptr},
               {"reasoning", nullptr},
               {"store", true},
               {"temperature", nullptr},
               {"text", {{"format", {{"type", "text"}}}}},
               {"tool_choice", "auto"},
               {"tools", Json::array()},
               {"top_p", nullptr}};
  for (const auto& [name, value] : echo.items()) {
    if (const Json* given = fields.Find(name)) value = *given;
  }
  return DumpJson(echo);
}

}  // namespace

std::string ItemId(std::string_view prefix, const std::string& response_id, size_t index) {
  return absl::StrCat(std::string(prefix), response_id.substr(response_id.find('_')), "_", index);
}

absl::StatusOr<ResponsesCall> ParseResponsesCall(std::string_view body, ResponseStore& store) {
  ASSIGN_OR_RETURN(Json object, ParseJsonObject(body, "the body"));
  RETURN_IF_ERROR(NormalizeInput(store, object["input"]));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  fields.Refuse(kUnsupportedResponsesParameters);
  ResponsesCall call{.echo = EchoOf(fields),
                     .previous_id = fields.String("previous_response_id").value_or(""),
                     .stream = fields.Bool("stream").value_or(false)};
  v1::GenerateRequest& request = call.request;
  if (const auto instructions = fields.String("instructions"); instructions.value_or("") != "") {
    request.add_messages()->set_role("system");
    request.mutable_messages(0)->set_content(*instructions);
  }
  RETURN_IF_ERROR(ReadEarlierItems(call.previous_id, store, request));
  ReadItems(fields.Objects("input"), request);
  if (request.messages().empty()) fields.Fail("input", "is required");
  ReadTools(fields, "", call);
  ReadToolChoice(fields, request);
  ReadTextFormat(fields, request);
  ReadReasoning(fields, request);
  ReadSettings(fields, request);
  if (fields.Bool("store").value_or(true)) call.stored_input = DumpJson(object["input"]);
  RETURN_IF_ERROR(outcome);
  return call;
}

}  // namespace yoke
