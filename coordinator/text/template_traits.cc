#include "coordinator/text/template_traits.h"

#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/match.h"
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

Json Say(const char* role, const char* content = "Hello.") {
  return {{"role", role}, {"content", content}};
}

class Trials {
 public:
  explicit Trials(const ChatTemplate& chat_template) : template_(chat_template) {}

  TemplateTraits::SystemPlace FindSystemPlace() const {
    using enum TemplateTraits::SystemPlace;
    const Json system = Say("system", kMark);
    const Json user = Say("user");
    // Some templates move a late one to the top, which changes the start of every later prompt.
    const std::string late =
        Render({Say("system"), user, Say("assistant", kEarlierMark), system, user}, Json::object());
    if (late.find(kMark, late.find(kEarlierMark)) != std::string::npos) return kAnywhere;
    if (ShowsMark({system, user})) return kFirst;
    // A template that fails on the simplest chat has told us nothing about system messages.
    return ShowsMark({Say("user", kMark)}) ? kNowhere : kAnywhere;
  }

  const CallSyntax* FindCallSyntax() const {
    const std::string chat = RenderCalls({samples_["calls"][0]});
    const size_t reply = Render({Say("user")}, {{"tools", samples_["tools"]}}).size();
    const Toolbox tools(samples_["tools"]);
    for (const CallSyntax& syntax : CallSyntaxes()) {
      // Other models put tags of their own around Llama's JSON, so that must open the reply.
      const size_t start = syntax.open.empty() ? reply : chat.rfind(syntax.open);
      if (start >= chat.size()) continue;
      Cursor in(std::string_view(chat).substr(start));
      if (syntax.Read(in, tools) == ToolCall{"look_up", R"({"word":"yoke"})"}) return &syntax;
    }
    return nullptr;
  }

  CallForm FindCallForm(const CallSyntax* syntax) const {
    const bool has_tags =
        absl::StrContains(RenderCalls({samples_["calls"][0]}), "<function=look_up>");
    if (syntax != nullptr && syntax->form != CallForm::kQwenJson) return syntax->form;
    return has_tags ? CallForm::kQwenTags : CallForm::kQwenJson;
  }

  bool ShowsParallelCalls() const {
    return HasMark(RenderCalls(samples_["calls"].get<Json::array_t>()));
  }

 private:
  static bool HasMark(const std::string& text) { return text.find(kMark) != std::string::npos; }

  bool ShowsMark(const Json::array_t& messages) const {
    return HasMark(Render(messages, Json::object()));
  }

  std::string RenderCalls(const Json::array_t& calls) const {
    Json reply = Say("assistant", "");
    reply["tool_calls"] = calls;
    return Render({Say("user"), reply},
                  {{"tools", samples_["tools"]}, {"add_generation_prompt", false}});
  }

  // Empty if the template fails.
  std::string Render(const Json::array_t& messages, Json variables) const {
    variables["messages"] = messages;
    return template_.Render(variables).value_or("");
  }

  const ChatTemplate& template_;
  const Json samples_ = *ParseJsonObject(kSamples, "the samples");
};

}  // namespace

TemplateTraits FindTraits(const ChatTemplate& chat_template) {
  const Trials trials(chat_template);
  const CallSyntax* syntax = trials.FindCallSyntax();
  return {.system_place = trials.FindSystemPlace(),
          .call_syntax = syntax,
          .call_form = trials.FindCallForm(syntax),
          .parallel_calls = trials.ShowsParallelCalls()};
}

}  // namespace yoke
