// Gemma 4. Arguments are like JSON, but keys are bare, and strings lie unescaped between quote
// tokens:
//   <|channel>thought\nREASONING<channel|>
//   <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,{KEY:true}]}<tool_call|>
#include <nlohmann/json.hpp>

#include "coordinator/chat/dialect.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kOpen = "<|tool_call>";
constexpr std::string_view kClose = "<tool_call|>";
constexpr std::string_view kQuote = "<|\"|>";

// Reads from after the opening brace. An argument that is a string is passed on as it is, and any
// other as JSON.
class ArgumentsReader final : public CallReader {
 public:
  Progress Read(std::string_view& text, ReplyEnd end, ArgumentWriter& arguments) override {
    while (!closers_.empty()) {
      Cursor in(text, end == ReplyEnd::kTurnEnded);
      const bool has_read = in_string_ ? ReadString(in, arguments) : ReadToken(in, arguments);
      if (!has_read) return in.undecided() ? Progress::kOpen : Progress::kBroken;
      text = in.Rest();
    }
    return Progress::kComplete;
  }

 private:
  // These return false, and change nothing, if they need more text or find no sense in it.
  bool ReadString(Cursor& in, ArgumentWriter& arguments) {
    if (in.Peek() == '<' && in.Take(kQuote)) {
      in_string_ = false;
      if (is_nested()) arguments.Append("\"");
      return true;
    }
    if (in.ran_out()) return false;
    in.Advance();
    in.SkipToAnyOf("<");
    arguments.Append(is_nested() ? Escaped(in.Since(0)) : in.Since(0));
    return true;
  }

  bool ReadToken(Cursor& in, ArgumentWriter& arguments) {
    if (!in.SkipAll(kSpaces)) return false;
    const char next = *in.Peek();
    if (next == ',' || next == closers_.back()) {
      if (is_nested()) arguments.Append({&next, 1});
      if (!is_nested() && std::exchange(has_value_, false)) arguments.End();
      expects_key_ = next == ',' && closers_.back() == '}';
      if (next != ',') closers_.pop_back();
    } else if (expects_key_) {
      return ReadKey(in, arguments);
    } else if (next == '{' || next == '[') {
      arguments.Append({&next, 1});
      closers_ += next == '{' ? '}' : ']';
      expects_key_ = next == '{';
    } else {
      return ReadScalar(in, arguments);
    }
    in.Advance();
    return true;
  }

  // The template quotes the keys of some objects that it shows, so models do too.
  bool ReadKey(Cursor& in, ArgumentWriter& arguments) {
    const bool is_quoted = in.Take(kQuote);
    const size_t start = in.position();
    in.SkipToAnyOf(is_quoted ? "<" : ":<{}");
    std::string_view key = WithoutFinalSpaces(in.Since(start));
    if (key.size() > 1 && key.front() == '"' && key.back() == '"')
      key = key.substr(1, key.size() - 2);
    if ((is_quoted && !in.Take(kQuote)) || !in.Take(":")) return false;
    const ValueForm form = in.Sees(kQuote) ? ValueForm::kString : ValueForm::kJson;
    if (in.undecided()) return false;
    expects_key_ = false;
    if (is_nested()) {
      arguments.Append('"' + Escaped(key) + "\":");
    } else {
      arguments.Begin(std::string(key), form);
      has_value_ = true;
    }
    return true;
  }

  // The start of a string, or all of a number, a constant or a string in JSON's own quotes.
  bool ReadScalar(Cursor& in, ArgumentWriter& arguments) {
    const size_t start = in.position();
    if (in.Take(kQuote)) {
      in_string_ = true;
      if (is_nested()) arguments.Append("\"");
      return true;
    }
    if (in.Take("\"")) {
      while (in.SkipToAnyOf("\"\\") && in.Peek() == '\\') {
        in.Advance();
        if (in.Peek()) in.Advance();
      }
      in.Take("\"");
    } else {
      in.SkipToAnyOf(",]}<");
    }
    if (in.ran_out() || in.position() == start) return false;
    arguments.Append(in.Since(start));
    return true;
  }

  static std::string Escaped(std::string_view text) {
    std::string json;
    AppendEscaped(text, json);
    return json;
  }

  bool is_nested() const { return closers_.size() > 1; }

  std::string closers_ = "}";  // Of the open arrays and objects.
  bool expects_key_ = true;
  bool has_value_ = false;  // Whether an argument has begun.
  bool in_string_ = false;
};

std::optional<OpenedCall> OpenCall(Cursor& in, const Toolbox& /*tools*/) {
  const size_t start = in.position();
  if (in.Take(kOpen) && in.Take("call:")) {
    const size_t name_start = in.position();
    in.SkipToAnyOf("{< \t\r\n");
    std::string name(in.Since(name_start));
    if (!name.empty() && in.Take("{")) {
      return OpenedCall{std::move(name), std::make_unique<ArgumentsReader>()};
    }
  }
  in.Rewind(start);
  return std::nullopt;
}

std::optional<Tag> Lex(Cursor& in) {
  if (in.Take(kOpen)) return Tag{Tag::Kind::kBlock};
  if (in.Take(kClose)) return Tag{Tag::Kind::kBlockEnd};
  return std::nullopt;
}

constexpr TagSyntax kTags = {
    .lex = Lex, .pads_values = false, .block_end = kClose, .call_end = kClose};

// The model's turn goes on after the results of its calls. The template puts a message's text after
// those and ends the turn there, so in the open turn the text joins the reasoning instead.
void AdaptVariables(Json& variables) {
  Json& messages = variables["messages"];
  for (auto each = messages.rbegin(); each != messages.rend() && (*each)["role"] != "user";
       ++each) {
    Json& message = *each;
    if (!message.contains("tool_calls") || !message["content"].is_string()) continue;
    const std::string text = std::exchange(message["content"], "");
    std::string reasoning = message.value("reasoning_content", "");
    if (!reasoning.empty() && !text.empty()) reasoning += "\n\n";
    message["reasoning_content"] = reasoning.append(text);
  }
}

}  // namespace

constinit const ChatDialect kGemma = {
    .reasoning = {.open = "<|channel>",
                  .close = "<channel|>",
                  .ending = "<channel|>",
                  .label = "thought"},
    .find_call = [](std::string_view chat, size_t) { return chat.rfind(kOpen); },
    .adapt_variables = AdaptVariables,
    .open_call = OpenCall,
    .tags = &kTags,
    .layout = {.open = kOpen,
               .before_name = "call:",
               .between = "<tool_call|>\n<|tool_call>",
               .close = kClose,
               .string_quote = kQuote},
};

}  // namespace yoke
