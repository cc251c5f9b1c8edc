// What a chat template can render. Model files do not say, so sample conversations are tried.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "coordinator/chat/dialect.h"
#include "coordinator/text/chat_template.h"

namespace yoke {

struct TemplateTraits {
  // Where a system message is neither refused, dropped nor moved.
  enum class SystemPlace : uint8_t { kAnywhere, kFirst, kNowhere };

  // The one that reads back a call which the template has written. Never null.
  const ChatDialect* dialect = &kWithoutCalls;
  SystemPlace system_place = SystemPlace::kAnywhere;
  bool reasons = false;         // Whether it ever writes the markers of reasoning.
  bool parallel_calls = false;  // Whether one message may have several calls.
  bool shows_results = true;    // Whether it renders a message of the role "tool".
  bool needs_user = false;      // Whether it fails, or drops a message, without one from the user.
  // For each `reasoning_effort` that it lacks, the nearest that it has.
  std::map<std::string, std::string> nearest_efforts;
};

TemplateTraits FindTraits(const ChatTemplate& chat_template);

// Fails, with any reason of the template's, unless it names this role and renders its messages.
absl::Status CheckKnowsRole(const ChatTemplate& chat_template, const std::string& role);

}  // namespace yoke
