#include "coordinator/api/custom_tools.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/api/chat_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {

void ReadCustomTool(const JsonFields& given, v1::Tool& tool) {
  ReadTool(given, "parameters", tool);
  std::string description = "The tool's whole input, as free text.";
  if (const auto format = given.Object("format"); format && format->String("type") == "grammar") {
    description += " It must follow this grammar:\n" + format->RequiredString("definition");
  }
  tool.set_parameters(
      DumpJson({{"type", "object"},
                {"properties", {{"input", {{"type", "string"}, {"description", description}}}}},
                {"required", {"input"}}}));
}

std::string CustomArguments(const std::string& input) { return DumpJson({{"input", input}}); }

// The pieces never divide an escape sequence.
std::string CustomInput::Push(const std::string& piece) {
  constexpr std::string_view kOpening = R"({"input":")";
  held_ += piece;
  if (state_ == State::kOpening && held_.starts_with(kOpening)) {
    held_.erase(0, kOpening.size());
    state_ = State::kText;
  } else if (state_ == State::kOpening && !kOpening.starts_with(held_)) {
    state_ = State::kOther;
  }
  if (state_ == State::kOther) return std::exchange(held_, {});
  if (state_ != State::kText) return "";
  size_t end = 0;
  while (end < held_.size() && held_[end] != '"') end += held_[end] == '\\' ? 2 : 1;
  if (end < held_.size()) state_ = State::kEnded;
  const std::string text = '"' + std::exchange(held_, {}).substr(0, end) + '"';
  return ParseJsonValue(text, "the input").value_or("").get<std::string>();
}

}  // namespace yoke
