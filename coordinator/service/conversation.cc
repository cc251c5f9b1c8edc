#include "coordinator/service/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/files/errors.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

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
  if (count > 0 && !traits.dialect->has_calls()) {
    return ParameterError(
        name,
        "is not supported with this chat template, which writes no calls in the "
        "form of Qwen, GLM, gpt-oss, Llama 3 or DeepSeek-V4; see --chat-template");
  }
  return CheckCount(name, count, kMaxTools);
}

absl::Status CheckCalls(const v1::Message& message, const std::string& name,
                        const TemplateTraits& traits) {
  RETURN_IF_ERROR(CheckToolUse(name + ".tool_calls", message.tool_calls_size(), traits));
  if (message.role() == "assistant" || message.tool_calls().empty()) return absl::OkStatus();
  return Invalid("%s.tool_calls[0] is not an assistant's", name);
}

// Gives each role its usual name, and refuses one that the template would drop or invent a turn
// for.
class Roles {
 public:
  explicit Roles(const ChatTemplate& chat_template) : template_(chat_template) {}

  absl::Status Resolve(const std::string& name, std::string& role) {
    constexpr size_t kMaxBytes = 40;
    if (role.empty()) return Invalid("%s has no role", name);
    if (role == "developer") role = "system";
    if (role == "function") role = "tool";
    if (!known_.insert(role).second) return absl::OkStatus();
    const std::string start = ToValidUtf8(role.substr(0, kMaxBytes));
    const absl::Status status = CheckKnowsRole(template_, start);
    if (status.ok() && start == role) return absl::OkStatus();
    return ParameterError(name + ".role", absl::StrCat("is \"", start, "\": ", status.message()));
  }

 private:
  const ChatTemplate& template_;
  std::set<std::string> known_ = {"system", "user", "assistant", "tool"};
};

// One client opens its system prompt with this line, which differs in every request. It tells the
// model nothing, and no two prompts would share a start.
void DropBillingLine(std::string& system) {
  if (!system.starts_with("x-anthropic-billing-header:")) return;
  system.erase(0, system.find_first_not_of('\n', system.find('\n')));
}

void Join(const v1::Message& later, v1::Message& earlier) {
  absl::StrAppend(earlier.mutable_content(), "\n\n", later.content());
}

// Moves past an element in which coding agents send notes of their own, in the user's name.
bool SkipNote(Cursor& in) {
  constexpr size_t kMaxTagBytes = 64;
  if (!in.Take("<")) return false;
  const std::string tag(in.Rest().substr(0, in.Rest().find_first_of(" >\n")));
  const std::string name = absl::AsciiStrToLower(tag);
  const bool is_note = absl::StrContains(name, "reminder") || name == "environment_details";
  if (!is_note || name.size() > kMaxTagBytes) return false;
  const std::string closing = "</" + tag + ">";
  const size_t end = in.Rest().find(closing);
  if (end != std::string_view::npos) in.Advance(end + closing.size());
  return end != std::string_view::npos;
}

bool IsReminder(const v1::Message& message) {
  if (message.role() != "user") return false;
  Cursor in(message.content(), /*is_complete=*/true);
  if (in.Sees("Reminder:")) return true;
  while (SkipNote(in)) {
    if (in.SeesEnd()) return true;
  }
  return false;
}

// Templates drop all reasoning before the user's last message, which also spoils the cache. So what
// follows a result, and is not really the user's, joins that result.
Turns JoinRemindersToResults(Turns turns, SystemPlace place) {
  Turns joined;
  for (v1::Message& turn : turns) {
    const bool is_note =
        turn.role() == "system" ? place != SystemPlace::kAnywhere : IsReminder(turn);
    if (is_note && !joined.empty() && joined.back().role() == "tool") {
      Join(turn, joined.back());
    } else {
      joined.push_back(std::move(turn));
    }
  }
  return joined;
}

// A system message or a result that the template has no place for becomes the user's words, and
// joins a neighbour of the same role, since some templates demand that roles alternate.
Turns FoldIntoUserMessages(Turns turns, const TemplateTraits& traits) {
  Turns folded;
  bool at_start = traits.system_place == SystemPlace::kFirst;
  bool after_misfit = false;
  for (v1::Message& turn : turns) {
    at_start = at_start && turn.role() == "system";
    const bool is_misfit = turn.role() == "system" ? traits.system_place != SystemPlace::kAnywhere
                                                   : turn.role() == "tool" && !traits.shows_results;
    if (is_misfit && !at_start) turn.set_role("user");
    if ((is_misfit || after_misfit) && !folded.empty() && folded.back().role() == turn.role()) {
      Join(turn, folded.back());
    } else {
      folded.push_back(std::move(turn));
    }
    after_misfit = is_misfit;
  }
  return folded;
}

// An agent that has shortened its history may have left none of the user's messages.
void SupplyUserMessage(Turns& turns) {
  if (std::ranges::count(turns, "user", &v1::Message::role) > 0) return;
  const auto first = std::ranges::find_if(
      turns, [](const v1::Message& message) { return message.role() != "system"; });
  turns.emplace(first)->set_role("user");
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

// Templates expect an object, where clients hold its text. That may be what a model once wrote, or
// half of it, and the result that follows has already said what was wrong with it.
Json ReadArguments(const std::string& text) {
  Json arguments = ParseJsonValue(text, "").value_or(Json());
  if (arguments.is_string()) {
    arguments = ParseJsonValue(arguments.get<std::string>(), "").value_or(Json());
  }
  return arguments.is_object() ? arguments : Json::object();
}

// Templates ask whether a key is defined, so one with nothing to say is left out.
Json ToJson(const v1::Message& message, const MarkerGuard& guard) {
  Json turn = {{"role", message.role()}, {"content", guard.Guard(message.content())}};
  const auto add = [&](const char* key, const std::string& text) {
    if (!text.empty()) turn[key] = guard.Guard(text);
  };
  add("name", message.name());
  add("reasoning_content", message.reasoning());
  add("tool_call_id", message.tool_call_id());
  for (const v1::ToolCall& call : message.tool_calls()) {
    Json function = {{"name", guard.Guard(call.name())},
                     {"arguments", guard.Guard(ReadArguments(call.arguments()))}};
    turn["tool_calls"].push_back(
        {{"id", guard.Guard(call.id())}, {"type", "function"}, {"function", std::move(function)}});
  }
  return turn;
}

}  // namespace

absl::StatusOr<Json> TemplateMessages(const Messages& messages, const TextModel& model,
                                      const MarkerGuard& guard) {
  RETURN_IF_ERROR(CheckCount("messages", messages.size(), kMaxMessages));
  const TemplateTraits& traits = model.traits;
  Roles roles(*model.chat_template);
  Turns turns;
  for (const v1::Message& message : messages) {
    const std::string name = absl::StrCat("messages[", turns.size(), "]");
    v1::Message& turn = turns.emplace_back(message);
    RETURN_IF_ERROR(roles.Resolve(name, *turn.mutable_role()));
    RETURN_IF_ERROR(CheckCalls(turn, name, traits));
    if (turn.role() == "system") DropBillingLine(*turn.mutable_content());
  }
  turns = ArrangeCalls(std::move(turns), traits.parallel_calls);
  turns = JoinRemindersToResults(std::move(turns), traits.system_place);
  turns = FoldIntoUserMessages(std::move(turns), traits);
  if (traits.needs_user) SupplyUserMessage(turns);
  Json list = Json::array();
  for (const v1::Message& turn : turns) list.push_back(ToJson(turn, guard));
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
