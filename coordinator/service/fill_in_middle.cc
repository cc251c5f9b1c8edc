#include "coordinator/service/fill_in_middle.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/str_cat.h"
#include "coordinator/service/parameter_error.h"

namespace yoke {
namespace {

// The tokens before the prefix, before the suffix and before the middle.
using Sentinels = std::array<const char*, 3>;

constexpr Sentinels kSentinels[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},     // Qwen, Granite 4, Gemma.
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},           // StarCoder, Granite 3.
    {"<fim-prefix>", "<fim-suffix>", "<fim-middle>"},           // SantaCoder.
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},     // DeepSeek.
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"},  // GLM.
};

// In training, a middle may be followed by padding or by the next file, and by no end token.
constexpr const char* kSeparators[] = {"<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>",
                                       "<fim-pad>",   "<file_sep>",   "<repo_name>"};

std::optional<TokenId> FindToken(const Tokenizer& tokenizer, const char* spelling) {
  const absl::StatusOr<std::vector<TokenId>> tokens = tokenizer.Encode(spelling);
  if (!tokens.ok() || tokens->size() != 1) return std::nullopt;
  return tokens->front();
}

}  // namespace

absl::StatusOr<Prompt> FillInMiddle(const TextModel& model, const std::string& prefix,
                                    const std::string& suffix) {
  const Tokenizer& tokenizer = model.tokenizer;
  const auto is_token = [&](const char* text) { return FindToken(tokenizer, text).has_value(); };
  const Sentinels* sentinels = std::ranges::find_if(
      kSentinels, [&](const Sentinels& set) { return std::ranges::all_of(set, is_token); });
  if (sentinels == std::end(kSentinels)) {
    return ParameterError("suffix",
                          "is not supported by this model, which has no fill-in-the-middle tokens");
  }
  const auto& [before_prefix, before_suffix, before_middle] = *sentinels;
  const MarkerGuard guard(tokenizer, model.markers);
  const std::string text = absl::StrCat(before_prefix, guard.Guard(prefix), before_suffix,
                                        guard.Guard(suffix), before_middle);
  Prompt prompt{.text = guard.Unguard(text)};
  ASSIGN_OR_RETURN(prompt.tokens, tokenizer.Encode("", {.add_bos = true}));
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens, guard.Encode(text));
  prompt.tokens.insert(prompt.tokens.end(), tokens.begin(), tokens.end());
  for (const char* spelling : kSeparators) {
    if (const auto token = FindToken(tokenizer, spelling)) prompt.end_tokens.push_back(*token);
  }
  return prompt;
}

}  // namespace yoke
