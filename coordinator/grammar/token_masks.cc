#include "coordinator/grammar/token_masks.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/arithmetic.h"
#include "coordinator/grammar/key_tracker.h"
#include "coordinator/grammar/quotations.h"

// XGrammar's log would copy clients' schemas and replies to stderr.
namespace xgrammar {

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

[[noreturn]] void LogFatalImpl(const std::string& file, int line, const std::string& /*message*/) {
  throw std::runtime_error(file.substr(file.rfind('/') + 1) + ":" + std::to_string(line));
}

}  // namespace xgrammar

namespace yoke {
namespace {

using Mask = std::vector<uint32_t>;

// JSON sets no limit on white space or digits, and a model that is denied what it wants can repeat
// them for ever. To count them in the grammar would take a mask for each count.
constexpr int kMaxFillerTokens = 64;

enum class Filler : uint8_t { kNone, kSpace, kDigits };

Filler FillerOf(std::string_view bytes) {
  if (std::ranges::all_of(bytes, absl::ascii_isspace)) return Filler::kSpace;
  return std::ranges::all_of(bytes, absl::ascii_isdigit) ? Filler::kDigits : Filler::kNone;
}

bool Has(const Mask& mask, TokenId token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

void Set(TokenId token, bool allowed, Mask& mask) {
  const uint32_t bit = 1U << token % 32;
  allowed ? mask[token / 32] |= bit : mask[token / 32] &= ~bit;
}

struct TokenClasses {
  explicit TokenClasses(const Tokenizer& source)
      : tokenizer(source), text(DivideUp(source.size(), 32)) {
    for (TokenId token = 0; token < tokenizer.size(); ++token) {
      const std::string_view bytes = tokenizer.Bytes(token);
      if (bytes.empty() || tokenizer.EndsTurn(token)) continue;
      Set(token, true, text);
      if (tokenizer.IsSpecial(token)) controls.push_back(token);
      if (FillerOf(bytes) != Filler::kNone) fillers.push_back(token);
      if (bytes == "~") tilde = token;
    }
  }

  Tokenizer tokenizer;
  Mask text;  // All that have bytes and do not end the turn.
  std::vector<TokenId> controls, fillers;
  std::optional<TokenId> tilde;  // Allowed only inside a string or in free text.
};

}  // namespace

struct TokenMasks::Tables {
  std::shared_ptr<const TokenClasses> tokens;
  xgrammar::CompiledGrammar grammar;
  std::vector<std::string> keys;
};

namespace {

// A position in a grammar. XGrammar's matcher keeps a history of every byte, so copies share one,
// and each rolls it back to its own position first.
class Matcher {
 public:
  explicit Matcher(const xgrammar::CompiledGrammar& grammar) : grammar_(&grammar) {}

  void Reset() { *this = Matcher(*grammar_); }
  bool AcceptToken(TokenId token) { return Count(Current().AcceptToken(token)); }
  bool AcceptString(const std::string& text) { return Count(Current().AcceptString(text)); }

  bool Takes(const std::string& text) {
    if (!Current().AcceptString(text)) return false;
    Current().Rollback();
    return true;
  }

  void Fill(Mask& mask) {
    int64_t words = std::ssize(mask);
    DLTensor tensor = {.data = mask.data(),
                       .device = {kDLCPU, 0},
                       .ndim = 1,
                       .dtype = xgrammar::GetBitmaskDLType(),
                       .shape = &words};
    Current().FillNextTokenBitmask(&tensor);
  }

 private:
  struct History {
    xgrammar::GrammarMatcher matcher;
    int steps = 0;
  };

  xgrammar::GrammarMatcher& Current() {
    if (history_ == nullptr)
      history_ = std::make_shared<History>(xgrammar::GrammarMatcher(*grammar_));
    if (history_->steps > steps_) history_->matcher.Rollback(history_->steps - steps_);
    history_->steps = steps_;
    return history_->matcher;
  }

  bool Count(bool is_accepted) {
    if (is_accepted) history_->steps = ++steps_;
    return is_accepted;
  }

  const xgrammar::CompiledGrammar* grammar_;
  std::shared_ptr<History> history_;
  int steps_ = 0;
};

// The quotation mark that `text` ends with, if it starts a word, or else 0.
char FinalOpeningQuote(std::string_view text) {
  const bool is_quote = text.size() >= 2 && absl::StrContains("`\"'", text.back()) &&
                        absl::StrContains(" \n(=", text[text.size() - 2]);
  return is_quote ? text.back() : '\0';
}

// The reasoning is followed here and not by the matcher, which keeps a history of every byte.
class Sample final : public TokenConstraint {
 public:
  Sample(std::shared_ptr<const TokenMasks::Tables> tables, MaskOptions options)
      : tables_(std::move(tables)),
        tokens_(*tables_->tokens),
        options_(std::move(options)),
        matcher_(tables_->grammar),
        is_reasoning_(options_.starts_in_reasoning),
        may_reason_(!is_reasoning_ && !options_.reasoning_open.empty()),
        keys_(tables_->keys) {
    quotes_.Push(std::exchange(options_.prefix, {}));  // Forks need no copy of it.
  }

