#include <optional>
#include <string>

#include "coordinator/chat/dialect.h"
#include "coordinator/grammar/reply_compiler.h"
#include "tests/fuzz/targets.h"

namespace yoke::fuzz {
namespace {

constexpr TokenId kEnd = 256;

Tokenizer ByteTokenizer() {
  Vocabulary vocabulary = {.end_ids = {kEnd}};
  for (int byte = 0; byte < kEnd; ++byte) {
    vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
  }
  vocabulary.tokens.push_back({"<|end|>", Token::Kind::kSpecial});
  return Tokenizer::Create(vocabulary).value();
}

// Each of `wishes` gives the first byte from there on that the grammar allows. Returns the longest
// string on that way which may end.
std::optional<std::string> Walk(const TokenMasks& masks, std::string_view wishes) {
  const std::shared_ptr<TokenConstraint> sample = masks.NewSample({});
  std::optional<size_t> end;
  std::string text;
  for (const char wish : wishes) {
    const bool may_end = sample->Advance(kEnd);
    if (may_end) end = text.size();
    auto byte = static_cast<uint8_t>(wish);
    int tries = 0;
    for (; tries < kEnd && !sample->Advance(byte); ++tries) ++byte;
    YOKE_CHECK(tries < kEnd || may_end);  // No prefix is a dead end.
    if (tries == kEnd) break;
    text += static_cast<char>(byte);
  }
  return end ? std::optional(text.substr(0, *end)) : std::nullopt;
}

}  // namespace

// A JSON schema, a zero byte, and the wishes for a reply.
void Schema(std::string_view input) {
  static const ReplyCompiler compiler(ByteTokenizer());
  const auto [text, wishes] = SplitAtZero(input);
  if (text.empty()) return;
  const auto answer = compiler.Compile({.answer_schema = std::string(text)});
  YOKE_CHECK(answer.ok() || absl::IsInvalidArgument(answer.status()));
  if (const auto reply = answer.ok() ? Walk((*answer)->masks, wishes) : std::nullopt) {
    YOKE_CHECK(IsJson(*reply));
    const absl::Status verdict = (*answer)->CheckAnswer(*reply);
    YOKE_CHECK(verdict.ok() || absl::IsAborted(verdict));
  }
  const auto calls =
      compiler.Compile({.layout = &Dialects()[wishes.size() % Dialects().size()]->layout,
                        .tools = {{"f", std::string(text)}},
                        .needs_call = true});
  YOKE_CHECK(calls.ok());  // The tool is not strict.
  Walk((*calls)->masks, wishes);
}

}  // namespace yoke::fuzz
