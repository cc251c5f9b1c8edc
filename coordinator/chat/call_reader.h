// What the ways of writing a call have in common.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "coordinator/chat/argument_writer.h"

namespace yoke {

enum class ReplyEnd : uint8_t { kNotYet, kCutOff, kTurnEnded };

// Reads the part of one call that follows its name.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // Removes from `text` what it can decide, and gives the arguments in it to `arguments`. Call it
  // again with the rest and more while it returns kOpen, which it never does once the turn has
  // ended.
  virtual Progress Read(std::string_view& text, ReplyEnd end, ArgumentWriter& arguments) = 0;
};

struct OpenedCall {
  std::string name;
  std::unique_ptr<CallReader> reader;
};

}  // namespace yoke
