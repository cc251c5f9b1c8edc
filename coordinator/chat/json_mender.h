// Reads JSON as models write it, and writes it as parsers accept it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace yoke {

// How far something that is read in pieces has come.
enum class Progress : uint8_t { kOpen, kComplete, kBroken };

// Turns one value, as it streams, into compact JSON. It also reads Python's literals, trailing
// commas, raw line breaks in strings and backslashes that escape nothing. Numbers keep their
// spelling. What it has written is always the start of a valid value.
class JsonMender {
 public:
  // Removes from `text` what belongs to the value, and appends to `json` what is settled.
  Progress Push(std::string_view& text, std::string& json);
  // At the end of the text, which completes a number or a constant.
  Progress Finish(std::string& json);

 private:
  enum class Expect : uint8_t { kValue, kKey, kColon, kComma };

  bool Step(char byte, std::string& json);
  bool StepInString(char byte, std::string& json);
  bool StepInEscape(char byte, std::string& json);
  void FlushCodeUnits(std::string& json);
  void Begin(std::string_view text, std::string& json);
  void EndWord(std::string& json);
  void EndValue();

  Progress progress_ = Progress::kOpen;
  Expect expect_ = Expect::kValue;
  std::string closers_;  // Of the open arrays and objects.
  bool owes_comma_ = false;
  std::string word_;        // A number or a constant so far.
  char quote_ = 0;          // Of the open string.
  std::string escape_;      // An escape sequence so far.
  std::string code_units_;  // As \uXXXX: the first half of a surrogate pair waits here.
};

// `text` as compact JSON, if it is one such value and nothing else.
std::optional<std::string> MendJson(std::string_view text);

// Appends `text` as it stands between the quotes of a JSON string.
void AppendEscaped(std::string_view text, std::string& json);

}  // namespace yoke
