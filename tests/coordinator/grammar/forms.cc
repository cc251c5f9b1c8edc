#include "tests/coordinator/grammar/forms.h"

#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

TokenId LongestToken(std::string_view text) {
  const Tokenizer& tokenizer = SmallTokenizer();
  TokenId longest = static_cast<uint8_t>(text[0]);
  for (TokenId token = kThink + 1; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.Bytes(token);
    if (text.starts_with(bytes) && bytes.size() > tokenizer.Bytes(longest).size()) longest = token;
  }
  return longest;
}

// As a draft does that is then rejected.
void TryOnFork(TokenConstraint& sample, std::string_view text) {
  if (text.empty()) return;
  const std::shared_ptr<TokenConstraint> fork = sample.Fork();
  if (fork->Advance(static_cast<uint8_t>(text[0]))) TryOnFork(*fork, text.substr(1));
}

bool Completes(const CompiledForm& form, const MaskOptions& options, std::string_view text,
               bool in_bytes) {
  const std::shared_ptr<TokenConstraint> sample = form.masks.NewSample(options);
  if (in_bytes) return Write(*sample, text) && sample->Advance(kEnd);
  while (!text.empty()) {
    const TokenId token = LongestToken(text);
    if (text.size() < 200) TryOnFork(*sample, std::string(text.substr(0, 3)) + "\"}`");
    if (!Allows(*sample, token)) return false;
    EXPECT_TRUE(sample->Advance(token)) << "the mask allowed a token that the grammar does not";
    text.remove_prefix(SmallTokenizer().Bytes(token).size());
  }
  return sample->Advance(kEnd);
}

}  // namespace

const Tokenizer& SmallTokenizer() {
  static const Tokenizer tokenizer = [] {
    Vocabulary vocabulary = {.end_ids = {kEnd}};
    for (int byte = 0; byte < 256; ++byte) {
      vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
    }
    vocabulary.tokens.push_back({"<|end|>", Token::Kind::kSpecial});
    vocabulary.tokens.push_back({"<|pad|>", Token::Kind::kSpecial});
    vocabulary.tokens.push_back({"<think>", Token::Kind::kAdded});
    for (const char* bytes :
         {"{\"", "\":", "\": \"", "\",", "\"}", "\"\"", "\"x", "x\"", "xx", "xxxxx",
          "xxxxxxxxxxxxxxxxxxxx", "12", ">\n", ">n", ">x", "\n</", "x\n", "é"}) {
      vocabulary.tokens.push_back({bytes, Token::Kind::kAdded});
    }
    return Tokenizer::Create(vocabulary).value();
  }();
  return tokenizer;
}

TokenId TokenOf(std::string_view bytes) { return LongestToken(bytes); }

absl::StatusOr<std::shared_ptr<const CompiledForm>> Compile(const ReplyForm& form) {
  static const ReplyCompiler compiler(SmallTokenizer());
  return compiler.Compile(form);
}

bool Allows(TokenConstraint& sample, TokenId token) {
  return (sample.Allowed()[token / 32] >> token % 32 & 1) != 0;
}

bool Write(TokenConstraint& sample, std::string_view text) {
  return std::ranges::all_of(text,
                             [&](char byte) { return sample.Advance(static_cast<uint8_t>(byte)); });
}

void ExpectTexts(const ReplyForm& form, const Texts& good, const Texts& bad,
                 const MaskOptions& options) {
  SCOPED_TRACE(form.answer_schema.substr(0, 300));
  ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(form));
  for (const bool in_bytes : {true, false}) {
    for (const std::string& text : good)
      EXPECT_TRUE(Completes(*compiled, options, text, in_bytes)) << text;
    for (const std::string& text : bad)
      EXPECT_FALSE(Completes(*compiled, options, text, in_bytes)) << text;
  }
}

}  // namespace yoke::testing
