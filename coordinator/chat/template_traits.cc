#include "coordinator/chat/template_traits.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "coordinator/chat/call_scanner.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Texts that are looked for in what the template renders.
constexpr char kMark[] = "sample_mark";
constexpr char kEarlierMark[] = "sample_earlier";

// Some templates need every optional field, and some need ids of nine characters.
constexpr char kSamples[] = R"({
  "tools": [{"type": "function", "function": {"name": "look_up", "description": "Looks a word up.",
    "parameters": {"type": "object", "required": ["word"],
                   "properties": {"word": {"type": "string", "description": "The word."}}}}}],
  "calls": [
    {"id": "call00001", "type": "function",
     "function": {"name": "look_up", "arguments": {"word": "yoke"}}},
    {"id": "call00002", "type": "function",
     "function": {"name": "look_up", "arguments": {"word": "sample_mark"}}}]})";

// In ascending order.
constexpr const char* kEfforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
constexpr int kLowEffort = 2;

Json Say(const std::string& role, const char* content = "Hello.") {
  return {{"role", role}, {"content", content}};
}

Json Call(const Json::array_t& calls) {
  Json reply = Say("assistant", "");
  reply["tool_calls"] = calls;
  return reply;
}

bool HasMark(const std::string& text) { return absl::StrContains(text, kMark); }

class Trials {
 public:
  explicit Trials(const ChatTemplate& chat_template) : template_(chat_template) {}

  TemplateTraits::SystemPlace FindSystemPlace() const {
    using enum TemplateTraits::SystemPlace;
    const Json system = Say("system", kMark);
    const Json user = Say("user");
    // Some templates move a late one to the top, which changes the start of every later prompt.
    const std::string late =
        Render({Say("system"), user, Say("assistant", kEarlierMark), system, user});
    if (late.find(kMark, late.find(kEarlierMark)) != std::string::npos) return kAnywhere;
    if (HasMark(Render({system, user}))) return kFirst;
    return RendersAnything() ? kNowhere : kAnywhere;
  }

  const ChatDialect* FindDialect() const {
    const std::string chat = RenderCalls({samples_["calls"][0]});
    const size_t reply = Render({Say("user")}, WithTools()).size();
    const std::vector<CallPiece> expected = {
        {.name = "look_up", .arguments = R"({"word":"yoke"})", .is_complete = true}};
    for (const ChatDialect* dialect : Dialects()) {
      const size_t start = dialect->find_call(chat, reply);
      if (start >= chat.size()) continue;
      CallScanner scanner(*dialect, {.tools = Toolbox(samples_["tools"]), .single_call = true});
      ReplyParts parts;
      scanner.Push(std::string_view(chat).substr(start), parts);
      scanner.Finish(/*turn_ended=*/true, parts);
      if (parts.calls == expected) return dialect;
    }
    return &kWithoutCalls;
  }

  bool ShowsParallelCalls() const {
    return HasMark(RenderCalls(samples_["calls"].get<Json::array_t>()));
  }

  bool ShowsResults() const {
    Json result = Say("tool", kMark);
    result.update({{"tool_call_id", "call00001"}, {"name", "look_up"}});
    const Json::array_t messages = {Say("user"), Call({samples_["calls"][0]}), result};
    return HasMark(Render(messages, WithTools())) || !RendersAnything();
  }

  bool NeedsUser(bool has_calls) const {
    if (!has_calls) return Render({Say("system"), Say("assistant")}).empty() && RendersAnything();
    return !HasMark(Render({Say("system"), Call({samples_["calls"][1]})}, WithTools()));
  }

  // A template lacks an effort if it fails on it. It may also take one that it does not know for
  // its default, which can lie at either end, so that counts only within the range that it knows.
  std::map<std::string, std::string> FindNearestEfforts() const {
    const auto render = [&](const std::string& effort) {
      return Render({Say("user")}, {{"enable_thinking", true}, {"reasoning_effort", effort}});
    };
    const std::string by_default = render(kMark);
    std::vector<int> known, lacking;
    for (int rank = 0; rank < std::ssize(kEfforts); ++rank) {
      const std::string text = render(kEfforts[rank]);
      (text.empty() || text == by_default ? lacking : known).push_back(rank);
    }
    if (known.size() > 1) std::erase(known, 0);  // No effort is near to having none.
    std::map<std::string, std::string> nearest;
    for (const int rank : lacking) {
      if (known.empty()) break;
      const bool in_range = rank < known.back() && rank > known.front();
      const bool is_below_low = rank < known.front() && known.front() <= kLowEffort;
      if (!render(kEfforts[rank]).empty() && !in_range && !is_below_low) continue;
      // Of two that are as near, the higher.
      const auto distance = [rank](int other) {
        return 2 * std::abs(other - rank) + (other < rank);
      };
      nearest[kEfforts[rank]] = kEfforts[std::ranges::min(known, {}, distance)];
    }
    return nearest;
  }

 private:
  // A template that fails on the simplest chat tells nothing by failing on another.
  bool RendersAnything() const { return HasMark(Render({Say("user", kMark)})); }

  Json WithTools() const { return {{"tools", samples_["tools"]}}; }

  std::string RenderCalls(const Json::array_t& calls) const {
    Json variables = WithTools();
    variables["add_generation_prompt"] = false;
    return Render({Say("user"), Call(calls)}, variables);
  }

  // Empty if the template fails.
  std::string Render(const Json::array_t& messages, Json variables = Json::object()) const {
    variables["messages"] = messages;
    return template_.Render(variables).value_or("");
  }

  const ChatTemplate& template_;
  const Json samples_ = *ParseJsonObject(kSamples, "the samples");
};

}  // namespace

TemplateTraits FindTraits(const ChatTemplate& chat_template) {
  const Trials trials(chat_template);
  const ChatDialect* dialect = trials.FindDialect();
  return {.dialect = dialect,
          .system_place = trials.FindSystemPlace(),
          .reasons = chat_template.Mentions(dialect->reasoning.open) ||
                     chat_template.Mentions(dialect->reasoning.close),
          .parallel_calls = trials.ShowsParallelCalls(),
          .shows_results = trials.ShowsResults(),
          .needs_user = trials.NeedsUser(dialect->has_calls()),
          .nearest_efforts = trials.FindNearestEfforts()};
}

absl::Status CheckKnowsRole(const ChatTemplate& chat_template, const std::string& role) {
  const Json::array_t messages = {Say("user"), Say("assistant"), Say(role, kMark)};
  ASSIGN_OR_RETURN(const std::string text, chat_template.Render({{"messages", messages}}));
  const bool is_named =
      chat_template.Mentions("'" + role + "'") || chat_template.Mentions('"' + role + '"');
  if (is_named && HasMark(text)) return absl::OkStatus();
  return absl::InvalidArgumentError("the chat template does not know that role");
}

}  // namespace yoke
