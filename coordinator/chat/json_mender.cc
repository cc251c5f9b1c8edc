#include "coordinator/chat/json_mender.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "coordinator/chat/cursor.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

// A value must fit into a call, and that into a request, within the parser's depth.
constexpr size_t kMaxDepth = 56;

constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
constexpr std::string_view kEscapeLetters = "\"\\bfnrt";

bool IsWordByte(char byte) {
  return absl::ascii_isalnum(byte) || byte == '+' || byte == '-' || byte == '.';
}

bool IsHighSurrogate(const std::string& digits) { return digits >= "d800" && digits < "dc00"; }

}  // namespace

Progress JsonMender::Push(std::string_view& text, std::string& json) {
  while (progress_ == Progress::kOpen && !text.empty()) {
    if (Step(text.front(), json)) text.remove_prefix(1);
  }
  return progress_;
}

Progress JsonMender::Finish(std::string& json) {
  if (!word_.empty()) EndWord(json);
  return progress_ == Progress::kComplete ? progress_ : Progress::kBroken;
}

// Each step says whether it has used the byte.
bool JsonMender::Step(char byte, std::string& json) {
  if (quote_ != 0) return StepInString(byte, json);
  if (expect_ == Expect::kValue && IsWordByte(byte)) {
    word_ += byte;
    return true;
  }
  if (!word_.empty()) {
    EndWord(json);
    return false;
  }
  const bool lacks_value =
      expect_ == Expect::kColon || (expect_ == Expect::kValue && closers_.ends_with('}'));
  if (closers_.ends_with(byte) && !lacks_value) {
    closers_.pop_back();
    owes_comma_ = false;
    json += byte;
    EndValue();
  } else if (expect_ == Expect::kComma && byte == ',') {
    owes_comma_ = true;
    expect_ = closers_.ends_with('}') ? Expect::kKey : Expect::kValue;
  } else if (expect_ == Expect::kColon && byte == ':') {
    json += byte;
    expect_ = Expect::kValue;
  } else if (expect_ <= Expect::kKey && (byte == '"' || byte == '\'')) {
    Begin("\"", json);
    quote_ = byte;
  } else if (expect_ == Expect::kValue && (byte == '{' || byte == '[') &&
             closers_.size() < kMaxDepth) {
    Begin({&byte, 1}, json);
    closers_ += byte == '{' ? '}' : ']';
    if (byte == '{') expect_ = Expect::kKey;
  } else if (kSpaces.find(byte) == std::string_view::npos) {
    progress_ = Progress::kBroken;
    return false;
  }
  return true;
}

bool JsonMender::StepInString(char byte, std::string& json) {
  if (!escape_.empty()) return StepInEscape(byte, json);
  if (byte == '\\') {
    escape_ = byte;
    return true;
  }
  FlushCodeUnits(json);
  if (byte != quote_) {
    AppendEscaped({&byte, 1}, json);
    return true;
  }
  json += '"';
  quote_ = 0;
  if (expect_ == Expect::kKey) {
    expect_ = Expect::kColon;
  } else {
    EndValue();
  }
  return true;
}

bool JsonMender::StepInEscape(char byte, std::string& json) {
  const bool is_first = escape_.size() == 1;
  if (is_first ? byte == 'u' || (byte == 'x' && quote_ == '\'') : absl::ascii_isxdigit(byte)) {
    escape_ += byte;
    if (escape_.size() < (escape_[1] == 'u' ? 6 : 4)) return true;
    std::string digits = absl::AsciiStrToLower(std::exchange(escape_, {}).substr(2));
    digits.insert(0, 4 - digits.size(), '0');
    code_units_ += "\\u" + digits;
    if (!IsHighSurrogate(digits)) FlushCodeUnits(json);
    return true;
  }
  FlushCodeUnits(json);
  const std::string escape = std::exchange(escape_, {});
  if (is_first && kEscapeLetters.find(byte) != std::string_view::npos) {
    json += {'\\', byte};
  } else if (is_first && (byte == '/' || byte == '\'')) {
    json += byte;
  } else {
    AppendEscaped(escape, json);
    return false;
  }
  return true;
}

void JsonMender::FlushCodeUnits(std::string& json) {
  if (code_units_.empty()) return;
  const auto text = ParseJsonValue('"' + std::exchange(code_units_, {}) + '"', "the escapes");
  AppendEscaped(text->get_ref<const std::string&>(), json);
}

void JsonMender::Begin(std::string_view text, std::string& json) {
  if (std::exchange(owes_comma_, false)) json += ',';
  json += text;
}

void JsonMender::EndWord(std::string& json) {
  std::string word = std::exchange(word_, {});
  if (word == "True" || word == "False") absl::AsciiStrToLower(&word);
  if (word == "None") word = "null";
  if (!nlohmann::ordered_json::accept(word)) {
    progress_ = Progress::kBroken;
    return;
  }
  Begin(word, json);
  EndValue();
}

void JsonMender::EndValue() {
  expect_ = Expect::kComma;
  if (closers_.empty()) progress_ = Progress::kComplete;
}

std::optional<std::string> MendJson(std::string_view text) {
  JsonMender mender;
  std::string json;
  mender.Push(text, json);
  const bool is_whole = mender.Finish(json) == Progress::kComplete;
  if (!is_whole || !WithoutFirstSpaces(text).empty()) return std::nullopt;
  return json;
}

void AppendEscaped(std::string_view text, std::string& json) {
  for (const char byte : text) {
    if (const size_t index = kEscaped.find(byte); index != std::string_view::npos) {
      json += {'\\', kEscapeLetters[index]};
    } else if (static_cast<uint8_t>(byte) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", static_cast<int>(byte));
    } else {
      json += byte;
    }
  }
}

}  // namespace yoke
