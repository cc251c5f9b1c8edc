#include "coordinator/chat/dialect.h"

#include <algorithm>

namespace yoke {

bool ChatDialect::Uses(std::string_view token) const {
  const ArgumentTags arguments = layout.tags.value_or(ArgumentTags());
  const auto parts = {
      layout.open,           layout.before_name,      layout.after_name, layout.after_arguments,
      arguments.before_name, arguments.before_string, arguments.end,     layout.close};
  return !token.empty() && std::ranges::any_of(parts, [token](std::string_view part) {
    return part.find(token) != std::string_view::npos;
  });
}

std::span<const ChatDialect* const> Dialects() {
  static constexpr const ChatDialect* kAll[] = {&kQwenTags, &kQwenJson, &kDsml,    &kSpacedDsml,
                                                &kGlm,      &kGemma,    &kHarmony, &kLlama3};
  return kAll;
}

}  // namespace yoke
