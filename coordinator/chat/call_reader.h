// What the ways of writing a call have in common.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "coordinator/chat/argument_writer.h"

namespace yoke {

// Reads the part of one call that follows its name.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // Removes from `text` what it can decide, and gives the arguments in it to `arguments`. Call it
  // again with the rest and more while it returns kOpen, which it never does once `turn_ended`.
  virtual Progress Read(std::string_view& text, bool turn_ended, ArgumentWriter& arguments) = 0;
};

struct OpenedCall {
  std::string name;
  std::unique_ptr<CallReader> reader;
};

}  // namespace yoke
