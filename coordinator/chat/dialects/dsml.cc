// DeepSeek-V4:
//   <｜DSML｜tool_calls>
//   <｜DSML｜invoke name="NAME">
//   <｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
//   </｜DSML｜invoke>
//   </｜DSML｜tool_calls>
// V4.1 has a space before each tag's name, and calls the block ` calls`.
#include "coordinator/chat/dialect.h"

namespace yoke {
namespace {

using enum Tag::Kind;

std::string_view ReadWord(Cursor& in) {
  in.SkipAll(" ");
  const size_t start = in.position();
  in.SkipAll("abcdefghijklmnopqrstuvwxyz_");
  return in.Since(start);
}

std::optional<Tag> LexOpening(Cursor& in) {
  const std::string_view word = ReadWord(in);
  if (word != "invoke" && word != "parameter") return Tag{kBlock};
  const std::optional<std::string> name = ReadTagName(in, "name=\"", "\"");
  if (!name) return std::nullopt;
  if (word == "invoke") return Tag{kCall, *name};
  if (in.Take("string=\"true\"")) return Tag{kParameter, *name, ValueForm::kString};
  if (in.Take("string=\"false\"")) return Tag{kParameter, *name, ValueForm::kJson};
  return Tag{kParameter, *name};
}

Tag LexClosing(Cursor& in) {
  const std::string_view word = ReadWord(in);
  if (word == "invoke") return {kCallEnd};
  return {word.find("call") != std::string_view::npos ? kBlockEnd : kParameterEnd};
}

// ｜DSML｜ is one token, and the model often misspells or omits the word after it.
std::optional<Tag> Lex(Cursor& in) {
  std::optional<Tag> tag;
  if (in.Take("<｜DSML｜")) {
    tag = LexOpening(in);
  } else if (in.Take("</｜DSML｜")) {
    tag = LexClosing(in);
  }
  return tag && in.Take(">") ? tag : std::nullopt;
}

constexpr TagSyntax kTags = {.lex = Lex,
                             .pads_values = false,
                             .block_end = "</｜DSML｜tool_calls>",
                             .call_end = "</｜DSML｜invoke>"};
constexpr TagSyntax kSpacedTags = {.lex = Lex,
                                   .pads_values = false,
                                   .block_end = "</｜DSML｜ calls>",
                                   .call_end = "</｜DSML｜ invoke>"};

}  // namespace

constinit const ChatDialect kDsml = {
    .reasoning = {.ending = "</think>"},
    .find_call = [](std::string_view chat, size_t) { return chat.rfind("<｜DSML｜tool_calls>"); },
    .open_call = [](Cursor& in, const Toolbox&) { return OpenTaggedCall(in, kTags); },
    .tags = &kTags,
    .layout = {.open = "<｜DSML｜tool_calls>",
               .before_name = "\n<｜DSML｜invoke name=\"",
               .after_name = "\">\n",
               .tags = ArgumentTags{.before_name = "<｜DSML｜parameter name=\"",
                                    .before_string = "\" string=\"true\">",
                                    .before_json = "\" string=\"false\">",
                                    .end = "</｜DSML｜parameter>"},
               .after_arguments = "</｜DSML｜invoke>",
               .close = "\n</｜DSML｜tool_calls>",
               .other_openers = {"<｜DSML｜invoke"}},
};

constinit const ChatDialect kSpacedDsml = {
    .reasoning = {.ending = "</think>"},
    .find_call = [](std::string_view chat, size_t) { return chat.rfind("<｜DSML｜ calls>"); },
    .open_call = [](Cursor& in, const Toolbox&) { return OpenTaggedCall(in, kSpacedTags); },
    .tags = &kSpacedTags,
    .layout = {.open = "<｜DSML｜ calls>",
               .before_name = "\n<｜DSML｜ invoke name=\"",
               .after_name = "\">\n",
               .tags = ArgumentTags{.before_name = "<｜DSML｜ parameter name=\"",
                                    .before_string = "\" string=\"true\">",
                                    .before_json = "\" string=\"false\">",
                                    .end = "</｜DSML｜ parameter>"},
               .after_arguments = "</｜DSML｜ invoke>",
               .close = "\n</｜DSML｜ calls>",
               .other_openers = {"<｜DSML｜ invoke"}},
};

}  // namespace yoke
