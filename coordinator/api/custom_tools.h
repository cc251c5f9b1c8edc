// OpenAI's custom tools, which take free text. The model sees each as a function of one string.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// Any grammar of the tool's is shown to the model, but not enforced.
void ReadCustomTool(const JsonFields& given, v1::Tool& tool);

// The function's arguments, for a call with this text.
std::string CustomArguments(const std::string& input);

// Takes the text out of the pieces of one call's arguments. If the model has not written the one
// string that was asked for, the tool gets the JSON.
class CustomInput {
 public:
  std::string Push(const std::string& piece);

 private:
  enum class State : uint8_t { kOpening, kText, kEnded, kOther };

  State state_ = State::kOpening;
  std::string held_;
};

}  // namespace yoke
