// What a chat template can render. Model files do not say, so sample conversations are tried.
#pragma once

#include <cstdint>

#include "coordinator/text/call_syntax.h"
#include "coordinator/text/chat_template.h"

namespace yoke {

struct TemplateTraits {
  // Where a system message is neither refused, dropped nor moved.
  enum class SystemPlace : uint8_t { kAnywhere, kFirst, kNowhere };

  SystemPlace system_place = SystemPlace::kAnywhere;
  // The syntax that reads back a call which the template has written. Null if none does.
  const CallSyntax* call_syntax = nullptr;
  CallForm call_form = CallForm::kQwenJson;
  bool parallel_calls = false;  // Whether one message may have several calls.
};

TemplateTraits FindTraits(const ChatTemplate& chat_template);

}  // namespace yoke
