// Drives compiled forms as a model would.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/grammar/reply_compiler.h"

namespace yoke::testing {

using Texts = std::vector<std::string>;

// Every byte, then kEnd, a control token "<|pad|>", "<think>", and longer tokens that span syntax.
inline constexpr TokenId kEnd = 256, kControl = 257, kThink = 258;
const Tokenizer& SmallTokenizer();
TokenId TokenOf(std::string_view bytes);

absl::StatusOr<std::shared_ptr<const CompiledForm>> Compile(const ReplyForm& form);

bool Allows(TokenConstraint& sample, TokenId token);
// Writes `text` byte by byte, and returns whether all of it was allowed.
bool Write(TokenConstraint& sample, std::string_view text);

// Expects that the model can write and end each of `good`, both in bytes and in the longest tokens,
// and none of `bad`.
void ExpectTexts(const ReplyForm& form, const Texts& good, const Texts& bad,
                 const MaskOptions& options = {});

}  // namespace yoke::testing