  const Mask& Allowed() override {
    if (std::exchange(is_mask_current_, true)) return mask_;
    try {
      is_reasoning_ ? FillForReasoning() : FillForAnswer();
    } catch (const std::runtime_error&) {
      mask_.assign(tokens_.text.size(), 0);  // That fails this request alone.
    }
    return mask_;
  }

  bool Advance(int32_t token) override {
    const Tokenizer& tokenizer = tokens_.tokenizer;
    if (token < 0 || token >= tokenizer.size() || !Has(Allowed(), token)) return false;
    if (tokenizer.EndsTurn(token)) return true;
    try {
      return Read(token);
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  std::shared_ptr<TokenConstraint> Fork() override { return std::make_shared<Sample>(*this); }

 private:
  bool Read(TokenId token) {
    const std::string_view bytes = tokens_.tokenizer.Bytes(token);
    if (quote_ != 0 && bytes[0] == std::exchange(quote_, '\0')) {
      is_reasoning_ = true;
      is_mask_current_ = false;
    }
    if (is_reasoning_) return ReadReasoning(bytes);
    is_mask_current_ = false;
    is_reasoning_ = std::exchange(may_reason_, false) && bytes == options_.reasoning_open;
    if (is_reasoning_) return true;
    if (is_in_prose_) {
      keys_.Reset();
      const bool was_quoting = quotes_.IsOpen();
      const std::string_view unquoted = quotes_.Push(bytes);
      if (was_quoting) {
        matcher_.Reset();
        // If the grammar refuses this, the parser and the validator are left to judge it.
        if (!unquoted.empty()) matcher_.AcceptString(std::string(unquoted));
        return true;
      }
    }
    keys_.Push(bytes);
    const Filler before = std::exchange(filler_, FillerOf(bytes));
    filler_tokens_ = filler_ == before ? filler_tokens_ + 1 : 1;
    return matcher_.AcceptToken(token);
  }

  // Where the answer starts in `text`, which starts with `recent_`. As in ReplyParser, a marker
  // between quotation marks is part of the reasoning.
  std::optional<size_t> FindAnswer(std::string_view text) const {
    const std::string& close = options_.reasoning_close;
    for (size_t at = 0; (at = text.find(close, at)) != std::string_view::npos; ++at) {
      const size_t end = at + close.size();
      const char quote = FinalOpeningQuote(text.substr(0, at));
      if (end > recent_.size() && (quote == 0 || !text.substr(end).starts_with(quote))) return end;
    }
    return std::nullopt;
  }

  bool ReadReasoning(std::string_view bytes) {
    const std::string& close = options_.reasoning_close;
    const std::string text = recent_ + std::string(bytes);
    if (const std::optional<size_t> answer = FindAnswer(text)) {
      is_reasoning_ = is_mask_current_ = false;
      if (*answer < text.size()) return matcher_.AcceptString(text.substr(*answer));
      quote_ = FinalOpeningQuote(std::string_view(text).substr(0, *answer - close.size()));
      recent_.clear();
      return true;
    }
    recent_ = text.substr(text.size() - std::min(text.size(), close.size() + 1));
    std::string_view tail = text;
    while (!close.starts_with(tail)) tail.remove_prefix(1);
    is_mask_current_ = is_mask_current_ && tail.empty() && !has_begun_close_;
    has_begun_close_ = !tail.empty();
    return true;
  }

  // Any text, but a token that closes the reasoning must go on as the grammar starts.
  void FillForReasoning() {
    const std::string& close = options_.reasoning_close;
    mask_ = tokens_.text;
    std::string text;
    for (TokenId token = 0; token < tokens_.tokenizer.size(); ++token) {
      const std::string_view bytes = tokens_.tokenizer.Bytes(token);
      if (bytes.find(close.back()) == std::string_view::npos) continue;
      const size_t answer = FindAnswer(text.assign(recent_).append(bytes)).value_or(SIZE_MAX);
      if (answer < text.size() && !matcher_.Takes(text.substr(answer))) Set(token, false, mask_);
    }
  }

  void FillForAnswer() {
    const std::vector<TokenId>& ends = tokens_.tokenizer.end_ids();
    if (is_in_prose_ && quotes_.IsOpen()) {
      mask_ = tokens_.text;
      for (const TokenId end : ends) Set(end, true, mask_);
      return;
    }
    mask_.resize(tokens_.text.size());
    matcher_.Fill(mask_);
    if (const int used = tokens_.tokenizer.size() % 32; used > 0) mask_.back() &= (1U << used) - 1;
    if (!options_.spells_control_tokens) {
      for (const TokenId token : tokens_.controls) Set(token, false, mask_);
    }
    // Only outside a call can the turn end.
    is_in_prose_ = options_.has_prose && (ends.empty() || Has(mask_, ends[0]));
    if (!is_in_prose_) quotes_ = {};
    if (!is_in_prose_ && keys_.MayRepeat()) ForbidRepeatedKeys();
    const bool is_in_text = tokens_.tilde && Has(mask_, *tokens_.tilde);
    if (filler_ != Filler::kNone && filler_tokens_ >= kMaxFillerTokens && !is_in_text) EndFiller();
    for (TokenId token = 0; (may_reason_ || quote_ != 0) && token < tokens_.tokenizer.size();
         ++token) {
      const std::string_view bytes = tokens_.tokenizer.Bytes(token);
      if (may_reason_ ? bytes == options_.reasoning_open : bytes.starts_with(quote_)) {
        Set(token, true, mask_);
      }
    }
  }

  void EndFiller() {
    Mask others = mask_;
    for (const TokenId token : tokens_.fillers) {
      if (FillerOf(tokens_.tokenizer.Bytes(token)) == filler_) Set(token, false, others);
    }
    NarrowTo(std::move(others));
  }

  void ForbidRepeatedKeys() {
    const auto takes = [&](const std::string& text) { return matcher_.Takes(text); };
    const KeyTracker::Bytes first_bytes = keys_.FirstBytesOfRepeats();
    Mask others = mask_;
    for (size_t word = 0; word < mask_.size(); ++word) {
      for (uint32_t bits = mask_[word]; bits != 0; bits &= bits - 1) {
        const auto token = static_cast<TokenId>(word * 32 + std::countr_zero(bits));
        const std::string_view bytes = tokens_.tokenizer.Bytes(token);
        if (bytes.empty() || !first_bytes[static_cast<uint8_t>(bytes[0])]) continue;
        if (keys_.LeadsOnlyToRepeats(bytes, takes)) Set(token, false, others);
      }
    }
    NarrowTo(std::move(others));
  }

  void NarrowTo(Mask mask) {
    if (std::ranges::count(mask, 0U) < std::ssize(mask)) mask_ = std::move(mask);
  }

  const std::shared_ptr<const TokenMasks::Tables> tables_;
  const TokenClasses& tokens_;
  MaskOptions options_;
  Matcher matcher_;
  bool is_reasoning_;
  bool may_reason_;
  KeyTracker keys_;
  bool is_in_prose_ = options_.has_prose;
  Quotations quotes_;             // Of the prose since the last call.
  std::string recent_ = " ";      // The end of the reasoning so far.
  bool has_begun_close_ = false;  // Whether it ends as its closing marker starts.
  char quote_ = 0;  // If this comes next, the marker that has just been written was only quoted.
  Filler filler_ = Filler::kNone;
  int filler_tokens_ = 0;  // How many of the last tokens were of that kind.
  Mask mask_;
  bool is_mask_current_ = false;
};

xgrammar::TokenizerInfo InfoOf(const Tokenizer& tokenizer) {
  std::vector<std::string> vocabulary(tokenizer.size());
  for (TokenId token = 0; token < tokenizer.size(); ++token)
    vocabulary[token] = tokenizer.Bytes(token);
  return {vocabulary, xgrammar::VocabType::RAW, tokenizer.size(), tokenizer.end_ids()};
}

}  // namespace

std::shared_ptr<TokenConstraint> TokenMasks::NewSample(MaskOptions options) const {
  return std::make_shared<Sample>(tables_, std::move(options));
}

// XGrammar counts the elements of its tables, but not what their allocations add.
size_t TokenMasks::size_bytes() const { return tables_->grammar.MemorySizeBytes() * 2; }

struct MaskCompiler::State {
  std::shared_ptr<const TokenClasses> tokens;
  xgrammar::GrammarCompiler compiler;
};

MaskCompiler::MaskCompiler(const Tokenizer& tokenizer)
    : state_(std::make_shared<State>(
          State{std::make_shared<TokenClasses>(tokenizer),
                xgrammar::GrammarCompiler(InfoOf(tokenizer), /*max_threads=*/1,
                                          /*cache_enabled=*/false)})) {}

absl::StatusOr<TokenMasks> MaskCompiler::Compile(const std::string& ebnf,
                                                 std::vector<std::string> keys) {
  try {
    return TokenMasks(std::make_shared<TokenMasks::Tables>(TokenMasks::Tables{
        state_->tokens, state_->compiler.CompileGrammar(ebnf), std::move(keys)}));
  } catch (const std::runtime_error& error) {
    return absl::InternalError(std::string("XGrammar refused the grammar at ") + error.what());
  }
}

}  // namespace yoke
