#include "coordinator/service/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/files/errors.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Turns = std::vector<v1::Message>;
using SystemPlace = TemplateTraits::SystemPlace;

constexpr int kMaxMessages = 50'000;
constexpr int kMaxTools = 1024;  // In a request, and calls in a message.

absl::Status CheckCount(const std::string& name, int count, int limit) {
  if (count <= limit) return absl::OkStatus();
  return Invalid("%s has %d entries, but the limit is %d", name, count, limit);
}

absl::Status CheckToolUse(const std::string& name, int count, const TemplateTraits& traits) {
  if (count > 0 && traits.call_syntax == nullptr) {
    return ParameterError(name,
                          "is not supported with this chat template, which writes no calls in the "
                          "form of Qwen, Llama 3 or DeepSeek-V4; see --chat-template");
  }
  return CheckCount(name, count, kMaxTools);
}

// Templates expect an object, where clients hold its text.
absl::StatusOr<Json> ReadArguments(const v1::ToolCall& call, const std::string& name) {
  return ParseJsonObject(call.arguments().empty() ? "{}" : call.arguments(), name);
}

absl::Status CheckMessage(const v1::Message& message, const std::string& name,
                          const TemplateTraits& traits) {
  if (message.role().empty()) return Invalid("%s has no role", name);
  RETURN_IF_ERROR(CheckToolUse(name + ".tool_calls", message.tool_calls_size(), traits));
  for (int i = 0; i < message.tool_calls_size(); ++i) {
    const v1::ToolCall& call = message.tool_calls(i);
    const std::string call_name = absl::StrCat(name, ".tool_calls[", i, "]");
    if (message.role() != "assistant") return Invalid("%s is not an assistant's", call_name);
    if (call.name().empty()) return Invalid("%s has no name", call_name);
    RETURN_IF_ERROR(ReadArguments(call, call_name + ".arguments").status());
  }
  return absl::OkStatus();
}

// One client opens its system prompt with this line, which differs in every request. It tells the
// model nothing, and no two prompts would share a start.
void DropBillingLine(std::string& system) {
  if (!system.starts_with("x-anthropic-billing-header:")) return;
  system.erase(0, system.find_first_not_of('\n', system.find('\n')));
}

// A system message that the template has no place for becomes the user's words, and joins a
// neighbour of the same role, since some templates demand that roles alternate.
Turns FoldSystemMessages(Turns turns, SystemPlace place) {
  if (place == SystemPlace::kAnywhere) return turns;
  Turns folded;
  bool at_start = place == SystemPlace::kFirst;
  bool after_system = false;
  for (v1::Message& turn : turns) {
    const bool system = turn.role() == "system";
    at_start = at_start && system;
    if (system && !at_start) turn.set_role("user");
    if ((system || after_system) && !folded.empty() && folded.back().role() == turn.role()) {
      absl::StrAppend(folded.back().mutable_content(), "\n\n", turn.content());
    } else {
      folded.push_back(std::move(turn));
    }
    after_system = system;
  }
  return folded;
}

// Most templates show no ids, so the model can match results to calls only by their order.
void MatchResults(const v1::Message& caller, std::span<v1::Message> results) {
  auto unmatched = results.begin();
  for (const v1::ToolCall& call : caller.tool_calls()) {
    const auto result =
        std::ranges::find(unmatched, results.end(), call.id(), &v1::Message::tool_call_id);
    if (result == results.end()) continue;
    if (result->name().empty()) result->set_name(call.name());
    std::iter_swap(unmatched++, result);
  }
}

// For a template that takes one call in a message: each call, and then its result.
void AddCallsSingly(v1::Message caller, std::span<v1::Message>& results, Turns& turns) {
  const auto calls = std::move(*caller.mutable_tool_calls());
  caller.clear_tool_calls();
  for (const v1::ToolCall& call : calls) {
    *turns.emplace_back(caller).add_tool_calls() = call;
    caller.clear_content();
    caller.clear_reasoning();
    if (results.empty()) continue;
    turns.push_back(std::move(results.front()));
    results = results.subspan(1);
  }
}

Turns ArrangeCalls(Turns turns, bool parallel_calls) {
  Turns arranged;
  for (auto turn = turns.begin(); turn != turns.end();) {
    const auto next = std::find_if(
        turn + 1, turns.end(), [](const v1::Message& message) { return message.role() != "tool"; });
    std::span results(turn + 1, next);
    MatchResults(*turn, results);
    if (parallel_calls || turn->tool_calls().empty()) {
      arranged.push_back(std::move(*turn));
    } else {
      AddCallsSingly(std::move(*turn), results, arranged);
    }
    std::ranges::move(results, std::back_inserter(arranged));
    turn = next;
  }
  return arranged;
}

// Templates ask whether a key is defined, so one with nothing to say is left out.
Json ToJson(const v1::Message& message) {
  Json turn = {{"role", message.role()}, {"content", message.content()}};
  if (!message.name().empty()) turn["name"] = message.name();
  if (!message.reasoning().empty()) turn["reasoning_content"] = message.reasoning();
  if (!message.tool_call_id().empty()) turn["tool_call_id"] = message.tool_call_id();
  for (const v1::ToolCall& call : message.tool_calls()) {
    Json function = {{"name", call.name()}, {"arguments", *ReadArguments(call, "")}};
    turn["tool_calls"].push_back(
        {{"id", call.id()}, {"type", "function"}, {"function", std::move(function)}});
  }
  return turn;
}

}  // namespace

absl::StatusOr<Json> TemplateMessages(const Messages& messages, const TemplateTraits& traits) {
  RETURN_IF_ERROR(CheckCount("messages", messages.size(), kMaxMessages));
  Turns turns;
  for (const v1::Message& message : messages) {
    RETURN_IF_ERROR(CheckMessage(message, absl::StrCat("messages[", turns.size(), "]"), traits));
    v1::Message& turn = turns.emplace_back(message);
    if (turn.role() == "developer") turn.set_role("system");
    if (turn.role() == "system") DropBillingLine(*turn.mutable_content());
  }
  turns = ArrangeCalls(std::move(turns), traits.parallel_calls);
  Json list = Json::array();
  for (const v1::Message& turn : FoldSystemMessages(std::move(turns), traits.system_place)) {
    list.push_back(ToJson(turn));
  }
  return list;
}

absl::StatusOr<Json> TemplateTools(const Tools& tools, const TemplateTraits& traits) {
  RETURN_IF_ERROR(CheckToolUse("tools", tools.size(), traits));
  Json list = Json::array();
  for (const v1::Tool& tool : tools) {
    const std::string name = absl::StrCat("tools[", list.size(), "]");
    if (tool.name().empty()) return Invalid("%s has no name", name);
    Json function = {{"name", tool.name()}};
    if (tool.has_description()) function["description"] = tool.description();
    if (!tool.parameters().empty()) {
      ASSIGN_OR_RETURN(function["parameters"],
                       ParseJsonObject(tool.parameters(), name + ".parameters"));
    }
    list.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return list;
}

}  // namespace yoke
